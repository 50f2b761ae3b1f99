/* Keys under tokenizer.ggsmith hold what `tokenizers` does and llama.cpp has no key for. See docs/tokenizers.md. */
#include "tokens/pieces.h"
#include "tokens/roles.h"

enum { MAX_WORD_CHARACTERS = 1000 };

static bool flag(gs_gguf *file, const char *key, bool fallback) { return gs_gguf_integer(file, key, 0, 1, fallback); }

static gs_prefix prefix_of(gs_gguf *file, gs_text metaspace) {
    if (!flag(file, "tokenizer.ggml.add_space_prefix", true)) return GS_PREFIX_NEVER;
    if (gs_text_is(metaspace, "first")) return GS_PREFIX_FIRST;
    if (gs_text_is(metaspace, "always")) return GS_PREFIX_UNSPACED;
    return GS_PREFIX_EACH;
}

static void load_sentencepiece_bpe(gs_vocab *vocab, gs_gguf *file) {
    const gs_text metaspace = gs_gguf_string(file, "tokenizer.ggsmith.metaspace", "");
    vocab->kind = GS_SENTENCEPIECE_BPE;
    vocab->is_metaspace = metaspace.length;
    vocab->splits_at_marks = flag(file, "tokenizer.ggsmith.metaspace_split", false);
    vocab->prefix = prefix_of(file, metaspace);
}

/* llama's without a prefix. Only llama.cpp merges the two in different ways. */
static void load_gemma4(gs_vocab *vocab, gs_gguf *file) {
    load_sentencepiece_bpe(vocab, file);
    vocab->prefix = GS_PREFIX_NEVER;
    gs_gguf_array(file, "tokenizer.ggml.merges", true, true);
}

static void load_gpt2(gs_vocab *vocab, gs_gguf *file) {
    const gs_text name = gs_gguf_string(file, "tokenizer.ggml.pre", NULL);
    const gs_splitter *splitter = gs_find_splitter(name);
    if (!splitter) {
        gs_gguf_fail(file, "the pre-tokenizer \"%.*s\" is not supported. Convert the model with `ggsmith convert`.",
                     GS_SHOW(name));
        return;
    }
    vocab->splitter = *splitter;
    if (splitter->marks_spaces) {
        load_gemma4(vocab, file);
        vocab->is_metaspace = vocab->splits_at_marks = splitter->is_metaspace;
        if (splitter->is_metaspace) vocab->prefix = GS_PREFIX_UNSPACED;
        return;
    }
    vocab->kind = GS_BYTE_BPE;
    gs_load_patterns(&vocab->patterns, splitter, file);
}

static void load_wordpiece(gs_vocab *vocab, gs_gguf *file) {
    vocab->kind = GS_WORDPIECE;
    vocab->prefix = GS_PREFIX_EACH; /* as GGUF spells the pieces */
    vocab->longest_word = gs_gguf_integer(file, "tokenizer.ggsmith.longest_word", 0, MAX_WORD_CHARACTERS, 100);
}

static void load_unigram(gs_vocab *vocab, gs_gguf *file) {
    const bool merges_spaces = flag(file, "tokenizer.ggml.remove_extra_whitespaces", false);
    const bool adds_space = flag(file, "tokenizer.ggml.add_space_prefix", false);
    vocab->kind = GS_UNIGRAM;
    vocab->is_metaspace = true;
    vocab->splits_at_spaces = flag(file, "tokenizer.ggsmith.whitespace_split", merges_spaces);
    vocab->splits_at_marks = flag(file, "tokenizer.ggsmith.metaspace_split", true);
    vocab->falls_back_to_bytes = flag(file, "tokenizer.ggsmith.byte_fallback", false);
    vocab->prefix = adds_space ? GS_PREFIX_UNSPACED : GS_PREFIX_NEVER;
}

static bool load_kind(gs_vocab *vocab, gs_gguf *file) {
    static const struct {
        const char *name;
        void (*load)(gs_vocab *vocab, gs_gguf *file);
    } MODELS[] = {{"gpt2", load_gpt2},
                  {"llama", load_sentencepiece_bpe},
                  {"gemma4", load_gemma4},
                  {"bert", load_wordpiece},
                  {"t5", load_unigram}};
    const gs_text model = gs_gguf_string(file, "tokenizer.ggml.model", NULL);
    for (int i = 0; i < GS_COUNT(MODELS); i++) {
        if (!gs_text_is(model, MODELS[i].name)) continue;
        MODELS[i].load(vocab, file);
        return !file->failed;
    }
    return gs_gguf_fail(file, "the tokenizer \"%.*s\" is not supported. Use one of gpt2, llama, gemma4, bert and t5.",
                        GS_SHOW(model));
}

