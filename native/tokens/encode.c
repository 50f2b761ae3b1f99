/* Text to token ids, in the stages of `tokenizers`: added tokens, normalizing, the added tokens that are looked for in
 * normalized text, words, and the pieces of each word. */
#include "tokens/words.h"

enum { LONGEST_TEXT = 1 << 26 };

typedef struct {
    gs_word_encoder words;
    const gs_vocab *vocab;
    bool parses_control;
    gs_splitting splitting;
    gs_text_buffer normalized[2], prefixed, unescaped, marked; /* each stage's text */
} encoder;

/* Gets the text between two added tokens. */
typedef void (*text_stage)(encoder *e, gs_text text, bool is_first);

/* Writes the prefix, and then the text with each `byte` replaced. */
static gs_text rewrite(gs_text_buffer *out, const char *prefix, gs_text text, char byte, const char *replacement) {
    out->length = 0;
    gs_append(out, gs_text_of(prefix));
    for (const char *found; (found = memchr(text.bytes, byte, text.length));) {
        const size_t at = found - text.bytes;
        gs_append(out, gs_slice(text, 0, at));
        gs_append(out, gs_text_of(replacement));
        text = gs_slice(text, at + 1, text.length);
    }
    gs_append(out, text);
    return gs_written(out);
}

/* The Metaspace step. */
static void encode_marked(encoder *e, gs_text text, bool is_first) {
    const gs_vocab *vocab = e->vocab;
    const bool wants_prefix = vocab->prefix == GS_PREFIX_UNSPACED || (vocab->prefix == GS_PREFIX_FIRST && is_first);
    const bool is_spaced = gs_has_at(text, 0, " ") || gs_has_at(text, 0, GS_SPACE_MARK);
    text = rewrite(&e->marked, wants_prefix && !is_spaced ? GS_SPACE_MARK : "", text, ' ', GS_SPACE_MARK);
    for (size_t at = 0, end; at < text.length; at = end) {
        end = vocab->splits_at_marks ? at + 1 : text.length;
        while (end < text.length && !gs_has_at(text, end, GS_SPACE_MARK)) end++;
        if (vocab->kind == GS_UNIGRAM) gs_unigram_word(&e->words, gs_slice(text, at, end));
        else gs_merge_word(&e->words, gs_slice(text, at, end));
    }
}

static void encode_wordpiece(encoder *e, gs_text word, bool is_first) {
    (void)is_first;
    gs_wordpiece_word(&e->words, word);
}

/* Drops the spaces. A character of the class `isolated` is a word of its own. */
static void split_at_spaces(encoder *e, gs_text text, uint32_t isolated, text_stage next) {
    size_t start = 0;
    for (size_t at = 0, end = 0; at < text.length; at = end) {
        const uint32_t class = gs_next_class(text, &end);
        if (!(class & (GS_SPACE | isolated))) continue;
        if (start < at) next(e, gs_slice(text, start, at), false);
        if (class & isolated) next(e, gs_slice(text, at, end), false);
        start = end;
    }
    if (start < text.length) next(e, gs_slice(text, start, text.length), false);
}

static void encode_words(encoder *e, gs_text text, bool is_first) {
    const gs_vocab *vocab = e->vocab;
    if (memchr(text.bytes, GS_ESCAPE, text.length)) text = rewrite(&e->unescaped, "", text, GS_ESCAPE, "");
    if (vocab->kind == GS_BYTE_BPE) gs_split(&e->splitting, text);
    else if (vocab->kind == GS_WORDPIECE) split_at_spaces(e, text, GS_BERT_PUNCTUATION, encode_wordpiece);
    else if (vocab->splits_at_spaces) split_at_spaces(e, text, 0, encode_marked);
    else encode_marked(e, text, is_first);
}

/* The longest added token at `at`. Moves *end past it. */
static int32_t match_added(const gs_added_tokens *added, gs_text text, size_t at, size_t *end) {
    if (!added->has_first_byte[(uint8_t)text.bytes[at]]) return GS_NO_TOKEN;
    for (size_t length = GS_MIN(text.length - at, GS_MAX_ADDED_TOKEN_BYTES); length > 0; length--) {
        if (!added->has_length[length]) continue;
        const int32_t id = gs_find_token(&added->names, gs_slice(text, at, at + length));
        if (id == GS_NO_TOKEN) continue;
        *end = at + length;
        return id;
    }
    return GS_NO_TOKEN;
}

static bool follows_word(gs_text text, size_t at) {
    if (!at) return false;
    at--;
    while (at && gs_continues_character(text.bytes[at])) at--;
    return gs_next_class(text, &at) & GS_WORD;
}

/* A match that does not count stays text, and no shorter one is looked for inside it. */
static bool counts(const encoder *e, const gs_token *token, gs_text text, size_t at, size_t end) {
    if (token->is_control && (!e->parses_control || (at && text.bytes[at - 1] == GS_ESCAPE))) return false;
    return !token->is_single_word || !(follows_word(text, at) || (gs_next_class(text, &end) & GS_WORD));
}

