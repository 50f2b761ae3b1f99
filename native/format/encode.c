/* Text to token ids: added tokens first, then words, then merges within each word. */
#include "format/vocab.h"

#include "base/error.h"
#include "base/numbers.h"
#include "ggsmith.h"

enum { LONGEST_TEXT = 1 << 26 };

/* A word is a linked list of symbols. One that has been merged away holds GS_NO_TOKEN. */
typedef struct {
    int32_t token, previous, next;
} symbol;

typedef struct {
    const gs_vocab *vocab;
    int32_t *ids;
    size_t count, capacity;
    symbol *symbols; /* [text length] */
    uint64_t *heap;  /* [2 * text length] possible merges as rank << 32 | left symbol: best, then leftmost, first */
    size_t heap_size;
} encoder;

static void emit(encoder *e, int32_t token) {
    if (e->count < e->capacity) e->ids[e->count] = token;
    e->count++;
}

static const gs_merge *merge_at(const encoder *e, int32_t left) {
    if (left < 0 || e->symbols[left].token == GS_NO_TOKEN || e->symbols[left].next < 0) return NULL;
    return gs_vocab_merge(e->vocab, e->symbols[left].token, e->symbols[e->symbols[left].next].token);
}

static void offer_merge(encoder *e, int32_t left) {
    const gs_merge *merge = merge_at(e, left);
    if (!merge) return;
    uint64_t key = (uint64_t)merge->rank << 32 | (uint32_t)left;
    size_t at = e->heap_size++;
    for (; at && e->heap[(at - 1) / 2] > key; at = (at - 1) / 2) e->heap[at] = e->heap[(at - 1) / 2];
    e->heap[at] = key;
}

static uint64_t take_best_merge(encoder *e) {
    uint64_t best = e->heap[0], last = e->heap[--e->heap_size];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < e->heap_size; at = child) {
        child += child + 1 < e->heap_size && e->heap[child + 1] < e->heap[child];
        if (last <= e->heap[child]) break;
        e->heap[at] = e->heap[child];
    }
    e->heap[at] = last;
    return best;
}

static void encode_word(void *state, gs_text word) {
    encoder *e = state;
    int32_t whole = e->vocab->splitter->whole_words ? gs_vocab_find(e->vocab, word, false) : GS_NO_TOKEN, count = 0;
    if (whole != GS_NO_TOKEN) {
        emit(e, whole);
        return;
    }
    for (size_t i = 0; i < word.length; i++) {
        int32_t token = e->vocab->byte_tokens[(uint8_t)word.bytes[i]];
        if (token == GS_NO_TOKEN) continue; /* `tokenizers` also drops a byte that the vocabulary lacks */
        e->symbols[count] = (symbol){token, count - 1, count + 1};
        count++;
    }
    if (!count) return;
    e->symbols[count - 1].next = -1;
    for (int32_t i = 0; i < count; i++) offer_merge(e, i);
    while (e->heap_size) {
        uint64_t key = take_best_merge(e);
        int32_t at = (int32_t)(key & INT32_MAX);
        const gs_merge *merge = merge_at(e, at);
        if (!merge || (uint64_t)merge->rank != key >> 32) continue; /* a neighbour has changed since the offer */
        symbol *left = &e->symbols[at], *right = &e->symbols[left->next];
        left->token = merge->merged;
        left->next = right->next;
        right->token = GS_NO_TOKEN;
        if (left->next >= 0) e->symbols[left->next].previous = at;
        offer_merge(e, left->previous);
        offer_merge(e, at);
    }
    for (int32_t i = 0; i >= 0; i = e->symbols[i].next) emit(e, e->symbols[i].token);
}

/* The longest added token that the text starts with. */
static int32_t match_added(const gs_vocab *vocab, gs_text text, bool with_control) {
    if (!vocab->starts_added[(uint8_t)*text.bytes]) return GS_NO_TOKEN;
    for (text.length = GS_MIN(text.length, GS_LONGEST_ADDED_TOKEN); text.length; text.length--) {
        int32_t id = vocab->is_added_length[text.length] ? gs_vocab_find(vocab, text, true) : GS_NO_TOKEN;
        if (id != GS_NO_TOKEN && (with_control || !vocab->tokens[id].is_control)) return id;
    }
    return GS_NO_TOKEN;
}

static void encode_text(encoder *e, gs_text text, uint32_t flags) {
    const gs_vocab *vocab = e->vocab;
    if ((flags & GS_ADD_SPECIAL) && vocab->adds_bos) emit(e, vocab->bos);
    size_t plain = 0;
    for (size_t at = 0; at < text.length;) {
        int32_t added = match_added(vocab, (gs_text){text.bytes + at, text.length - at}, flags & GS_PARSE_SPECIAL);
        if (added == GS_NO_TOKEN) {
            at++;
            continue;
        }
        gs_split(vocab->splitter, (gs_text){text.bytes + plain, at - plain}, encode_word, e);
        emit(e, added);
        plain = at += vocab->tokens[added].bytes.length;
    }
    gs_split(vocab->splitter, (gs_text){text.bytes + plain, text.length - plain}, encode_word, e);
    if ((flags & GS_ADD_SPECIAL) && vocab->adds_eos) emit(e, vocab->eos);
}

static bool is_acceptable(gs_text text) {
    if (text.length > LONGEST_TEXT)
        return gs_fail("the text has %zu bytes; the limit is %d. Pass it in parts.", text.length, LONGEST_TEXT);
    for (size_t at = 0; at < text.length;)
        if (gs_utf8_next(text, &at) < 0) return gs_fail("the text is not UTF-8 at byte %zu. Save it as UTF-8.", at - 1);
    return true;
}

int64_t gs_vocab_encode(const gs_vocab *vocab, gs_text text, uint32_t flags, int32_t *ids, size_t capacity) {
    if (!is_acceptable(text)) return -1;
    gs_arena arena = {0};
    encoder e = {.vocab = vocab, .ids = ids, .capacity = capacity};
    bool done =
        (e.symbols = GS_NEW(&arena, symbol, text.length)) && (e.heap = GS_NEW(&arena, uint64_t, 2 * text.length));
    if (done) encode_text(&e, text, flags);
    gs_arena_free(&arena);
    if (e.count > capacity) done = gs_fail("the text has %zu tokens, and there is room for %zu.", e.count, capacity);
    return done ? (int64_t)e.count : -1;
}
