/* The clamp step. A value that is not a number stays so, and the damage that made it still shows. */
#include "cpu/decode.h"
#include "cpu/steps.h"

static void clamp_rows(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_rows in = gs_rows_of(frame, step->in[0]), out = gs_rows_of(frame, step->out);
    const float *offset = gs_floats_of(&step->weights[GS_CLAMP_OFFSET]);
    const float *gain = gs_floats_of(&step->weights[GS_CLAMP_GAIN]);
    const vfloat lowest = splat(step->args.clamp.lowest), highest = splat(step->args.clamp.highest);
    const int width = step->out.width;
    const gs_range mine = gs_share(worker, gs_step_rows(step, frame->batch));
    for (int t = mine.first; t < mine.end; t++)
        for (int i = 0; i < width; i += LANES) {
            vfloat v = load_some(gs_row_at(in, t) + i, width - i);
            if (offset) v = (v - load_some(offset + i, width - i)) * load_some(gain + i, width - i);
            store_some(gs_row_at(out, t) + i, pick(v < lowest, lowest, pick(v > highest, highest, v)), width - i);
        }
}

const gs_kernel KERNEL(clamp) = {clamp_rows};
