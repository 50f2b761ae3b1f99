#include "runtime/cpu_backend.h"

#include "runtime/variants.h"

bool gs_cpu_open(gs_cpu_backend *cpu, const gs_plan *plan, int sequences, int length, int threads) {
    *cpu = (gs_cpu_backend){.kernels = gs_chosen_kernels(), .frame = {.plan = plan, .length = length}};
    if (!cpu->kernels) return false;
    gs_frame *frame = &cpu->frame;
    cpu->kernels->measure(frame);
    for (int i = 0; i < GS_MAX_BUFFERS; i++)
        if (i != plan->output &&
            !(frame->buffers[i] = GS_NEW(&cpu->arena, float, (size_t)GS_MAX_BATCH * plan->widths[i])))
            return false;
    return (frame->cache = gs_arena_alloc(&cpu->arena, sequences, frame->cache_bytes)) &&
           (frame->shared_scratch = gs_arena_alloc(&cpu->arena, 1, frame->shared_bytes)) &&
           (frame->worker_scratch = gs_arena_alloc(&cpu->arena, threads, frame->worker_bytes)) &&
           (cpu->team = gs_team_create(threads));
}

void gs_cpu_close(gs_cpu_backend *cpu) {
    gs_team_free(cpu->team);
    gs_arena_free(&cpu->arena);
}

static void run_steps(gs_worker *worker, void *argument) {
    const gs_cpu_backend *cpu = argument;
    const gs_plan *plan = cpu->frame.plan;
    for (const gs_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        if (!gs_step_rows(step, cpu->frame.batch)) continue;
        cpu->kernels->steps[step->kind](step, &cpu->frame, worker);
        worker->barrier(worker);
    }
}

void gs_cpu_run(gs_cpu_backend *cpu, const gs_batch *batch, float *output) {
    cpu->frame.batch = batch;
    cpu->frame.buffers[cpu->frame.plan->output] = output;
    gs_team_run(cpu->team, run_steps, cpu);
}