static void add_step(gs_vocab *vocab, gs_gguf *file, const char *name) {
    gs_add_normalizer_step(&vocab->normalizer, file, gs_text_of(name));
}

/* For a file that does not list the steps. */
static void add_usual_steps(gs_vocab *vocab, gs_gguf *file) {
    if (flag(file, "tokenizer.ggsmith.nfc", flag(file, "tokenizer.ggml.normalizer.nfc", false)))
        add_step(vocab, file, "nfc");
    if (vocab->kind == GS_UNIGRAM) add_step(vocab, file, "charsmap");
    if (vocab->kind != GS_WORDPIECE) return;
    const bool lowercases = flag(file, "tokenizer.ggml.normalizer.lowercase", true);
    add_step(vocab, file, "drop_controls");
    add_step(vocab, file, "space_han");
    if (flag(file, "tokenizer.ggml.normalizer.strip_accents", lowercases)) {
        add_step(vocab, file, "nfd");
        add_step(vocab, file, "drop_accents");
    }
    if (lowercases) add_step(vocab, file, "lowercase");
}

static bool load_normalizer(gs_vocab *vocab, gs_gguf *file) {
    const gs_entry *names = gs_gguf_array(file, "tokenizer.ggsmith.normalizers", true, false);
    if (!names) {
        add_usual_steps(vocab, file);
        return !file->failed;
    }
    const uint8_t *cursor = names->items;
    for (size_t i = 0; i < names->count; i++)
        if (!gs_add_normalizer_step(&vocab->normalizer, file, gs_next_string(&cursor))) return false;
    return true;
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

/* The result lasts as long as the file. */
static gs_text normalized_copy(const gs_vocab *vocab, gs_gguf *file, gs_text text) {
    gs_text_buffer buffers[2] = {{0}, {0}};
    if (text.length <= GS_MAX_ADDED_TOKEN_BYTES) text = gs_normalize_text(&vocab->normalizer, text, buffers);
    if (buffers[0].failed || buffers[1].failed)
        gs_gguf_fail(file, "has an added token that cannot be normalized." GS_REMEDY_DAMAGED);
    char *copy = gs_gguf_alloc(file, text.length, 1);
    if (copy) memcpy(copy, text.bytes, text.length);
    free(buffers[0].bytes);
    free(buffers[1].bytes);
    return (gs_text){copy, text.length};
}

static void insert_listed(gs_vocab *vocab, gs_gguf *file, gs_added_tokens *added, listed_texts listed,
                          bool *is_listed) {
    const uint8_t *cursor = listed.texts ? listed.texts->items : NULL;
    for (size_t i = 0; i < count_of(listed.ids); i++) {
        const int32_t id = listed_id(vocab, file, listed.ids, i);
        is_listed[id] = true;
        const gs_text text = gs_next_string(&cursor);
        insert_added(added, file, added == &vocab->normalized ? normalized_copy(vocab, file, text) : text, id);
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

static void load_strips(gs_vocab *vocab, gs_gguf *file) {
    const gs_entry *left = gs_gguf_array(file, "tokenizer.ggsmith.lstrip_ids", false, false);
    const gs_entry *right = gs_gguf_array(file, "tokenizer.ggsmith.rstrip_ids", false, false);
    for (size_t i = 0; i < count_of(left); i++) vocab->tokens[listed_id(vocab, file, left, i)].strips_left = true;
    for (size_t i = 0; i < count_of(right); i++) vocab->tokens[listed_id(vocab, file, right, i)].strips_right = true;
    const int32_t mask = gs_find_token(&vocab->raw.names, gs_text_of("<mask>"));
    if (vocab->splitter.strips_mask && mask != GS_NO_TOKEN) vocab->tokens[mask].strips_left = true;
    if (right || vocab->kind != GS_SENTENCEPIECE_BPE || !is_named_phi3(file)) return;
    /* Other converters' files rely on llama.cpp knowing Phi-3's tokens by the model's name. */
    for (gs_token *token = vocab->tokens; token < vocab->tokens + vocab->size; token++)
        token->strips_right = !gs_text_is(token->bytes, "<unk>") && !gs_text_is(token->bytes, "<s>") &&
                              !gs_text_is(token->bytes, "<|endoftext|>");
}

bool gs_vocab_load(gs_vocab *vocab, gs_gguf *file) {
    if (!load_kind(vocab, file) || !load_normalizer(vocab, file)) return false;
    if (!gs_load_pieces(vocab, file) || !load_added_tokens(vocab, file)) return false;
    load_strips(vocab, file);
    load_restrictions(vocab, file);
    return gs_load_roles(vocab, file);
}
