/* The public calls of embedders and rerankers. */
#include "base/error.h"
#include "runtime/context.h"
#include "runtime/options.h"

static gs_text text_of(gs_string string) { return (gs_text){string.length ? string.text : "", string.length}; }

static bool add_text(gs_passes *passes, const gs_text_request *request, gs_text text, gs_text_count *count) {
    gs_text_tokens *tokens = &passes->text;
    if (!gs_tokenize_text(request, text, tokens)) return false;
    if (!tokens->count) return gs_fail("a text has no tokens, and this model adds none. Leave out empty texts.");
    if (count) *count = (gs_text_count){tokens->count, tokens->dropped};
    return gs_passes_add(passes, tokens);
}

static bool run_texts(gs_context *context, gs_purpose purpose, gs_text query, const gs_string *texts, size_t count,
                      const gs_embedding_options *given, float *results, gs_text_count *counts) {
    gs_embedding_options options = GS_EMBEDDING_DEFAULTS;
    gs_text_request request = {context->model, context->options.length, query};
    if (!gs_check_purpose(context->model, purpose) || !gs_read_options(&options, given, "GS_EMBEDDING_DEFAULTS") ||
        !gs_choose_prompt(&request, &options))
        return false;
    if (count && !(texts && results))
        return gs_fail("there are %zu texts, but no buffer with them or for them.", count);
    gs_passes_begin(&context->passes, results);
    for (size_t i = 0; i < count; i++)
        if (!add_text(&context->passes, &request, text_of(texts[i]), counts ? &counts[i] : NULL)) return false;
    return gs_passes_finish(&context->passes);
}

bool gs_embed(gs_context *context, const gs_string *texts, size_t count, const gs_embedding_options *options,
              float *vectors, gs_text_count *counts) {
    return run_texts(context, GS_EMBEDS, gs_text_of(""), texts, count, options, vectors, counts);
}

static bool add_ids(gs_context *context, const int32_t *ids, int32_t length) {
    const int32_t limit = context->options.length, known = context->model->vocab.size;
    gs_text_tokens *tokens = &context->passes.text;
    if (length < 1 || length > limit) return gs_fail("a text has %d tokens. Give from 1 to %d.", length, limit);
    for (int i = 0; i < length; i++) {
        if (ids[i] < 0 || ids[i] >= known)
            return gs_fail("a text has the token %d. The model's go from 0 to %d.", ids[i], known - 1);
        tokens->ids[i] = ids[i];
        tokens->types[i] = 0;
    }
    tokens->count = length;
    tokens->unpooled = 0;
    return gs_passes_add(&context->passes, tokens);
}

bool gs_embed_tokens(gs_context *context, const int32_t *ids, const int32_t *lengths, size_t count, float *vectors) {
    if (!gs_check_purpose(context->model, GS_EMBEDS)) return false;
    if (count && !(ids && lengths && vectors))
        return gs_fail("there are %zu texts, but no buffer with them or for them.", count);
    gs_passes_begin(&context->passes, vectors);
    for (size_t i = 0; i < count; ids += lengths[i++])
        if (!add_ids(context, ids, lengths[i])) return false;
    return gs_passes_finish(&context->passes);
}

bool gs_rerank(gs_context *context, const gs_string *query, const gs_string *documents, size_t count,
               const gs_embedding_options *options, float *scores, gs_text_count *counts) {
    if (!query) return gs_fail("there is no query.");
    return run_texts(context, GS_RERANKS, text_of(*query), documents, count, options, scores, counts);
}
