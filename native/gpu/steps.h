/* Turns a step into launches. An API's layer includes this, and fills its table from it. */
#pragma once

#include "gpu/attention.h"
#include "gpu/experts.h"

namespace gpu {

#define GS_START_OP(NAME, name)                                                                                        \
    case GS_OP_##NAME: start_##name(launch, step); break;

/* Returns the scratch memory that the step takes. */
inline size_t start(gs_queue *queue, const gs_step &step, const gs_device_frame &frame) {
    Launcher launch = {queue, frame};
    switch (step.op) {
        GS_EACH_OP(GS_START_OP)
    case GS_OP_COUNT: break;
    }
    return launch.taken;
}

inline size_t scratch_bytes(const gs_step *step, const gs_device_frame *frame) { return start(nullptr, *step, *frame); }

} // namespace gpu
