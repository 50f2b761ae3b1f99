/* The light steps, which take one token's row at a time. */
#include "cpu/decode.h"
#include "cpu/steps.h"

void gs_gather(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_matrix *table = step->parts;
    const gs_range mine = gs_share(worker, gs_step_rows(step, frame->batch));
    for (int t = mine.first; t < mine.end; t++) {
        const gs_row *row = &frame->batch->rows[t];
        if (row->embedding && !step->by_position) { /* the first step of a plan, which adds to nothing */
            memcpy(gs_frame_row(frame, step->out, t), row->embedding, table->columns * sizeof(float));
            continue;
        }
        const uint8_t *data = table->data + (step->by_position ? row->position[0] : row->token) * gs_row_bytes(table);
        for (int first = 0; first < table->columns; first += SPAN) {
            const int count = GS_MIN(SPAN, table->columns - first);
            float values[SPAN], *out = gs_frame_row(frame, step->out, t) + first;
            gs_dequantize(table->type, data + gs_bytes_of(table->type, first), count, values);
            for (int i = 0; i < count; i++) out[i] = values[i] * step->scale + (step->accumulates ? out[i] : 0);
        }
    }
}

void gs_angles(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_range mine = gs_share(worker, frame->batch->count);
    for (int t = mine.first; t < mine.end; t++) {
        const gs_row *row = &frame->batch->rows[t];
        float *out = gs_frame_row(frame, step->out, t);
        for (int i = 0; i < frame->plan->attention.rope_pairs; i++) {
            double angle = (double)row->position[step->axes[i]] * step->frequencies[row->is_long][i];
            out[2 * i] = (float)(step->magnitude * cos(angle));
            out[2 * i + 1] = (float)(step->magnitude * sin(angle));
        }
    }
}

void gs_norm_row(const gs_step *step, const float *in, float *out, int width) {
    vfloat total = splat(0), squares = splat(0);
    for (int i = 0; step->centers && i < width; i += LANES) total += load_some(in + i, width - i);
    const float mean = sum_of_lanes(total) / (float)width;
    for (int i = 0; i < width; i += LANES) {
        vfloat v = pick(lane_numbers() < width - i, load_some(in + i, width - i) - mean, splat(0));
        squares = multiply_add(v, v, squares);
    }
    const float scale = 1 / sqrtf(sum_of_lanes(squares) / (float)width + step->epsilon);
    for (int i = 0; i < width; i += LANES) {
        vfloat v = (load_some(in + i, width - i) - mean) * scale * load_some(step->gain + i, width - i);
        if (step->shift) v += load_some(step->shift + i, width - i);
        if (step->accumulates) v += load_some(out + i, width - i);
        store_some(out + i, v, width - i);
    }
}

void gs_norm(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_range mine = gs_share(worker, gs_step_rows(step, frame->batch));
    for (int t = mine.first; t < mine.end; t++)
        gs_norm_row(step, gs_frame_row(frame, step->in, t), gs_frame_row(frame, step->out, t),
                    frame->plan->widths[step->in]);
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
