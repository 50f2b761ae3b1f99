/* Turns a step into launches. An API's layer includes this, and fills its table from it. */
#pragma once

#include "gpu/attention.h"
#include "gpu/experts.h"

namespace gpu {

/* Returns the scratch memory that the step takes. */
inline size_t start(gs_queue *queue, const gs_step &step, const gs_device_frame &frame) {
    Launcher launch = {queue, frame};
    float *out = launch.buffer(step.out);
    const int width = launch.width(step.out);
    switch (step.kind) {
    case GS_STEP_GATHER: launch(Gather{step, frame.rows, out}, frame.count); break;
    case GS_STEP_ANGLES: launch(Angles{step, frame.rows, out, frame.plan->attention.rope_pairs}, frame.count); break;
    case GS_STEP_NORM:
        launch(Norm{{step.gain, step.shift, step.epsilon, step.centers, step.accumulates},
                    launch.buffer(step.in),
                    out,
                    width},
               frame.count);
        break;
    case GS_STEP_MATMUL:
    case GS_STEP_GATED: matmul(launch, step); break;
    case GS_STEP_ROPE: rope(launch, step); break;
    case GS_STEP_ATTENTION: attend(launch, step); break;
    case GS_STEP_SELECT:
        launch(Select{frame.selected, out, frame.count, width}, GS_CEIL_DIV(width, Select::THREADS));
        break;
    case GS_STEP_ROUTE: route(launch, step); break;
    case GS_STEP_EXPERTS: experts(launch, step); break;
    case GS_STEP_KINDS: break;
    }
    return launch.taken;
}

inline size_t scratch_bytes(const gs_step *step, const gs_device_frame *frame) { return start(nullptr, *step, *frame); }

} // namespace gpu
