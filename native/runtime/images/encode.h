#pragma once

#include "runtime/context.h"

/* As gs_encode_image, but only the tokens in `wanted` are sure to be written. */
bool gs_encode_tokens(gs_context *context, const gs_projector *projector, const gs_bitmap *image, gs_range wanted,
                      float *embeddings);
