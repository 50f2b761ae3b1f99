/* Text to token ids, in the stages of `tokenizers`: added tokens, normalizing, the added tokens that are looked for in
 * normalized text, words, and merges within each word. */
#include "base/error.h"
#include "ggsmith.h"
#include "tokens/merge.h"
#include "tokens/unicode.h"

enum { LONGEST_TEXT = 1 << 26 };

typedef struct {
    gs_merger merger;
    const gs_vocab *vocab;
    bool parses_control;
    uint64_t *nfc_work;
    /* Each stage's text. None is more than 3 bytes for each of the input's, and a prefix. */
    char *composed, *normalized, *marked;
} encoder;

/* Gets the text between two added tokens. */
typedef void (*text_stage)(encoder *e, gs_text text, bool is_first);

static gs_text rewrite(gs_text text, bool adds_prefix, bool marks_spaces, bool drops_escapes, char *out) {
    const gs_text mark = gs_text_of(GS_SPACE_MARK);
    size_t length = adds_prefix ? mark.length : 0;
    memcpy(out, mark.bytes, length);
    for (size_t i = 0; i < text.length; i++) {
        const gs_text bytes = marks_spaces && text.bytes[i] == ' ' ? mark : gs_slice(text, i, i + 1);
        if (drops_escapes && text.bytes[i] == GS_ESCAPE) continue;
        for (size_t k = 0; k < bytes.length; k++) out[length++] = bytes.bytes[k];
    }
    return (gs_text){out, length};
}

static void encode_words(encoder *e, gs_text text, bool is_first) {
    const gs_vocab *vocab = e->vocab;
    const bool wants_prefix = vocab->prefix == GS_PREFIX_UNSPACED || (vocab->prefix == GS_PREFIX_FIRST && is_first);
    const bool is_spaced = *text.bytes == ' ' || gs_has_at(text, 0, GS_SPACE_MARK);
    text = rewrite(text, wants_prefix && !is_spaced, vocab->is_metaspace, true, e->marked);
    static const gs_pattern NO_PATTERNS[] = {NULL}; /* SentencePiece's word is the whole text */
    gs_split(vocab->splitter ? vocab->splitter->patterns : NO_PATTERNS, text, gs_merge_word, &e->merger);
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
    while (at && ((uint8_t)text.bytes[at] & 0xc0) == 0x80) at--;
    return gs_next_class(text, &at) & GS_WORD;
}

/* A match that does not count stays text, and no shorter one is looked for inside it. */
static bool counts(const encoder *e, const gs_token *token, gs_text text, size_t at, size_t end) {
    if (token->is_control && (!e->parses_control || (at && text.bytes[at - 1] == GS_ESCAPE))) return false;
    return !token->is_single_word || !(follows_word(text, at) || (gs_next_class(text, &end) & GS_WORD));
}

/* Where the spaces before `at` begin, but no earlier than `plain`. */
static size_t before_spaces(gs_text text, size_t plain, size_t at) {
    size_t start = plain;
    for (size_t next = plain; next < at;)
        if (!(gs_next_class(text, &next) & GS_SPACE)) start = next;
    return start;
}

static size_t past_spaces(gs_text text, size_t at) {
    size_t next = at;
    while (gs_next_class(text, &next) & GS_SPACE) at = next;
    return at;
}

/* The search goes on at the end of each match, so it also finds tokens among the spaces that one has taken. */
static void cut_at_added(encoder *e, const gs_added_tokens *added, gs_text text, bool is_first, text_stage next) {
    size_t plain = 0, spaces_end = 0; /* no run of spaces is walked twice */
    for (size_t at = 0, end; at < text.length; at = end) {
        end = at + 1;
        const int32_t id = match_added(added, text, at, &end);
        if (id == GS_NO_TOKEN || !counts(e, &e->vocab->tokens[id], text, at, end)) continue;
        const gs_token *token = &e->vocab->tokens[id];
        const size_t start = token->strips_left ? before_spaces(text, plain, at) : at;
        if (plain < start) next(e, gs_slice(text, plain, start), is_first && !plain);
        if (token->strips_right) spaces_end = past_spaces(text, GS_MAX(end, spaces_end));
        plain = token->strips_right ? spaces_end : end;
        if (start < plain) gs_emit(&e->merger, id);
    }
    if (plain < text.length) next(e, gs_slice(text, plain, text.length), is_first && !plain);
}

static void normalize(encoder *e, gs_text text, bool is_first) {
    const gs_vocab *vocab = e->vocab;
    if (vocab->uses_nfc) text = gs_to_nfc(text, e->nfc_work, e->composed);
    if (!vocab->splitter && !vocab->is_metaspace)
        text = rewrite(text, vocab->prefix == GS_PREFIX_EACH, true, false, e->normalized);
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

static bool allocate_stages(encoder *e, size_t length, gs_arena *arena) {
    const size_t room = 3 * (length + 1);
    e->nfc_work = GS_NEW(arena, uint64_t, e->vocab->uses_nfc ? 2 * length : 0);
    e->composed = GS_NEW(arena, char, room);
    e->normalized = GS_NEW(arena, char, room);
    e->marked = GS_NEW(arena, char, room);
    return e->nfc_work && e->composed && e->normalized && e->marked;
}

int64_t gs_vocab_encode(const gs_vocab *vocab, gs_text text, uint32_t flags, int32_t *ids, size_t capacity) {
    if (!is_acceptable(text, flags & GS_PARSE_ESCAPES)) return -1;
    gs_arena arena = {0};
    encoder e = {{.vocab = vocab, .ids = ids, .capacity = capacity}, vocab, .parses_control = flags & GS_PARSE_SPECIAL};
    gs_merger *m = &e.merger;
    bool done = allocate_stages(&e, text.length, &arena);
    const bool is_first = !(flags & GS_FOLLOWS_TOKENS), is_last = !(flags & GS_PRECEDES_TOKENS);
    if ((flags & GS_ADD_SPECIAL) && is_first && vocab->adds_bos) gs_emit(m, vocab->bos);
    if (done) cut_at_added(&e, &vocab->raw, text, is_first, normalize);
    if ((flags & GS_ADD_SPECIAL) && is_last && vocab->adds_eos) gs_emit(m, vocab->eos);
    gs_arena_free(&arena);
    gs_arena_free(&m->arena);
    if (m->count > capacity) done = gs_fail("the text has %zu tokens, and there is room for %zu.", m->count, capacity);
    return done && !m->out_of_memory ? (int64_t)m->count : -1;
}
