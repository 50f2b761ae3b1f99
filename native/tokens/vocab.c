/* Keys under tokenizer.ggsmith hold what `tokenizers` does and llama.cpp has no key for. See docs/tokenizers.md. */
#include "tokens/pieces.h"

static gs_prefix prefix_of(gs_gguf *file, gs_text metaspace) {
    if (!gs_gguf_integer(file, "tokenizer.ggml.add_space_prefix", 0, 1, true)) return GS_PREFIX_NEVER;
    if (gs_text_is(metaspace, "first")) return GS_PREFIX_FIRST;
    if (gs_text_is(metaspace, "always")) return GS_PREFIX_UNSPACED;
    return GS_PREFIX_EACH;
}

static bool load_kind(gs_vocab *vocab, gs_gguf *file) {
    vocab->uses_nfc = gs_gguf_integer(file, "tokenizer.ggsmith.nfc", 0, 1, false);
    const gs_text model = gs_gguf_string(file, "tokenizer.ggml.model", NULL);
    if (gs_text_is(model, "llama")) {
        const gs_text metaspace = gs_gguf_string(file, "tokenizer.ggsmith.metaspace", "");
        vocab->is_metaspace = metaspace.length;
        vocab->prefix = prefix_of(file, metaspace);
        return !file->failed;
    }
    if (gs_text_is(model, "gemma4")) { /* llama's without a prefix. Only llama.cpp merges the two in different ways */
        vocab->is_metaspace = gs_gguf_string(file, "tokenizer.ggsmith.metaspace", "").length;
        vocab->prefix = GS_PREFIX_NEVER;
        return gs_gguf_array(file, "tokenizer.ggml.merges", true, true);
    }
    if (!gs_text_is(model, "gpt2"))
        return gs_gguf_fail(file, "the tokenizer \"%.*s\" is not supported. Use one with BPE: gpt2, llama or gemma4.",
                            GS_SHOW(model));
    const gs_text splitter = gs_gguf_string(file, "tokenizer.ggml.pre", NULL);
    vocab->splitter = gs_find_splitter(splitter);
    if (vocab->splitter) return true;
    return gs_gguf_fail(file, "the pre-tokenizer \"%.*s\" is not supported. Convert the model with `ggsmith convert`.",
                        GS_SHOW(splitter));
}

static size_t count_of(const gs_entry *list) { return list ? list->count : 0; }

static int32_t listed_id(const gs_vocab *vocab, gs_gguf *file, const gs_entry *list, size_t index) {
    const double id = gs_entry_number(list, index);
    if (id >= 0 && id < vocab->size) return (int32_t)id;
    gs_gguf_fail(file, "%.*s names token %g, of %d." GS_REMEDY_DAMAGED, GS_SHOW(list->name), id, vocab->size);
    return 0;
}

static void create_added_table(gs_added_tokens *added, gs_gguf *file, size_t count) {
    added->names.mask = gs_table_mask(count);
    added->names.slots = gs_gguf_alloc(file, added->names.mask + 1, sizeof(gs_name));
}

static void insert_added(gs_added_tokens *added, gs_gguf *file, gs_text text, int32_t id) {
    if (text.length > GS_MAX_ADDED_TOKEN_BYTES)
        gs_gguf_fail(file, "added token %d has %zu bytes; the limit is %d. Use a model with shorter added tokens.", id,
                     text.length, GS_MAX_ADDED_TOKEN_BYTES);
    if (file->failed || !text.length) return;
    added->has_first_byte[(uint8_t)*text.bytes] = true;
    added->has_length[text.length] = true;
    gs_name_token(&added->names, text, id);
}

/* Tokens of any type, each with the text that is looked for. */
typedef struct {
    const gs_entry *ids, *texts;
} listed_texts;

static listed_texts find_listed_texts(gs_gguf *file, const char *ids_key, const char *texts_key) {
    const listed_texts listed = {gs_gguf_array(file, ids_key, false, false),
                                 gs_gguf_array(file, texts_key, true, false)};
    if (count_of(listed.ids) != count_of(listed.texts))
        gs_gguf_fail(file, "%s has %zu ids for %zu texts." GS_REMEDY_DAMAGED, ids_key, count_of(listed.ids),
                     count_of(listed.texts));
    return listed;
}

static void insert_listed(gs_vocab *vocab, gs_gguf *file, gs_added_tokens *added, listed_texts listed,
                          bool *is_listed) {
    const uint8_t *cursor = listed.texts ? listed.texts->items : NULL;
    for (size_t i = 0; i < count_of(listed.ids); i++) {
        const int32_t id = listed_id(vocab, file, listed.ids, i);
        is_listed[id] = true;
        insert_added(added, file, gs_next_string(&cursor), id);
    }
}

static bool load_added_tokens(gs_vocab *vocab, gs_gguf *file) {
    const listed_texts raw = find_listed_texts(file, "tokenizer.ggsmith.raw_ids", "tokenizer.ggsmith.raw_texts");
    const listed_texts normalized =
        find_listed_texts(file, "tokenizer.ggsmith.normalized_ids", "tokenizer.ggsmith.normalized_texts");
    size_t count = count_of(raw.ids);
    for (int32_t id = 0; id < vocab->size; id++) count += vocab->tokens[id].is_added;
    create_added_table(&vocab->raw, file, count);
    create_added_table(&vocab->normalized, file, count_of(normalized.ids));
    bool *is_listed = gs_gguf_alloc(file, vocab->size, sizeof(bool));
    if (file->failed) return false;
    insert_listed(vocab, file, &vocab->raw, raw, is_listed);
    insert_listed(vocab, file, &vocab->normalized, normalized, is_listed);
    for (int32_t id = 0; id < vocab->size; id++)
        if (vocab->tokens[id].is_added && !is_listed[id]) insert_added(&vocab->raw, file, vocab->tokens[id].bytes, id);
    return !file->failed;
}

