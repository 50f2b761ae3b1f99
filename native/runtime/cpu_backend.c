#include "runtime/cpu_backend.h"

#include "runtime/variants.h"

bool gs_cpu_open(gs_cpu_backend *cpu, const gs_plan *plan, gs_team *team, gs_extent extent) {
    if (!(cpu->kernels = gs_chosen_kernels())) return false;
    gs_frame *frame = &cpu->frame;
    cpu->team = team, frame->plan = plan, frame->shape = extent.cache;
    cpu->kernels->measure(frame);
    for (int i = 0; i < GS_MAX_BUFFERS; i++)
        if (i != plan->output &&
            !(frame->buffers[i] = GS_NEW(&cpu->arena, float, (size_t)extent.rows * plan->widths[i])))
            return false;
    return (frame->cache = gs_arena_alloc(&cpu->arena, extent.sequences, frame->cache_bytes)) &&
           (frame->shared_scratch = gs_arena_alloc(&cpu->arena, 1, frame->shared_bytes)) &&
           (frame->worker_scratch = gs_arena_alloc(&cpu->arena, gs_team_size(team), frame->worker_bytes));
}

void gs_cpu_close(gs_cpu_backend *cpu) { gs_arena_free(&cpu->arena); }

static void run_step(gs_cpu_backend *cpu, const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    cpu->kernels->steps[step->kind](step, frame, worker);
    worker->barrier(worker);
}

static gs_frame frame_of_batch(gs_frame frame, int batch) {
    frame.batch += batch;
    for (int i = 0; i < GS_MAX_BUFFERS; i++) frame.buffers[i] = gs_frame_row(&frame, i, batch * GS_MAX_BATCH);
    return frame;
}

static void run_steps(gs_worker *worker, void *argument) {
    gs_cpu_backend *cpu = argument;
    const gs_plan *plan = cpu->frame.plan;
    for (const gs_step *step = plan->steps + cpu->steps.first; step < plan->steps + cpu->steps.end; step++)
        for (int batch = 0; batch < cpu->batches && gs_step_rows(step, cpu->frame.batch + batch); batch++) {
            const gs_frame frame = batch ? frame_of_batch(cpu->frame, batch) : cpu->frame;
            run_step(cpu, step, &frame, worker);
        }
}

void gs_cpu_run(gs_cpu_backend *cpu, gs_range steps, const gs_batch *batches, int count) {
    if (steps.first == steps.end) return;
    cpu->frame.batch = batches;
    cpu->batches = count;
    cpu->steps = steps;
    gs_team_run(cpu->team, run_steps, cpu);
}
