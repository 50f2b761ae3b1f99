#include "runtime/runner.h"

enum { HOST = 1, DEVICE = 2 };

typedef struct gs_contents {
    int sides; /* those that have the latest values */
    int rows;  /* that were last written */
} contents;

static size_t bytes_of(const gs_runner *r, int buffer, int rows) {
    return sizeof(float) * rows * r->plan->buffers[buffer].width;
}

static size_t device_scratch_bytes(const gs_runner *r) {
    size_t most = 0;
    for (int i = 0; i < r->plan->step_count; i++) {
        if (!r->placed->on_device[i]) continue;
        const size_t own = r->placed->device->backend->scratch_bytes(&r->placed->steps[i], &r->frame);
        most = GS_MAX(most, own);
    }
    return most;
}

static bool touches(const gs_step *step, int buffer) {
    for (int i = 0; i < GS_MAX_INPUTS; i++)
        if (step->in[i].width && step->in[i].buffer == buffer) return true;
    return step->out.buffer == buffer;
}

static bool is_used_on_device(const gs_runner *r, int buffer) {
    for (int i = 0; i < r->plan->step_count; i++)
        if (r->placed->on_device[i] && touches(&r->placed->steps[i], buffer)) return true;
    return false;
}

static bool open_device(gs_runner *r, gs_extent extent) {
    const gs_plan *plan = r->plan;
    const int rows = extent.rows + GS_MAX_BATCH;
    float **buffers = GS_NEW(&r->cpu.arena, float *, plan->buffer_count);
    r->contents = GS_NEW(&r->cpu.arena, contents, plan->buffer_count);
    r->rows = GS_NEW(&r->cpu.arena, gs_row, rows);
    if (!buffers || !r->contents || !r->rows || !gs_device_open(&r->memory, r->placed->device) ||
        !gs_states_open(&r->states, plan, extent, r->placed, &r->memory))
        return false;
    if (plan->has_adapters && !(r->placed = gs_upload_adapters(plan, r->placed, &r->memory, &r->cpu.arena)))
        return false;
    gs_device_frame *frame = &r->frame;
    *frame = (gs_device_frame){.host_rows = r->rows,
                               .count = extent.rows,
                               .buffers = buffers,
                               .states = r->states.pages,
                               .cache_types = extent.cache_types};
    frame->scratch = gs_device_alloc(&r->memory, device_scratch_bytes(r));
    for (int i = 0; i < plan->buffer_count; i++)
        if (is_used_on_device(r, i)) buffers[i] = gs_device_alloc(&r->memory, bytes_of(r, i, extent.rows));
    r->device_rows = gs_device_alloc(&r->memory, sizeof(gs_row) * rows);
    frame->selected = gs_device_alloc(&r->memory, sizeof(int) * GS_MAX_BATCH);
    return gs_device_had_room(&r->memory, "the KV cache and the working memory",
                              "Set a smaller context with -c, or put fewer layers on it with -ngl.");
}

bool gs_runner_open(gs_runner *r, const gs_plan *plan, const gs_placed *placed, gs_team *team, gs_extent extent,
                    char warning[GS_WARNING_BYTES]) {
    *r = (gs_runner){.plan = plan, .placed = placed && placed->device ? placed : NULL};
    if (r->placed && !open_device(r, extent)) {
        if (!gs_fall_back(placed->is_demanded, warning)) return false;
        gs_states_close(&r->states);
        gs_device_close(&r->memory);
        r->placed = NULL;
    }
    if (!r->placed && !gs_states_open(&r->states, plan, extent, NULL, NULL)) return false;
    return gs_cpu_open(&r->cpu, plan, team, extent, r->states.pages);
}

void gs_runner_close(gs_runner *r) {
    gs_states_close(&r->states);
    gs_device_close(&r->memory);
    gs_cpu_close(&r->cpu);
}

gs_rows gs_runner_input(const gs_runner *r, const char *name) {
    return gs_rows_in(r->cpu.frame.buffers, gs_named_view(r->plan, name), 0);
}

static bool bring(gs_runner *r, int side, int buffer) {
    contents *own = &r->contents[buffer];
    if (own->sides & side) return true;
    own->sides |= side;
    float *host = r->cpu.frame.buffers[buffer], *device = r->frame.buffers[buffer];
    return gs_device_copy(&r->memory, side == HOST ? host : device, side == HOST ? device : host,
                          bytes_of(r, buffer, own->rows));
}