static bool is_named_phi3(gs_gguf *file) {
    static const char *const NAMES[] = {"phi3", "Phi3", "phi-3", "Phi-3"};
    const gs_text name = gs_gguf_string(file, "general.name", "");
    for (size_t at = 0; at < name.length; at++)
        for (int i = 0; i < GS_COUNT(NAMES); i++)
            if (gs_has_at(name, at, NAMES[i])) return true;
    return false;
}

static void load_restrictions(gs_vocab *vocab, gs_gguf *file) {
    const gs_entry *words = gs_gguf_array(file, "tokenizer.ggsmith.single_word_ids", false, false);
    const gs_entry *only = gs_gguf_array(file, "tokenizer.ggsmith.only_added_ids", false, false);
    for (size_t i = 0; i < count_of(words); i++) vocab->tokens[listed_id(vocab, file, words, i)].is_single_word = true;
    for (size_t i = 0; i < count_of(only); i++) vocab->tokens[listed_id(vocab, file, only, i)].is_only_added = true;
}

static int32_t added_id(const gs_vocab *vocab, const char *text) {
    return gs_find_token(&vocab->raw.names, gs_text_of(text));
}

static void load_strips(gs_vocab *vocab, gs_gguf *file) {
    const gs_entry *left = gs_gguf_array(file, "tokenizer.ggsmith.lstrip_ids", false, false);
    const gs_entry *right = gs_gguf_array(file, "tokenizer.ggsmith.rstrip_ids", false, false);
    for (size_t i = 0; i < count_of(left); i++) vocab->tokens[listed_id(vocab, file, left, i)].strips_left = true;
    for (size_t i = 0; i < count_of(right); i++) vocab->tokens[listed_id(vocab, file, right, i)].strips_right = true;
    const int32_t mask = added_id(vocab, "<mask>");
    if (vocab->splitter && vocab->splitter->strips_mask && mask != GS_NO_TOKEN) vocab->tokens[mask].strips_left = true;
    if (right || vocab->splitter || !is_named_phi3(file)) return;
    /* Other converters' files rely on llama.cpp knowing Phi-3's tokens by the model's name. */
    for (gs_token *token = vocab->tokens; token < vocab->tokens + vocab->size; token++)
        token->strips_right = !gs_text_is(token->bytes, "<unk>") && !gs_text_is(token->bytes, "<s>") &&
                              !gs_text_is(token->bytes, "<|endoftext|>");
}

static int32_t token_id(const gs_vocab *vocab, gs_gguf *file, const char *key) {
    return gs_gguf_integer(file, key, 0, vocab->size - 1, GS_NO_TOKEN);
}

static void mark_end(gs_vocab *vocab, double id) {
    if (id >= 0 && id < vocab->size) vocab->tokens[(int32_t)id].is_end = true;
}

static void load_end_tokens(gs_vocab *vocab, gs_gguf *file) {
    mark_end(vocab, vocab->eos);
    mark_end(vocab, token_id(vocab, file, "tokenizer.ggml.eot_token_id"));
    mark_end(vocab, token_id(vocab, file, "tokenizer.ggml.eom_token_id"));
    const gs_entry *all = gs_gguf_array(file, "tokenizer.ggml.eos_token_ids", false, false);
    for (size_t i = 0; i < count_of(all); i++) mark_end(vocab, gs_entry_number(all, i));
    if (all) return;
    /* Files without the full list rely on llama.cpp knowing these by name. */
    static const char *const USUAL[] = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>",      "<|eot_id|>",
                                        "<|eom_id|>",    "<|return|>",      "<|call|>",        "<end_of_turn>",
                                        "<eos>",         "<turn|>",         "<|tool_response>"};
    for (int i = 0; i < GS_COUNT(USUAL); i++) mark_end(vocab, added_id(vocab, USUAL[i]));
    /* In gpt-oss's format, a reply goes on after the <|end|> of its reasoning. */
    if (added_id(vocab, "<|return|>") == GS_NO_TOKEN) mark_end(vocab, added_id(vocab, "<|end|>"));
}

bool gs_vocab_load(gs_vocab *vocab, gs_gguf *file) {
    if (!load_kind(vocab, file) || !gs_load_pieces(vocab, file) || !load_added_tokens(vocab, file)) return false;
    load_strips(vocab, file);
    load_restrictions(vocab, file);
    vocab->bos = token_id(vocab, file, "tokenizer.ggml.bos_token_id");
    vocab->eos = token_id(vocab, file, "tokenizer.ggml.eos_token_id");
    vocab->unknown = vocab->splitter ? GS_NO_TOKEN : token_id(vocab, file, "tokenizer.ggml.unknown_token_id");
    vocab->adds_bos =
        gs_gguf_integer(file, "tokenizer.ggml.add_bos_token", 0, 1, !vocab->splitter || vocab->splitter->adds_bos);
    vocab->adds_eos = gs_gguf_integer(file, "tokenizer.ggml.add_eos_token", 0, 1, false);
    if ((vocab->adds_bos && vocab->bos < 0) || (vocab->adds_eos && vocab->eos < 0))
        return gs_gguf_fail(file, "asks for a BOS or EOS token that it does not name." GS_REMEDY_DAMAGED);
    load_end_tokens(vocab, file);
    return !file->failed;
}
