#include "runtime/cpu_backend.h"

#include "runtime/processor.h"
#include "runtime/variants.h"

enum { CACHE_LINE = 64 };

static bool take_scratch(gs_cpu_backend *cpu) {
    gs_scratch most = {0};
    for (const gs_step *step = cpu->plan->steps; step < cpu->plan->steps + cpu->plan->step_count; step++) {
        const gs_kernel *kernel = cpu->kernels->of_op[step->op];
        const gs_scratch own = kernel->scratch ? kernel->scratch(step) : (gs_scratch){0};
        most = (gs_scratch){GS_MAX(most.shared_bytes, own.shared_bytes), GS_MAX(most.worker_bytes, own.worker_bytes)};
    }
    gs_frame *frame = &cpu->frame;
    frame->worker_bytes = GS_ROUND_UP(most.worker_bytes, CACHE_LINE);
    frame->shared_scratch = gs_arena_alloc(&cpu->arena, 1, most.shared_bytes);
    frame->worker_scratch = gs_arena_alloc(&cpu->arena, gs_team_size(cpu->team), frame->worker_bytes);
    return frame->shared_scratch && frame->worker_scratch;
}

bool gs_cpu_open(gs_cpu_backend *cpu, const gs_plan *plan, gs_team *team, gs_extent extent, const gs_pages *states) {
    float **buffers = GS_NEW(&cpu->arena, float *, plan->buffer_count);
    cpu->kernels = gs_chosen_kernels();
    if (!buffers || !cpu->kernels) return false;
    cpu->plan = plan;
    cpu->team = team;
    cpu->frame = (gs_frame){.buffers = buffers,
                            .states = states,
                            .cache_types = extent.cache_types,
                            .float_rounding = extent.float_rounding,
                            .reads_across_pages = gs_is_intel()};
    for (int i = 0; i < plan->buffer_count; i++) {
        if (i == plan->output) continue;
        buffers[i] = GS_NEW(&cpu->arena, float, (size_t)extent.rows * plan->buffers[i].width);
        if (!buffers[i]) return false;
    }
    return take_scratch(cpu);
}

void gs_cpu_close(gs_cpu_backend *cpu) { gs_arena_free(&cpu->arena); }

static void run_step(gs_cpu_backend *cpu, const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    cpu->kernels->of_op[step->op]->run(step, frame, worker);
    worker->barrier(worker);
}

static void run_steps(gs_worker *worker, void *argument) {
    gs_cpu_backend *cpu = argument;
    const gs_step *steps = cpu->plan->steps;
    gs_frame frame = cpu->frame;
    for (const gs_step *step = steps + cpu->steps.first; step < steps + cpu->steps.end; step++)
        for (int batch = 0; batch < cpu->batches; batch++) {
            frame.batch = cpu->frame.batch + batch;
            frame.first_row = batch * GS_MAX_BATCH;
            if (gs_step_rows(step, frame.batch)) run_step(cpu, step, &frame, worker);
        }
}

void gs_cpu_run(gs_cpu_backend *cpu, gs_range steps, const gs_batch *batches, int count) {
    if (steps.first == steps.end) return;
    cpu->frame.batch = batches;
    cpu->batches = count;
    cpu->steps = steps;
    gs_team_run(cpu->team, run_steps, cpu);
}