bool gs_runner_fetch(gs_runner *r, int buffer) { return !r->placed || bring(r, HOST, buffer); }

/* Brings over what the step reads, and what it keeps of its output. Afterwards only its side has the output. */
static bool prepare_buffers(gs_runner *r, const gs_step *step, int side, int rows) {
    for (const gs_view *in = step->in; in < step->in + GS_MAX_INPUTS; in++)
        if (in->width && !bring(r, side, in->buffer)) return false;
    const bool keeps_some = step->accumulates || step->out.width < step->out.stride;
    if (keeps_some && !bring(r, side, step->out.buffer)) return false;
    r->contents[step->out.buffer] = (contents){side, rows};
    return true;
}

/* A picture's rows go in one piece if they lie together, as they do unless each has several parts. */
static bool send_embeddings(gs_runner *r, const gs_step *step, int rows) {
    const gs_view out = step->out;
    const gs_rows to = gs_rows_in(r->frame.buffers, out, 0);
    for (int first = 0, end; first < rows; first = end) {
        const float *from = gs_embedding_for(step, &r->rows[first]);
        end = first + 1;
        if (!from) continue;
        while (end < rows && out.width == out.stride &&
               gs_embedding_for(step, &r->rows[end]) == from + (end - first) * to.stride)
            end++;
        if (!gs_device_copy(&r->memory, gs_row_at(to, first), from, sizeof(float) * (end - first) * out.width))
            return false;
    }
    return true;
}

static bool run_on_device(gs_runner *r, const gs_step *step, int first_row, int rows) {
    if (!prepare_buffers(r, step, DEVICE, rows)) return false;
    if (step->takes_embeddings && !send_embeddings(r, step, rows)) return false;
    const gs_device *device = r->placed->device;
    r->frame.rows = r->device_rows + first_row;
    r->frame.host_rows = r->rows + first_row;
    r->frame.count = rows;
    return gs_device_did(device, device->backend->run(r->memory.queue, step, &r->frame));
}

/* Returns the number of rows in all batches, or -1. Only the first batch selects. */
static int start_pass(gs_runner *r, const gs_batch *batches, int count) {
    int rows = 0;
    for (const gs_batch *batch = batches; batch < batches + count; batch++) {
        memcpy(r->rows + rows, batch->rows, batch->count * sizeof *r->rows);
        rows += batch->count;
    }
    for (int i = 0; i < r->plan->buffer_count; i++) r->contents[i] = (contents){HOST, rows};
    const int selected = batches->selected_count;
    for (int i = 0; i < selected; i++) r->rows[rows + i] = batches->rows[batches->selected[i]];
    const bool done = gs_device_copy(&r->memory, r->device_rows, r->rows, (rows + selected) * sizeof *r->rows) &&
                      gs_device_copy(&r->memory, (void *)r->frame.selected, batches->selected, selected * sizeof(int));
    return done ? rows : -1;
}

bool gs_runner_run(gs_runner *r, const gs_batch *batches, int count, float *output) {
    return gs_runner_run_steps(r, (gs_range){0, r->plan->step_count}, batches, count, output);
}

bool gs_runner_run_steps(gs_runner *r, gs_range steps, const gs_batch *batches, int count, float *output) {
    const gs_plan *plan = r->plan;
    r->cpu.frame.buffers[plan->output] = output;
    if (!r->placed) {
        gs_cpu_run(&r->cpu, steps, batches, count);
        return true;
    }
    const int all_rows = start_pass(r, batches, count);
    if (all_rows < 0) return false;
    int first_waiting = steps.first; /* the CPU's steps run together, once the device needs their results */
    for (int i = steps.first; i < steps.end; i++) {
        const gs_step *step = &r->placed->steps[i];
        const int rows = step->selected ? batches->selected_count : all_rows;
        if (r->placed->on_device[i]) {
            gs_cpu_run(&r->cpu, (gs_range){first_waiting, i}, batches, count);
            first_waiting = i + 1;
            if (rows && !run_on_device(r, step, step->selected ? all_rows : 0, rows)) return false;
        } else if (rows && !prepare_buffers(r, step, HOST, rows)) {
            return false;
        }
    }
    gs_cpu_run(&r->cpu, (gs_range){first_waiting, steps.end}, batches, count);
    return bring(r, HOST, plan->output);
}
