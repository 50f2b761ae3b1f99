/* What prompts with pictures need of a context. */
#pragma once

#include "base/threads.h"
#include "model/model.h"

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

/* NULL, with an error, if the context is another model's. */
gs_team *gs_team_of(const gs_context *context, const gs_model *model);

bool gs_are_finite(const float *values, size_t count);
