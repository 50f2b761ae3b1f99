#include "runtime/runner.h"

enum { HOST = 1, DEVICE = 2 };

#define REMEDY "Set a smaller context with -c, or put fewer layers on it with -ngl."

static bool open_device(gs_runner *r, const gs_plan *plan, gs_extent extent) {
    const gs_attention *a = &plan->attention;
    const gs_device *device = r->placed->device;
    gs_device_frame *frame = &r->frame;
    const int rows = GS_MAX(extent.rows, GS_MAX_BATCH); /* a batch may select more rows than it has */
    *frame = (gs_device_frame){plan, .count = extent.rows, .shape = extent.cache};
    if (!(r->caches = GS_NEW(&r->cpu.arena, void *, a->layers)) || !(r->rows = GS_NEW(&r->cpu.arena, gs_row, rows)) ||
        !gs_device_open(&r->memory, device))
        return false;
    const uint64_t cache_bytes =
        (uint64_t)extent.sequences * extent.cache.length * a->kv_heads *
        (gs_cached_bytes(&extent.cache, a->head_size, 0) + gs_cached_bytes(&extent.cache, a->head_size, 1));
    size_t scratch_bytes = 0;
    for (int i = 0; i < plan->step_count; i++) {
        const gs_step *step = &r->placed->steps[i];
        if (!r->placed->on_device[i]) continue;
        const size_t own = device->backend->scratch_bytes(step, frame);
        scratch_bytes = GS_MAX(scratch_bytes, own);
        if (step->kind == GS_STEP_ROPE && !r->caches[step->layer])
            r->caches[step->layer] = gs_device_alloc(&r->memory, cache_bytes);
    }
    for (int i = 0; i < GS_MAX_BUFFERS; i++)
        if (i != plan->output)
            frame->buffers[i] = gs_device_alloc(&r->memory, sizeof(float) * extent.rows * plan->widths[i]);
    frame->scratch = gs_device_alloc(&r->memory, scratch_bytes);
    frame->rows = gs_device_alloc(&r->memory, sizeof(gs_row) * rows);
    frame->selected = gs_device_alloc(&r->memory, sizeof(int) * GS_MAX_BATCH);
    return gs_device_had_room(&r->memory, "the KV cache and the working memory", REMEDY);
}

static bool uses_cpu_cache(const gs_runner *r, const gs_plan *plan) {
    for (int i = 0; r->placed && i < plan->step_count; i++)
        if (plan->steps[i].kind == GS_STEP_ROPE && !r->placed->on_device[i]) return true;
    return !r->placed;
}

bool gs_runner_open(gs_runner *r, const gs_plan *plan, const gs_placed *placed, gs_team *team, gs_extent extent,
                    char warning[GS_WARNING_BYTES]) {
    *r = (gs_runner){.placed = placed && placed->device ? placed : NULL};
    if (r->placed && !open_device(r, plan, extent)) {
        if (!gs_fall_back(placed->is_demanded, warning)) return false;
        gs_device_close(&r->memory);
        r->placed = NULL;
    }
    if (!uses_cpu_cache(r, plan)) extent.sequences = 0;
    return gs_cpu_open(&r->cpu, plan, team, extent);
}

void gs_runner_close(gs_runner *r) {
    gs_device_close(&r->output);
    gs_device_close(&r->memory);
    gs_cpu_close(&r->cpu);
}

static size_t bytes_of(const gs_runner *r, int buffer, int rows) {
    return sizeof(float) * rows * r->cpu.frame.plan->widths[buffer];
}

static bool bring(gs_runner *r, int side, int buffer, int rows) {
    if (r->sides[buffer] & side) return true;
    r->sides[buffer] |= side;
    float *host = r->cpu.frame.buffers[buffer], *device = r->frame.buffers[buffer];
    return gs_device_copy(&r->memory, side == HOST ? host : device, side == HOST ? device : host,
                          bytes_of(r, buffer, rows));
}

bool gs_runner_fetch(gs_runner *r, int buffer, int rows) { return !r->placed || bring(r, HOST, buffer, rows); }

static bool reads_in(const gs_step *step) {
    return step->kind != GS_STEP_GATHER && step->kind != GS_STEP_ANGLES && step->kind != GS_STEP_SELECT;
}

static bool keeps_some_of_out(const gs_plan *plan, const gs_step *step) {
    int written = 0;
    for (int i = 0; step->kind == GS_STEP_MATMUL && i < step->part_count; i++) written += step->parts[i].rows;
    return step->accumulates || step->kind == GS_STEP_ROPE || step->kind == GS_STEP_SELECT ||
           (written && written < plan->widths[step->out]);
}

typedef struct {
    int all, selected;
} row_counts;

static int rows_of(const gs_step *step, row_counts rows) { return step->selected ? rows.selected : rows.all; }

