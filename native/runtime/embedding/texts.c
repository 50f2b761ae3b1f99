#include "runtime/embedding/texts.h"

#include <stdio.h>

#include "base/error.h"

enum { LISTING_BYTES = 400 };

static bool refuse_prompt_name(const gs_model *model, gs_text wanted) {
    const gs_entry *names = model->embedder.prompt_names;
    if (!names || !names->count)
        return gs_fail("%s: has no prompts, so none is named \"%.*s\". Leave out the name.", model->file.path,
                       GS_SHOW(wanted));
    char listing[LISTING_BYTES] = "";
    const uint8_t *cursor = names->items;
    for (size_t i = 0, used = 0; i < names->count && used < sizeof listing; i++) {
        const gs_text name = gs_next_string(&cursor);
        used += snprintf(listing + used, sizeof listing - used, "%s%.*s", i ? ", " : "", GS_SHOW(name));
    }
    return gs_fail("%s: has no prompt named \"%.*s\". Use one of: %s.", model->file.path, GS_SHOW(wanted), listing);
}

/* As in sentence-transformers, every model knows the names "query" and "document", which may stand for no text. */
static bool find_prompt(const gs_model *model, gs_text name, gs_text *prompt) {
    const gs_embedder *e = &model->embedder;
    const uint8_t *names = e->prompts ? e->prompt_names->items : NULL, *texts = e->prompts ? e->prompts->items : NULL;
    for (size_t i = 0; e->prompts && i < e->prompts->count; i++) {
        *prompt = gs_next_string(&texts);
        if (!gs_text_compare(gs_next_string(&names), name)) return true;
    }
    *prompt = gs_text_of("");
    return gs_text_is(name, "query") || gs_text_is(name, "document") || refuse_prompt_name(model, name);
}

/* Those of the prompt by itself, without a special token at their end. */
static bool count_prompt_tokens(gs_text_request *request) {
    const gs_vocab *vocab = &request->model->vocab;
    const int64_t count = gs_vocab_encode_start(vocab, request->prompt, GS_ADD_SPECIAL | GS_PARSE_SPECIAL, NULL, 0);
    const bool is_closed = vocab->single.count && vocab->single.ids[vocab->single.count - 1] != GS_FIRST_TEXT;
    request->prompt_tokens = (int32_t)GS_MIN(count - is_closed, request->limit);
    return count >= 0;
}

bool gs_choose_prompt(gs_text_request *request, const gs_embedding_options *options) {
    const gs_embedder *e = &request->model->embedder;
    if (options->prompt && options->prompt_name)
        return gs_fail("there is a prompt and a prompt's name. Give only one.");
    request->prompt = gs_text_of(options->prompt ? options->prompt : "");
    if (options->prompt_name || (!options->prompt && e->default_prompt_name.length)) {
        const gs_text name = options->prompt_name ? gs_text_of(options->prompt_name) : e->default_prompt_name;
        if (!find_prompt(request->model, name, &request->prompt)) return false;
    }
    return e->pools_prompt || e->plain_template.length || !request->prompt.length || count_prompt_tokens(request);
}

static void set_counts(gs_text_tokens *tokens, size_t count, size_t uncut_count) {
    tokens->count = (int32_t)count;
    tokens->dropped = (int32_t)GS_MIN(uncut_count - count, INT32_MAX);
}

/* The prompt goes before a lone text, or before a pair's query. */
static bool tokenize_plainly(const gs_text_request *request, gs_text text, gs_text_buffer *joined,
                             gs_text_tokens *tokens) {
    const bool is_pair = request->model->purpose == GS_RERANKS;
    gs_append(joined, request->prompt);
    gs_append(joined, is_pair ? request->query : text);
    const gs_text texts[] = {gs_written(joined), text};
    gs_wrapped wrapped;
    if (joined->failed || !gs_vocab_encode_wrapped(&request->model->vocab, texts, is_pair ? 2 : 1, GS_PARSE_SPECIAL,
                                                   request->limit, tokens->ids, tokens->types, &wrapped))
        return false;
    set_counts(tokens, wrapped.count, wrapped.uncut_count);
    return true;
}

/* In a template, what looks like a control token in a user's text stays text. */
static bool append_escaped(const gs_embedder *e, gs_text_buffer *out, gs_text text) {
    for (size_t at = 0, next = 0; at < text.length; at = next) {
        if (gs_utf8_next(text, &next) < 0) return gs_fail("the text is not UTF-8 at byte %zu. Save it as UTF-8.", at);
        if (e->starts_control_token[(uint8_t)text.bytes[at]]) gs_append(out, (gs_text){&(char){GS_ESCAPE}, 1});
        gs_append(out, gs_slice(text, at, next));
    }
    return true;
}

/* `ending` gets what follows the last field. A template without {prompt} has the prompt before its first field. */
static bool fill_template(const gs_text_request *request, gs_text text, gs_text_buffer *out, gs_text *ending) {
    const gs_embedder *e = &request->model->embedder;
    const bool is_prompted = request->prompt.length && e->prompted_template.length;
    const gs_text template = is_prompted ? e->prompted_template : e->plain_template;
    const char *const names[] = {"{prompt}", "{query}", "{document}"};
    const gs_text values[] = {request->prompt, request->query, text};
    size_t copied = 0;
    for (size_t at = 0; at < template.length; at++)
        for (int i = 0; i < GS_COUNT(names); i++) {
            if (!gs_has_at(template, at, names[i])) continue;
            gs_append(out, gs_slice(template, copied, at));
            if (!copied && !is_prompted && !append_escaped(e, out, request->prompt)) return false;
            if (!append_escaped(e, out, values[i])) return false;
            copied = at + strlen(names[i]);
        }
    *ending = gs_slice(template, copied, template.length);
    gs_append(out, *ending);
    return !out->failed;
}

/* A text that is cut keeps the template's ending, since the last token is the one that counts. */
static bool tokenize_in_template(const gs_text_request *request, gs_text text, gs_text_buffer *filled,
                                 gs_text_tokens *tokens) {
    const gs_vocab *vocab = &request->model->vocab;
    const uint32_t flags = GS_PARSE_SPECIAL | GS_PARSE_ESCAPES;
    const int32_t limit = request->limit;
    gs_text ending;
    if (!fill_template(request, text, filled, &ending)) return false;
    const int64_t count = gs_vocab_encode_start(vocab, gs_written(filled), flags, tokens->ids, limit);
    if (count < 0) return false;
    set_counts(tokens, GS_MIN(count, limit), count);
    memset(tokens->types, 0, tokens->count * sizeof *tokens->types);
    if (count <= limit) return true;
    const int64_t kept = gs_vocab_encode_start(vocab, ending, flags | GS_FOLLOWS_TOKENS, NULL, 0);
    if (kept >= limit)
        return gs_fail("a context of %d tokens has no room beside the model's template. Set a larger one (-c).", limit);
    return kept >= 0 &&
           gs_vocab_encode(vocab, ending, flags | GS_FOLLOWS_TOKENS, tokens->ids + limit - kept, kept) >= 0;
}

bool gs_tokenize_text(const gs_text_request *request, gs_text text, gs_text_tokens *tokens) {
    gs_text_buffer buffer = {0};
    const bool done = request->model->embedder.plain_template.length
                          ? tokenize_in_template(request, text, &buffer, tokens)
                          : tokenize_plainly(request, text, &buffer, tokens);
    free(buffer.bytes);
    tokens->unpooled = GS_MAX(GS_MIN(request->prompt_tokens, tokens->count - 1), 0);
    return done;
}
