/* What an embedder or a reranker has around its layers: how a text is prepared, and how the states of its tokens become
 * a vector or a score. docs/embeddings.md lists the keys. */
#pragma once

#include "model/builder.h"

/* The names of two inputs: each token's row of `token_types`, and the head's pooled states. */
#define GS_TYPE_ROWS "type_rows"
#define GS_POOLED "pooled"

/* In the order of their names in embedder.c. */
typedef enum {
    GS_POOL_MEAN,
    GS_POOL_FIRST,
    GS_POOL_LAST,
    GS_POOL_MAX,
    GS_POOL_SUM_OVER_ROOT, /* the sum, over the square root of the count */
    GS_POOL_WEIGHTED_MEAN, /* token i counts i + 1 times */
    GS_POOLINGS,
} gs_pooling;

typedef struct {
    int32_t max_length;                        /* tokens of a text, unless the context says otherwise */
    const gs_entry *prompt_names, *prompts;    /* NULL if there are none */
    gs_text default_prompt_name;               /* may be empty */
    gs_text plain_template, prompted_template; /* with {query}, {document} and {prompt}; either may be empty */
    bool starts_control_token[256];            /* for each byte, if there is a template */

    gs_weight token_types; /* F32, or absent */
    int window_radius;     /* a layer with a window sees this many tokens on each side */

    gs_pooling poolings[GS_POOLINGS]; /* their results lie side by side */
    int pooling_count;
    bool pools_prompt;
    gs_plan head;     /* it has no steps if the pooled states are the vector */
    int head_width;   /* in a reranker 1, or 2 for the logits of yes and no */
    int vector_width; /* the first values of the head's; 0 in a reranker */
    bool normalizes, has_sigmoid;
} gs_embedder;

/* As sentence-transformers has it. */
const char *gs_pooling_name(gs_pooling pooling);

/* Whether the keys of an architecture that can also generate say that this file does not. */
bool gs_has_pooling(gs_settings *settings);

/* Finishes the plan with the tokens' states as its output, sets the model's purpose, and builds the head. */
void gs_finish_embedder(gs_builder *b, gs_value states);
