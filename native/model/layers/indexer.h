/* Qwen4's sparse attention (QSA): an indexer chooses the blocks of tokens that a layer's attention reads. */
#pragma once

#include "model/layers/layers.h"

/* The layer's options, with its choice. A layer whose compress ratio is 0 has none. */
gs_attention_options gs_with_indexer(gs_builder *b, gs_value x, gs_attention_options options);
