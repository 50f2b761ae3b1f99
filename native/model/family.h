/* A family of text models. The build lists each `const gs_family gs_family_NAME =` that it finds in families/. */
#pragma once

#include <math.h>

#include "model/layers/layers.h"

typedef struct {
    const char *architecture; /* in general.architecture */
    gs_value (*logits)(gs_builder *b);
    gs_value (*states)(gs_builder *b); /* of an embedder's or a reranker's tokens. Either of the two may be NULL */
    void (*mtp_layer)(gs_builder *b, gs_value x); /* adds a layer for multi-token prediction to `x`; may be NULL */
} gs_family;

/* Reads the vocabulary and builds the plan of a text model, from its open file. */
bool gs_load_text_model(struct gs_model *model);

/* Makes a model of the first layer for multi-token prediction. Each of its rows needs a hidden state, as an embedding.
 * It shares the other's file and vocabulary, and owns only its file's arena, which the caller frees in any case. */
bool gs_load_mtp_layer(const struct gs_model *model, struct gs_model *mtp);
