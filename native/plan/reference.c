#include "plan/reference.h"

#include <math.h>
#include <stdlib.h>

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

static double activated(const gs_step *step, double x) {
    switch (step->activation) {
    case GS_SILU: return x / (1 + exp(-x));
    case GS_GELU: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case GS_EXACT_GELU: return x / 2 * (1 + erf(x / sqrt(2)));
    case GS_QUICK_GELU: return x / (1 + exp(-1.702 * x));
    case GS_SOFT_CAP: return step->scale * tanh(x / step->scale);
    default: return x;
    }
}

static void put(const gs_step *step, float *out, double value) { *out = (step->accumulates ? *out : 0) + value; }

static void gather(const gs_step *step, const gs_row *row, float *out) {
    const gs_matrix *table = step->parts;
    float *values = malloc(table->columns * sizeof *values);
    gs_dequantize(table->type, table->data + (step->by_position ? row->position[0] : row->token) * gs_row_bytes(table),
                  table->columns, values);
    for (int i = 0; i < table->columns; i++)
        put(step, out + i, row->embedding && !step->by_position ? row->embedding[i] : (double)values[i] * step->scale);
    free(values);
}

static void matmul(const gs_step *step, const float *in, float *out) {
    for (const gs_matrix *part = step->parts; part < step->parts + step->part_count; part++)
        for (int row = 0; row < part->rows; row++) put(step, out++, activated(step, product(part, row, in)));
}

static void gated(const gs_step *step, const float *in, float *out) {
    for (int row = 0; row < step->parts[0].rows; row++)
        out[row] = activated(step, product(&step->parts[0], row, in)) * product(&step->parts[1], row, in);
}

static void route(const gs_plan *plan, const float *scores, float *out) {
    double total = 0;
    for (int expert = 0; expert < plan->experts; expert++) {
        int rank = 0;
        for (int other = 0; other < plan->experts; other++)
            rank += scores[other] > scores[expert] || (scores[other] == scores[expert] && other < expert);
        if (rank < plan->experts_used) out[rank] = (float)expert, total += exp(scores[expert]);
    }
    for (int i = 0; i < plan->experts_used; i++) out[plan->experts_used + i] = exp(scores[(int)out[i]]) / total;
}

static void experts(const gs_plan *plan, const gs_step *step, const float *routes, const float *in, float *out) {
    float *hidden = malloc(step->parts->rows * sizeof *hidden);
    for (int i = 0; i < plan->experts_used; i++) {
        const gs_step up = gs_expert_step(step, (int)routes[i], true),
                      down = gs_expert_step(step, (int)routes[i], false);
        gated(&up, in, hidden);
        for (int row = 0; row < down.parts->rows; row++)
            out[row] += routes[plan->experts_used + i] * product(down.parts, row, hidden);
    }
    free(hidden);
}

static void norm(const gs_step *step, const float *in, float *out, int width) {
    double mean = 0, squares = 0;
    for (int i = 0; step->centers && i < width; i++) mean += (double)in[i] / width;
    for (int i = 0; i < width; i++) squares += (in[i] - mean) * (in[i] - mean);
    for (int i = 0; i < width; i++)
        put(step, out + i,
            (in[i] - mean) / sqrt(squares / width + step->epsilon) * step->gain[i] +
                (step->shift ? step->shift[i] : 0));
}

static void angles(const gs_step *step, const gs_row *row, float *out, int pairs) {
    for (int i = 0; i < pairs; i++) {
        double angle = (double)row->position[step->axes[i]] * step->frequencies[row->is_long][i];
        out[2 * i] = step->magnitude * cos(angle);
        out[2 * i + 1] = step->magnitude * sin(angle);
    }
}

static float *cached(const gs_reference *state, const gs_step *step, const gs_row *row, int index) {
    const gs_attention *a = &state->plan->attention;
    size_t slot = ((size_t)row->sequence * a->layers + step->layer) * state->shape.length + index;
    return state->cache + slot * 2 * a->kv_heads * a->head_size;
}

static void round_head(gs_type type, const float *values, int size, float *out) {
    for (int i = 0; i < size; i++) {
        float largest = 0;
        for (int k = i / 32 * 32; type == GS_Q8_0 && k < GS_MIN(i / 32 * 32 + 32, size); k++)
            largest = fmaxf(largest, fabsf(values[k]));
        const float scale = gs_half_to_float(gs_half_from_float(largest / 127));
        if (type == GS_Q8_0) out[i] = scale ? scale * fmaxf(fminf(rintf(values[i] / scale), 127), -127) : 0;
        else out[i] = type == GS_F16 ? gs_half_to_float(gs_half_from_float(values[i])) : values[i];
    }
}

static void rope(const gs_reference *state, const gs_step *step, const gs_row *row, const float *turn, float *qkv) {
    const gs_attention *a = &state->plan->attention;
    for (int head = 0; head < a->heads + a->kv_heads; head++) {
        float *values = qkv + head * a->head_size;
        const gs_step head_norm = {.epsilon = step->epsilon, .gain = head < a->heads ? step->q_gain : step->k_gain};
        if (head_norm.gain) norm(&head_norm, values, values, a->head_size);
        for (int i = 0; i < a->rope_pairs; i++) {
            const int first = a->pairs_apart ? i : 2 * i, second = first + (a->pairs_apart ? a->rope_pairs : 1);
            const float x = values[first], y = values[second];
            values[first] = x * turn[2 * i] - y * turn[2 * i + 1];
            values[second] = x * turn[2 * i + 1] + y * turn[2 * i];
        }
    }
    for (int head = 0; head < 2 * a->kv_heads; head++)
        round_head(state->shape.types[head / a->kv_heads], qkv + (a->heads + head) * a->head_size, a->head_size,
                   cached(state, step, row, row->index) + head * a->head_size);
}

static void attend(const gs_reference *state, const gs_step *step, const gs_row *row, const float *q, float *out) {
    const gs_attention *a = &state->plan->attention;
    for (int head = 0; head < a->heads; head++, q += a->head_size, out += a->head_size) {
        double total = 0, sums[GS_MAX_HEAD_SIZE] = {0};
        const gs_range seen = step->sight ? row->groups[step->sight - 1] : (gs_range){0, row->index + 1};
        for (int index = seen.first; index < seen.end; index++) {
            if (step->window && row->index - index >= step->window) continue;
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
        const float *in = state->buffers[step->in] + (size_t)t * state->plan->widths[step->in];
        float *out = state->buffers[step->out] + t * width;
        switch (step->kind) {
        case GS_STEP_GATHER: gather(step, row, out); break;
        case GS_STEP_ANGLES: angles(step, row, out, state->plan->attention.rope_pairs); break;
        case GS_STEP_NORM: norm(step, in, out, (int)width); break;
        case GS_STEP_MATMUL: matmul(step, in, out + step->column); break;
        case GS_STEP_GATED: gated(step, in, out); break;
        case GS_STEP_ROPE: rope(state, step, row, in, out); break;
        case GS_STEP_ATTENTION: attend(state, step, row, in, out); break;
        case GS_STEP_SELECT:
            memmove(out, state->buffers[step->out] + batch->selected[t] * width, width * sizeof *out);
            break;
        case GS_STEP_ROUTE: route(state->plan, in, out); break;
        case GS_STEP_EXPERTS:
            experts(state->plan, step, state->buffers[step->routes] + t * state->plan->widths[step->routes], in, out);
            break;
        case GS_STEP_KINDS: break;
        }
    }
}