/* Brings over what the step reads. Afterwards only its side has `out`. */
static bool prepare_buffers(gs_runner *r, const gs_step *step, int side, row_counts counts) {
    const int rows = step->kind == GS_STEP_SELECT ? counts.all : rows_of(step, counts);
    const bool done = (!reads_in(step) || bring(r, side, step->in, rows)) &&
                      (step->kind != GS_STEP_EXPERTS || bring(r, side, step->routes, rows)) &&
                      (!keeps_some_of_out(r->frame.plan, step) || bring(r, side, step->out, rows));
    r->sides[step->out] = side;
    return done;
}

/* A picture's rows lie together, so they go in one piece. */
static bool send_embeddings(gs_runner *r, int buffer) {
    const size_t width = r->frame.plan->widths[buffer];
    for (int first = 0, end; first < r->frame.count; first = end) {
        const float *from = r->rows[first].embedding;
        for (end = first + 1; from && end < r->frame.count && r->rows[end].embedding == from + (end - first) * width;)
            end++;
        if (from && !gs_device_copy(&r->memory, r->frame.buffers[buffer] + first * width, from,
                                    bytes_of(r, buffer, end - first)))
            return false;
    }
    return true;
}

static bool run_on_device(gs_runner *r, const gs_step *step, int rows) {
    gs_device_frame *frame = &r->frame;
    const gs_device *device = r->placed->device;
    frame->count = rows, frame->longest = 0;
    if (step->kind == GS_STEP_ROPE || step->kind == GS_STEP_ATTENTION) frame->cache = r->caches[step->layer];
    for (int t = 0; step->kind == GS_STEP_ATTENTION && t < rows; t++) {
        const gs_range seen = gs_seen_by(step, &r->rows[t]);
        frame->longest = GS_MAX(frame->longest, seen.end - seen.first);
    }
    return (step->kind != GS_STEP_GATHER || step->by_position || send_embeddings(r, step->out)) &&
           gs_device_did(device, device->backend->run(r->memory.queue, step, frame));
}

static bool make_room_for_output(gs_runner *r, size_t bytes) {
    if (bytes <= r->output.bytes && !r->output.is_full) return true;
    gs_device_close(&r->output);
    if (!gs_device_open(&r->output, r->placed->device)) return false;
    r->frame.buffers[r->frame.plan->output] = gs_device_alloc(&r->output, bytes);
    return gs_device_had_room(&r->output, "the output", REMEDY);
}

/* Only the first batch selects. */
static bool start_pass(gs_runner *r, const gs_batch *batches, int count, row_counts *rows) {
    *rows = (row_counts){.selected = batches->selected_count};
    for (const gs_batch *batch = batches; batch < batches + count; batch++) {
        const int filled = GS_MAX(batch->count, batch->selected_count);
        memcpy(r->rows + rows->all, batch->rows, filled * sizeof *r->rows);
        rows->all += batch->count;
    }
    memset(r->sides, HOST, sizeof r->sides);
    return gs_device_copy(&r->memory, (void *)r->frame.rows, r->rows,
                          GS_MAX(rows->all, rows->selected) * sizeof *r->rows) &&
           gs_device_copy(&r->memory, (void *)r->frame.selected, batches->selected, rows->selected * sizeof(int));
}

bool gs_runner_run(gs_runner *r, const gs_batch *batches, int count, float *output) {
    const gs_plan *plan = r->cpu.frame.plan;
    r->cpu.frame.buffers[plan->output] = output;
    if (!r->placed) return gs_cpu_run(&r->cpu, (gs_range){0, plan->step_count}, batches, count), true;
    row_counts rows;
    if (!start_pass(r, batches, count, &rows)) return false;
    const int output_rows = rows_of(&plan->steps[plan->step_count - 1], rows);
    gs_range waiting = {0}; /* the CPU's steps run together, once the device needs their results */
    for (int i = 0; i < plan->step_count; i++) {
        const gs_step *step = &r->placed->steps[i];
        const int side = r->placed->on_device[i] ? DEVICE : HOST;
        if (side == DEVICE) gs_cpu_run(&r->cpu, waiting, batches, count);
        waiting = (gs_range){side == DEVICE ? i + 1 : waiting.first, i + 1};
        if (!rows_of(step, rows)) continue;
        const bool touches_output = step->out == plan->output || step->in == plan->output;
        if (side == DEVICE && touches_output && !make_room_for_output(r, bytes_of(r, plan->output, output_rows)))
            return false;
        if (!prepare_buffers(r, step, side, rows) || (side == DEVICE && !run_on_device(r, step, rows_of(step, rows))))
            return false;
    }
    gs_cpu_run(&r->cpu, waiting, batches, count);
    return bring(r, HOST, plan->output, output_rows);
}
