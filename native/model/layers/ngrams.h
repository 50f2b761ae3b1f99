/* Qwen4's per-layer embeddings (PLE): rows of a large table, named by hashes of the latest tokens. */
#pragma once

#include "model/layers/layers.h"

typedef struct {
    int layer;     /* that takes them, or GS_NO_LAYER */
    int longest;   /* tokens of an n-gram */
    gs_value rows; /* of all heads */
} gs_ngram_embeddings;

/* Before the layers. */
gs_ngram_embeddings gs_look_up_ngrams(gs_builder *b);

/* Adds their value to each of the residual's streams, as far as their key is like that stream. */
void gs_add_ngrams(gs_builder *b, gs_value streams, gs_ngram_embeddings embeddings);
