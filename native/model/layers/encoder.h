/* The layers of embedders and rerankers, which take each text whole, in one pass. */
#pragma once

#include "model/layers/layers.h"

/* No layer needs another's keys later, so all write to one cache. Tokens see their whole text, unless the family
 * `may_be_causal` and the file does not deny that. */
gs_attention_options gs_whole_text_attention(gs_builder *b, bool may_be_causal);

/* For a layer whose window lies around each token, half on each side. A window of 0 is none. */
gs_mask gs_two_sided_mask(gs_builder *b, int window);

/* The sum of each token's own row and its type's. */
gs_value gs_typed_token_embedding(gs_builder *b);

/* Exact GELU, unless the file names another. */
gs_activation gs_encoder_activation(gs_builder *b);
