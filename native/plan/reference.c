#include "plan/reference.h"

#include <math.h>

static double product(const gs_matrix *matrix, int row, const float *in) {
    double sum = matrix->bias ? matrix->bias[row] : 0;
    float weights[256];
    for (int at = 0, count = gs_layout_of(matrix->type).values; at < matrix->columns; at += count) {
        gs_dequantize(matrix->type, matrix->data + row * gs_row_bytes(matrix) + gs_bytes_of(matrix->type, at), count,
                      weights);
        for (int i = 0; i < count; i++) sum += (double)weights[i] * in[at + i];
    }
    return sum;
}

static void matmul(const gs_step *step, const float *in, float *out) {
    for (const gs_matrix *part = step->parts; part < step->parts + step->part_count; part++)
        for (int row = 0; row < part->rows; row++, out++)
            *out = (step->accumulates ? *out : 0) + product(part, row, in);
}

static void gated(const gs_step *step, const float *in, float *out) {
    for (int row = 0; row < step->parts[0].rows; row++) {
        double gate = product(&step->parts[0], row, in);
        out[row] = gate / (1 + exp(-gate)) * product(&step->parts[1], row, in);
    }
}

static void norm(const gs_step *step, const float *in, float *out, int width) {
    double squares = 0;
    for (int i = 0; i < width; i++) squares += (double)in[i] * in[i];
    for (int i = 0; i < width; i++) out[i] = in[i] / sqrt(squares / width + step->epsilon) * step->gain[i];
}

static void angles(const gs_step *step, const gs_row *row, float *out, int pairs) {
    for (int i = 0; i < pairs; i++) {
        double angle = (double)row->position[step->axes[i]] * step->frequencies[i];
        out[2 * i] = cos(angle);
        out[2 * i + 1] = sin(angle);
    }
}

static float *cached(const gs_reference *state, const gs_step *step, const gs_row *row, int index) {
    const gs_attention *a = &state->plan->attention;
    size_t slot = ((size_t)row->sequence * a->layers + step->layer) * state->length + index;
    return state->cache + slot * 2 * a->kv_heads * a->head_size;
}

static void rope(const gs_reference *state, const gs_step *step, const gs_row *row, const float *turn, float *qkv) {
    const gs_attention *a = &state->plan->attention;
    for (int head = 0; head < a->heads + a->kv_heads; head++)
        for (int i = 0; i < 2 * a->rope_pairs; i += 2) {
            float *pair = qkv + head * a->head_size + i, x = pair[0], y = pair[1];
            pair[0] = x * turn[i] - y * turn[i + 1];
            pair[1] = x * turn[i + 1] + y * turn[i];
        }
    for (int i = 0; i < 2 * a->kv_heads * a->head_size; i++)
        cached(state, step, row, row->index)[i] =
            gs_half_to_float(gs_half_from_float(qkv[a->heads * a->head_size + i]));
}

static void attend(const gs_reference *state, const gs_step *step, const gs_row *row, const float *q, float *out) {
    const gs_attention *a = &state->plan->attention;
    for (int head = 0; head < a->heads; head++, q += a->head_size, out += a->head_size) {
        double total = 0, sums[GS_MAX_HEAD_SIZE] = {0};
        for (int index = 0; index <= row->index; index++) {
            const float *key = cached(state, step, row, index) + head / (a->heads / a->kv_heads) * a->head_size;
            const float *value = key + a->kv_heads * a->head_size;
            double score = 0;
            for (int i = 0; i < a->head_size; i++) score += (double)q[i] * key[i];
            double weight = exp(score * a->scale);
            total += weight;
            for (int i = 0; i < a->head_size; i++) sums[i] += weight * value[i];
        }
        for (int i = 0; i < a->head_size; i++) out[i] = sums[i] / total;
    }
}

void gs_reference_step(const gs_reference *state, const gs_step *step, const gs_batch *batch) {
    const size_t width = state->plan->widths[step->out];
    for (int t = 0; t < gs_step_rows(step, batch); t++) {
        const gs_row *row = &batch->rows[t];
        const gs_matrix *table = step->parts;
        const float *in = state->buffers[step->in] + (size_t)t * state->plan->widths[step->in];
        float *out = state->buffers[step->out] + t * width;
        switch (step->kind) {
        case GS_STEP_GATHER:
            gs_dequantize(table->type, table->data + row->token * gs_row_bytes(table), width, out);
            break;
        case GS_STEP_ANGLES: angles(step, row, out, state->plan->attention.rope_pairs); break;
        case GS_STEP_NORM: norm(step, in, out, (int)width); break;
        case GS_STEP_MATMUL: matmul(step, in, out); break;
        case GS_STEP_GATED: gated(step, in, out); break;
        case GS_STEP_ROPE: rope(state, step, row, in, out); break;
        case GS_STEP_ATTENTION: attend(state, step, row, in, out); break;
        case GS_STEP_SELECT:
            memmove(out, state->buffers[step->out] + batch->selected[t] * width, width * sizeof *out);
            break;
        case GS_STEP_KINDS: break;
        }
    }
}
