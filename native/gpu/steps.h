/* Turns a step into launches. An API's layer includes this, and fills its table from it. */
#pragma once

#include "gpu/attention.h"
#include "gpu/clamp.h"
#include "gpu/experts.h"
#include "gpu/indexer.h"
#include "gpu/ngrams.h"
#include "gpu/recurrent.h"

namespace gpu {

#define GS_STARTER(NAME, name) start_##name,

/* Returns the scratch memory that the step takes. */
inline size_t start(gs_queue *queue, const gs_step &step, const gs_device_frame &frame) {
    static constexpr void (*STARTERS[])(Launcher &, const gs_step &) = {GS_EACH_OP(GS_STARTER)};
    Launcher launch = {queue, frame};
    STARTERS[step.op](launch, step);
    return launch.taken;
}

inline size_t scratch_bytes(const gs_step *step, const gs_device_frame *frame) { return start(nullptr, *step, *frame); }

} // namespace gpu
