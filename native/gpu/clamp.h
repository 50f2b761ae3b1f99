/* The clamp step. A group takes one token's row. */
#pragma once

#include "gpu/pieces.h"

namespace gpu {

struct Clamp {
    static constexpr int THREADS = 256;
    using Shared = Nothing;
    const float *offset, *gain;
    gs_clamp_args args;
    gs_rows in, out;
    int width;

    GS_DEVICE void operator()(Shared &) const {
        for (int i = thread_index(); i < width; i += THREADS) {
            float value = gs_row_at(in, group_x())[i];
            if (offset) value = (value - offset[i]) * gain[i];
            gs_row_at(out, group_x())[i] = value < args.lowest    ? args.lowest
                                           : value > args.highest ? args.highest
                                                                  : value;
        }
    }
};

inline void start_clamp(Launcher &launch, const gs_step &step) {
    launch(Clamp{gs_floats_of(&step.weights[GS_CLAMP_OFFSET]), gs_floats_of(&step.weights[GS_CLAMP_GAIN]),
                 step.args.clamp, launch.rows(step.in[0]), launch.rows(step.out), step.out.width},
           launch.frame.count);
}

} // namespace gpu
