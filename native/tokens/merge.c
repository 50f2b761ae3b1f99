#include "tokens/words.h"

/* A word is a linked list of symbols. One that has been merged away is empty. */
typedef struct gs_symbol {
    int32_t token; /* GS_NO_TOKEN for a character that the vocabulary lacks */
    int32_t start, end, previous, next;
} symbol;

/* Maps floats to integers in the opposite order. It never gives 0. */
static uint32_t rank_of_score(float score) {
    const uint32_t bits = gs_float_bits(score);
    return bits >> 31 ? bits : 0x80000000u - bits;
}

/* The rank is 0 when the symbol cannot join the next. */
static gs_merge merge_at(const gs_word_encoder *m, int32_t at) {
    if (at < 0 || m->symbols[at].start == m->symbols[at].end || m->symbols[at].next < 0) return (gs_merge){0};
    const symbol *left = &m->symbols[at], *right = &m->symbols[left->next];
    if (!m->vocab->scores) return *gs_merge_slot(&m->vocab->merges, left->token, right->token);
    const int32_t merged = gs_find_token(&m->vocab->pieces, gs_slice(m->word, left->start, right->end));
    if (merged == GS_NO_TOKEN || m->vocab->tokens[merged].is_control) return (gs_merge){0};
    return (gs_merge){.rank = rank_of_score((float)gs_entry_number(m->vocab->scores, merged)), .merged = merged};
}

static void offer_merge(gs_word_encoder *m, int32_t left) {
    const uint64_t key = (uint64_t)merge_at(m, left).rank << 32 | (uint32_t)left;
    if (!(key >> 32)) return;
    size_t at = m->heap_size++;
    while (at > 0) {
        const size_t parent = (at - 1) / 2;
        if (m->heap[parent] <= key) break;
        m->heap[at] = m->heap[parent];
        at = parent;
    }
    m->heap[at] = key;
}

static uint64_t take_best_merge(gs_word_encoder *m) {
    uint64_t best = m->heap[0], last = m->heap[--m->heap_size];
    size_t at = 0;
    while (2 * at + 1 < m->heap_size) {
        const size_t left = 2 * at + 1, right = left + 1;
        const size_t child = right < m->heap_size && m->heap[right] < m->heap[left] ? right : left;
        if (last <= m->heap[child]) break;
        m->heap[at] = m->heap[child];
        at = child;
    }
    m->heap[at] = last;
    return best;
}

static bool make_room(gs_word_encoder *m, size_t length) {
    if (length > m->room && !m->out_of_memory) {
        gs_arena_free(&m->arena);
        m->room = GS_MAX(length, 2 * m->room);
        m->symbols = GS_NEW(&m->arena, symbol, m->room);
        m->heap = GS_NEW(&m->arena, uint64_t, 2 * m->room);
        m->out_of_memory = !m->symbols || !m->heap;
    }
    return !m->out_of_memory;
}

/* One for each byte, or for each of SentencePiece's characters. Returns their count. */
static int32_t list_symbols(gs_word_encoder *m) {
    const gs_vocab *vocab = m->vocab;
    int32_t count = 0;
    for (size_t start = 0, end = 0; start < m->word.length; start = end) {
        int32_t token;
        if (vocab->kind == GS_BYTE_BPE) {
            token = vocab->byte_tokens[(uint8_t)m->word.bytes[end++]];
            if (token == GS_NO_TOKEN) continue; /* `tokenizers` also drops a byte that the vocabulary lacks */
        } else {
            gs_utf8_next(m->word, &end);
            token = gs_find_token(&vocab->pieces, gs_slice(m->word, start, end));
            if (token != GS_NO_TOKEN && vocab->tokens[token].is_only_added) token = GS_NO_TOKEN;
        }
        m->symbols[count] = (symbol){token, (int32_t)start, (int32_t)end, count - 1, count + 1};
        count++;
    }
    if (count) m->symbols[count - 1].next = -1;
    return count;
}

static void emit_symbol(gs_word_encoder *m, const symbol *s) {
    if (s->token != GS_NO_TOKEN) {
        gs_emit(m, s->token);
        return;
    }
    for (int32_t at = s->start; at < s->end; at++) {
        const int32_t byte = m->vocab->byte_tokens[(uint8_t)m->word.bytes[at]];
        if (byte != GS_NO_TOKEN) gs_emit(m, byte);
        else if (m->vocab->unknown != GS_NO_TOKEN) gs_emit(m, m->vocab->unknown);
    }
}

void gs_merge_word(void *state, gs_text word) {
    gs_word_encoder *m = state;
    const gs_vocab *vocab = m->vocab;
    const int32_t whole = vocab->splitter.whole_words ? gs_find_token(&vocab->pieces, word) : GS_NO_TOKEN;
    if (whole != GS_NO_TOKEN && !vocab->tokens[whole].is_added) {
        gs_emit(m, whole);
        return;
    }
    m->word = word;
    const int32_t count = make_room(m, word.length) ? list_symbols(m) : 0;
    if (!count) return;
    for (int32_t i = 0; i < count; i++) offer_merge(m, i);
    while (m->heap_size) {
        const uint64_t key = take_best_merge(m);
        const int32_t at = (int32_t)(key & INT32_MAX);
        const gs_merge merge = merge_at(m, at);
        if (merge.rank != key >> 32) continue; /* a neighbour has changed since the offer */
        symbol *left = &m->symbols[at], *right = &m->symbols[left->next];
        *left = (symbol){merge.merged, left->start, right->end, left->previous, right->next};
        right->start = right->end;
        if (left->next >= 0) m->symbols[left->next].previous = at;
        offer_merge(m, left->previous);
        offer_merge(m, at);
    }
    for (int32_t i = 0; i >= 0; i = m->symbols[i].next) emit_symbol(m, &m->symbols[i]);
}