/* The search goes on at the end of each match, so it also finds tokens among the spaces that one has taken. */
static void cut_at_added(encoder *e, const gs_added_tokens *added, gs_text text, bool is_first, text_stage next) {
    size_t plain = 0, spaces_end = 0; /* no run of spaces is walked twice */
    for (size_t at = 0, end; at < text.length; at = end) {
        end = at + 1;
        const int32_t id = match_added(added, text, at, &end);
        if (id == GS_NO_TOKEN || !counts(e, &e->vocab->tokens[id], text, at, end)) continue;
        const gs_token *token = &e->vocab->tokens[id];
        const size_t start = token->strips_left ? gs_before_spaces(text, plain, at) : at;
        if (plain < start) next(e, gs_slice(text, plain, start), is_first && !plain);
        if (token->strips_right) spaces_end = gs_past_spaces(text, GS_MAX(end, spaces_end));
        plain = token->strips_right ? spaces_end : end;
        if (start < plain) gs_emit(&e->words, id);
    }
    if (plain < text.length) next(e, gs_slice(text, plain, text.length), is_first && !plain);
}

static void normalize(encoder *e, gs_text text, bool is_first) {
    const gs_vocab *vocab = e->vocab;
    text = gs_normalize_text(&vocab->normalizer, text, e->normalized);
    if (vocab->kind == GS_SENTENCEPIECE_BPE && !vocab->is_metaspace)
        text = rewrite(&e->prefixed, vocab->prefix == GS_PREFIX_EACH ? GS_SPACE_MARK : "", text, ' ', GS_SPACE_MARK);
    cut_at_added(e, &vocab->normalized, text, is_first, encode_words);
}

static bool is_acceptable(gs_text text, bool with_escapes) {
    if (text.length > LONGEST_TEXT)
        return gs_fail("the text has %zu bytes; the limit is %d. Shorten it, or pass it in parts.", text.length,
                       LONGEST_TEXT);
    for (size_t at = 0; at < text.length;)
        if (gs_utf8_next(text, &at) < 0 && !(with_escapes && text.bytes[at - 1] == GS_ESCAPE))
            return gs_fail("the text is not UTF-8 at byte %zu. Save it as UTF-8.", at - 1);
    return true;
}

/* Gives whether the buffer had failed. */
static bool release_buffer(gs_text_buffer *buffer) {
    free(buffer->bytes);
    return buffer->failed;
}

/* False if any stage had failed. */
static bool release(encoder *e) {
    gs_text_buffer *buffers[] = {&e->normalized[0], &e->normalized[1], &e->prefixed,
                                 &e->unescaped,     &e->marked,        &e->words.work};
    bool failed = e->words.out_of_memory;
    for (int i = 0; i < GS_COUNT(buffers); i++) failed |= release_buffer(buffers[i]);
    for (int i = 0; i < GS_MAX_PATTERNS; i++) failed |= release_buffer(&e->splitting.work[i]);
    gs_arena_free(&e->words.arena);
    return !failed;
}

int64_t gs_vocab_encode_start(const gs_vocab *vocab, gs_text text, uint32_t flags, int32_t *ids, size_t capacity) {
    if (!is_acceptable(text, flags & GS_PARSE_ESCAPES)) return -1;
    encoder e = {{.vocab = vocab, .ids = ids, .capacity = capacity}, vocab, .parses_control = flags & GS_PARSE_SPECIAL};
    e.splitting = (gs_splitting){&vocab->patterns, gs_merge_word, .state = &e.words};
    e.words.spells_control = e.parses_control && !(flags & GS_PARSE_ESCAPES);
    const bool is_first = !(flags & GS_FOLLOWS_TOKENS), is_last = !(flags & GS_PRECEDES_TOKENS);
    bool is_past_text = false;
    for (int i = 0; i < vocab->single.count; i++) {
        if (vocab->single.ids[i] == GS_FIRST_TEXT) {
            cut_at_added(&e, &vocab->raw, text, is_first, normalize);
            is_past_text = true;
        } else if ((flags & GS_ADD_SPECIAL) && (is_past_text ? is_last : is_first)) {
            gs_emit(&e.words, vocab->single.ids[i]);
        }
    }
    return release(&e) ? (int64_t)e.words.count : -1;
}

int64_t gs_vocab_encode(const gs_vocab *vocab, gs_text text, uint32_t flags, int32_t *ids, size_t capacity) {
    const int64_t count = gs_vocab_encode_start(vocab, text, flags, ids, capacity);
    if (count < 0 || (size_t)count <= capacity) return count;
    gs_fail("the text has %zu tokens, and there is room for %zu.", (size_t)count, capacity);
    return -1;
}
