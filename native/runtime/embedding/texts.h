/* The tokens that an embedder or a reranker gets for a text: with the prompt, the query and the template, and cut to
 * the context's length as sentence-transformers cuts them. */
#pragma once

#include "model/model.h"

/* What the texts of one call share. */
typedef struct {
    const gs_model *model;
    int32_t limit;
    gs_text query, prompt;
    int32_t prompt_tokens; /* that pooling leaves out */
} gs_text_request;

typedef struct {
    int32_t *ids, *types; /* with room for the limit */
    int32_t count, dropped;
    int32_t unpooled; /* at the start; below the count */
} gs_text_tokens;

/* Sets the request's prompt. */
bool gs_choose_prompt(gs_text_request *request, const gs_embedding_options *options);

bool gs_tokenize_text(const gs_text_request *request, gs_text text, gs_text_tokens *tokens);
