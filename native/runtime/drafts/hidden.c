#include "runtime/drafts/hidden.h"

bool gs_open_hidden_states(gs_hidden_states *states, gs_context *context, int rows) {
    const size_t width = context->model->width, sequences = context->options.sequences;
    *states = (gs_hidden_states){(int)width,
                                 rows,
                                 GS_NEW(&context->arena, float, sequences * rows * width),
                                 GS_NEW(&context->arena, gs_range, sequences),
                                 GS_NEW(&context->arena, float, sequences *width),
                                 GS_NEW(&context->arena, float, width)};
    return states->latest && states->held && states->guessed && states->zeros;
}

static float *place_of(const gs_hidden_states *states, int32_t sequence, int32_t index) {
    return states->latest + ((size_t)sequence * states->rows + index % states->rows) * states->width;
}

const float *gs_hidden_state(const gs_hidden_states *states, int32_t sequence, int32_t index) {
    const gs_range held = states->held[sequence];
    return index >= held.first && index < held.end ? place_of(states, sequence, index) : states->zeros;
}

static void keep(gs_hidden_states *states, int32_t sequence, int32_t index, const float *state) {
    gs_range *held = &states->held[sequence];
    const bool follows = index >= held->first && index <= held->end;
    *held = (gs_range){follows ? GS_MAX(held->first, index + 1 - states->rows) : index, index + 1};
    memcpy(place_of(states, sequence, index), state, states->width * sizeof *state);
}

void gs_copy_hidden_state(gs_hidden_states *states, int32_t from, int32_t to, int32_t index) {
    states->held[to] = (gs_range){0};
    if (index >= 0) keep(states, to, index, gs_hidden_state(states, from, index));
}

static bool fetch(gs_runner *runner, gs_rows *rows) {
    const gs_view view = runner->plan->steps[runner->plan->step_count - 1].in[0];
    *rows = gs_rows_in(runner->cpu.frame.buffers, view, 0);
    return gs_runner_fetch(runner, view.buffer);
}

/* All rows are selected up to the last step. The wanted ones then move to the front, as a select step would have them.
 */
bool gs_run_keeping_hidden_states(gs_hidden_states *states, gs_context *context, float *logits) {
    gs_runner *runner = &context->runner;
    gs_batch *batch = &context->batch;
    const int last = runner->plan->step_count - 1, wanted_count = batch->selected_count;
    int wanted[GS_MAX_BATCH];
    memcpy(wanted, batch->selected, sizeof wanted);
    batch->selected_count = batch->count;
    for (int i = 0; i < batch->count; i++) batch->selected[i] = i;
    gs_rows rows;
    const bool done = gs_runner_run_steps(runner, (gs_range){0, last}, batch, 1, NULL) && fetch(runner, &rows);
    batch->selected_count = wanted_count;
    memcpy(batch->selected, wanted, sizeof wanted);
    if (!done) return false;
    for (int i = 0; i < batch->count; i++)
        keep(states, batch->rows[i].sequence, batch->rows[i].index, gs_row_at(rows, i));
    for (int i = 0; i < wanted_count; i++)
        memmove(gs_row_at(rows, i), gs_row_at(rows, wanted[i]), states->width * sizeof(float));
    return gs_runner_run_steps(runner, (gs_range){last, last + 1}, batch, 1, logits);
}

float *gs_guessed_state(const gs_hidden_states *states, int32_t sequence) {
    return states->guessed + (size_t)sequence * states->width;
}

bool gs_keep_guessed_state(gs_hidden_states *states, int32_t sequence, gs_runner *runner, int row) {
    gs_rows rows;
    if (!fetch(runner, &rows)) return false;
    memcpy(gs_guessed_state(states, sequence), gs_row_at(rows, row), states->width * sizeof(float));
    return true;
}
