#include "runtime/embedding/pooling.h"

#include <math.h>

static const double SHORTEST_LENGTH = 1e-12; /* that a vector is divided by, as in torch */

static void weighted_sum(gs_pooling pooling, const float *states, gs_range tokens, size_t width, float *restrict out) {
    memset(out, 0, width * sizeof *out);
    double total = 0;
    for (int t = tokens.first; t < tokens.end; t++) {
        const float weight = pooling == GS_POOL_WEIGHTED_MEAN ? (float)(t + 1) : 1;
        for (size_t i = 0; i < width; i++) out[i] += weight * states[t * width + i];
        total += weight;
    }
    const float divisor = (float)(pooling == GS_POOL_SUM_OVER_ROOT ? sqrt(total) : total);
    for (size_t i = 0; i < width; i++) out[i] /= divisor;
}

/* A NaN stays one. */
static void largest(const float *states, gs_range tokens, size_t width, float *restrict out) {
    memcpy(out, states + tokens.first * width, width * sizeof *out);
    for (const float *row = states + tokens.first * width; row < states + tokens.end * width; row += width)
        for (size_t i = 0; i < width; i++) out[i] = row[i] > out[i] || isnan(row[i]) ? row[i] : out[i];
}

void gs_pool(const gs_embedder *embedder, const float *states, gs_range tokens, int width, float *pooled) {
    for (int i = 0; i < embedder->pooling_count; i++, pooled += width) {
        const gs_pooling pooling = embedder->poolings[i];
        if (pooling == GS_POOL_FIRST || pooling == GS_POOL_LAST) {
            const size_t token = pooling == GS_POOL_FIRST ? tokens.first : tokens.end - 1;
            memcpy(pooled, states + token * width, width * sizeof *pooled);
        } else if (pooling == GS_POOL_MAX) {
            largest(states, tokens, width, pooled);
        } else {
            weighted_sum(pooling, states, tokens, width, pooled);
        }
    }
}

static float score_of(const gs_embedder *embedder, const float *row) {
    const double logit = embedder->head_width == 2 ? (double)row[0] - row[1] : row[0];
    return (float)(embedder->has_sigmoid ? 1 / (1 + exp(-logit)) : logit);
}

/* As in sentence-transformers, a vector is shortened after it is normalized. */
void gs_finish_result(const gs_embedder *embedder, const float *row, float *result) {
    if (!embedder->vector_width) {
        *result = score_of(embedder, row);
        return;
    }
    double squares = 0;
    for (int i = 0; i < embedder->head_width; i++) squares += (double)row[i] * row[i];
    const double factor = embedder->normalizes ? 1 / fmax(sqrt(squares), SHORTEST_LENGTH) : 1;
    for (int i = 0; i < embedder->vector_width; i++) result[i] = (float)(row[i] * factor);
}
