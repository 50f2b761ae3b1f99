/* From the states of a text's tokens to its vector or its score. */
#pragma once

#include "model/embedder.h"

/* `states` is [tokens.end][width], and those before tokens.first do not count. `pooled` gets `width` values for each of
 * the embedder's poolings. */
void gs_pool(const gs_embedder *embedder, const float *states, gs_range tokens, int width, float *pooled);

/* Writes the vector or the score, from a row of the head's output. */
void gs_finish_result(const gs_embedder *embedder, const float *row, float *result);
