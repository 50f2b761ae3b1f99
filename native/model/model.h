#pragma once

#include "ggsmith.h"
#include "model/embedder.h"
#include "plan/plan.h"
#include "tokens/vocab.h"

struct gs_model {
    gs_gguf file; /* its arena holds the vocabulary and the plan */
    gs_vocab vocab;
    gs_plan plan;
    int32_t trained_context;
    int32_t longest_context; /* learned positions end with their table */
    int32_t short_context;   /* a longer sequence has LongRoPE's long frequencies throughout; 0 for other models */
    int32_t width;
    int32_t image_width; /* of a picture's token: the width, and as much again for each layer that it adds to */
    bool has_sections;   /* a picture's tokens have their row and column in their positions */
    gs_purpose purpose;
    gs_embedder embedder; /* unless it generates */
    const char *warning;
};

/* Sets the error for a file that has only a vocabulary, and so no plan. */
bool gs_check_weights(const gs_model *model);

/* Sets the error for logits that are not finite, after a search of the weights for the cause. Returns false. */
bool gs_fail_for_logits(const gs_model *model, bool has_narrow_cache);

/* Sets the error for an id outside the vocabulary. */
bool gs_check_token(const gs_model *model, int32_t token);
