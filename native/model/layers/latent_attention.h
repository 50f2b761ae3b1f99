/* DeepSeek's multi-head latent attention. */
#pragma once

#include "model/layers/layers.h"

/* From the first products to the output product. Scores are scaled by `score_factor` / sqrt(a head's key size). */
gs_value gs_latent_attention(gs_builder *b, gs_value x, gs_value angles, float score_factor);
