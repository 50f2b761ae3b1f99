#pragma once

#include "runtime/context.h"
#include "runtime/images/views.h"

/* Encodes the views that these tokens still lack. */
bool gs_encode_tokens(gs_context *context, gs_views *views, gs_range wanted);

/* Into [tokens][the model's image_width]. Only the tokens in `wanted` are sure to be written. */
bool gs_encode_bitmap(gs_context *context, const gs_projector *projector, const gs_bitmap *image, gs_range wanted,
                      float *embeddings);
