/* The light steps, which take one token's row at a time. */
#include "cpu/decode.h"
#include "cpu/steps.h"

void gs_gather(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_matrix *table = step->parts;
    const gs_range mine = gs_share(worker, frame->batch->count);
    for (int t = mine.first; t < mine.end; t++)
        gs_dequantize(table->type, table->data + frame->batch->rows[t].token * gs_row_bytes(table), table->columns,
                      gs_frame_row(frame, step->out, t));
}

void gs_angles(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_range mine = gs_share(worker, frame->batch->count);
    for (int t = mine.first; t < mine.end; t++) {
        float *out = gs_frame_row(frame, step->out, t);
        for (int i = 0; i < frame->plan->attention.rope_pairs; i++) {
            double angle = (double)frame->batch->rows[t].position[step->axes[i]] * step->frequencies[i];
            out[2 * i] = (float)cos(angle);
            out[2 * i + 1] = (float)sin(angle);
        }
    }
}

void gs_norm(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const int width = frame->plan->widths[step->in];
    const gs_range mine = gs_share(worker, gs_step_rows(step, frame->batch));
    for (int t = mine.first; t < mine.end; t++) {
        const float *in = gs_frame_row(frame, step->in, t);
        float *out = gs_frame_row(frame, step->out, t);
        vfloat squares = splat(0);
        for (int i = 0; i < width; i += LANES) {
            vfloat v = load_some(in + i, width - i);
            squares = multiply_add(v, v, squares);
        }
        float scale = 1 / sqrtf(sum_of_lanes(squares) / (float)width + step->epsilon);
        for (int i = 0; i < width; i++) out[i] = in[i] * scale * step->gain[i];
    }
}

/* Rows move up in order, so each worker takes its own columns of all of them. */
void gs_select(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_range mine = gs_share(worker, frame->plan->widths[step->out]);
    for (int t = 0; t < frame->batch->selected_count; t++)
        if (frame->batch->selected[t] != t)
            memcpy(gs_frame_row(frame, step->out, t) + mine.first,
                   gs_frame_row(frame, step->out, frame->batch->selected[t]) + mine.first,
                   (mine.end - mine.first) * sizeof(float));
}
