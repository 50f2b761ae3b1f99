/* What prompts with pictures, and drafts, need of gs_eval. */
#pragma once

#include "runtime/context.h"

/* Beside an input. Without an embedding, the input is text. */
typedef struct {
    const float *embedding;
    int32_t row, column; /* in its picture */
    int32_t advance;     /* how far the position moves after it: a picture's longer side, at its last token */
} gs_image_token;

/* As gs_eval. `image_tokens` may be NULL. */
bool gs_eval_with_images(gs_context *context, const gs_input *inputs, const gs_image_token *image_tokens, size_t count,
                         float *logits);

/* The same, after the caller has set the `draft` of the inputs' sequences. It clears those. */
bool gs_eval_drafts(gs_context *context, const gs_input *inputs, const gs_image_token *image_tokens, size_t count,
                    float *logits);

/* The checks that gs_eval starts with. */
bool gs_check_inputs(const gs_context *context, const gs_input *inputs, size_t count, const float *logits);

/* Forgets the tokens by which the sequence is ahead, if any. */
void gs_drop_draft(gs_context *context, int32_t sequence);

/* Runs again the tokens that the sequence has, and that its states have forgotten. */
bool gs_catch_up(gs_context *context, int32_t sequence);

/* For a token of the sequence's history. */
gs_row gs_row_of(const gs_context *context, int32_t sequence, int32_t index);
