#include "runtime/images/spans.h"

#include <stdlib.h>

#include "base/error.h"
#include "format/finite.h"
#include "runtime/eval.h"

static void select_rows(gs_batch *batch, gs_range wanted) {
    for (int i = 0; i < batch->count; i++)
        if (batch->rows[i].index >= wanted.first && batch->rows[i].index < wanted.end)
            batch->selected[batch->selected_count++] = i;
}

/* A pass of several batches gives no logits. Once it has filled the caches, each batch can run again by itself. */
static bool run_batches(gs_context *context, gs_batch *batches, int count, gs_range wanted, float *logits) {
    if (count > 1 && !gs_runner_run(&context->runner, batches, count, NULL)) return false;
    for (gs_batch *batch = batches; batch < batches + count; batch++) {
        select_rows(batch, wanted);
        if ((count == 1 || batch->selected_count) && !gs_runner_run(&context->runner, batch, 1, logits)) return false;
        const size_t written = (size_t)batch->selected_count * context->model->vocab.size;
        if (!gs_are_finite(logits, written)) return gs_fail_for_logits(context->model, context->has_narrow_cache);
        if (written) logits += written;
    }
    return true;
}

static bool run_span(gs_context *context, int32_t sequence, gs_range indices, gs_range wanted, float *logits) {
    const int rows = indices.end - indices.first, count = GS_CEIL_DIV(rows, GS_MAX_BATCH);
    gs_batch *batches = calloc(count, sizeof *batches);
    if (!batches) return gs_fail("out of memory.");
    for (int i = 0; i < rows; i++) {
        gs_batch *batch = &batches[i / GS_MAX_BATCH];
        batch->rows[batch->count++] = gs_row_of(context, sequence, indices.first + i);
    }
    gs_states *states = &context->runner.states;
    const bool done =
        gs_states_begin_span(states, sequence, rows) && run_batches(context, batches, count, wanted, logits);
    for (int i = 0; done && i < count; i++) gs_states_end_batch(states, &batches[i]);
    free(batches);
    return done;
}

bool gs_replay_span(gs_context *context, int32_t sequence, gs_range indices) {
    return run_span(context, sequence, indices, (gs_range){0}, NULL);
}

int32_t gs_shorten_last_span(gs_sequence *sequence) {
    const int32_t length = sequence->length;
    if (!length || sequence->history[length - 1].span.end <= length) return length;
    const int32_t first = sequence->history[length - 1].span.first;
    for (int32_t i = first; i < length; i++) sequence->history[i].span.end = length;
    return first;
}

static bool check_span(const gs_context *context, const gs_sequence *own, const gs_span *span, int held) {
    const int32_t start = own->length - held;
    const gs_range last = own->length ? own->history[own->length - 1].span : (gs_range){0};
    if (held && (!last.end || last.first != start))
        return gs_fail("the sequence does not end with the %d tokens of the picture that come before these. Append "
                       "those first, since a picture's tokens see each other in this model.",
                       held);
    if (span->count > context->options.length - start)
        return gs_fail("the prompt has %d tokens up to a picture's end, but the context holds %d. Shorten it, or set a "
                       "larger context (-c).",
                       start + span->count, context->options.length);
    return span->count <= context->longest_pass ||
           gs_fail("a picture has %d tokens that see each other, but the context has room for %d. Create it with a "
                   "placement that has the projector.",
                   span->count, context->longest_pass);
}

/* The embeddings are always kept, since a sequence that is cut inside the span runs its rest again. */
static bool remember_span(gs_sequence *own, const gs_span *span, size_t width) {
    const gs_range indices = {own->length, own->length + span->count};
    int32_t position = own->length ? own->history[own->length - 1].next_position : 0;
    for (int i = 0; i < span->count; i++, position++) {
        float *embedding = malloc(width * sizeof *embedding);
        if (!embedding) return gs_fail("out of memory. Give fewer pictures.");
        memcpy(embedding, span->embeddings + i * width, width * sizeof *embedding);
        own->history[own->length++] = (gs_past_token){
            span->token_id, {position, position, position}, position + 1, .embedding = embedding, .span = indices};
    }
    return true;
}

bool gs_eval_span(gs_context *context, int32_t sequence, const gs_span *span, gs_range part, int wanted,
                  float *logits) {
    gs_sequence *own = &context->sequences[sequence];
    if (!check_span(context, own, span, part.first)) return false;
    const int32_t start = own->length - part.first, end = start + part.end;
    if (part.first) gs_truncate(context, sequence, start);
    const bool is_ready = gs_catch_up(context, sequence);
    const bool done =
        remember_span(own, span, context->model->image_width) && is_ready &&
        run_span(context, sequence, (gs_range){start, start + span->count}, (gs_range){end - wanted, end}, logits);
    if (!done || end < own->length)
        gs_truncate(context, sequence, GS_MIN(done ? end : start + part.first, own->length));
    return done;
}
