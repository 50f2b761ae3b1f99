/* What prompts with pictures need of a context. */
#pragma once

#include "runtime/runner.h"

/* Beside an input. Without an embedding, the input is text. */
typedef struct {
    const float *embedding;
    int32_t row, column; /* in its picture */
    int32_t advance;     /* how far the position moves after it: a picture's longer side, at its last token */
} gs_pictured;

/* As gs_eval. `pictured` may be NULL. */
bool gs_eval_pictured(gs_context *context, const gs_input *inputs, const gs_pictured *pictured, size_t count,
                      float *logits);

/* The checks that gs_eval starts with. */
bool gs_check_inputs(const gs_context *context, const gs_input *inputs, size_t count, const float *logits);

/* Sets the error if the context is another model's. */
bool gs_check_projector(const gs_context *context, const gs_projector *projector);

/* Opens a runner for the projector's tower or head, on the context's threads and device. */
bool gs_open_vision(gs_context *context, const gs_projector *projector, const gs_plan *plan, gs_extent extent,
                    gs_runner *runner);

/* As gs_encode_image, but only the tokens in `wanted` are sure to be written. */
bool gs_encode_tokens(gs_context *context, const gs_projector *projector, const gs_bitmap *image, gs_range wanted,
                      float *embeddings);

bool gs_are_finite(const float *values, size_t count);
