/* BPE within one word. */
#pragma once

#include "tokens/vocab.h"

/* Starts with the first three fields set. Free the arena at the end. */
typedef struct {
    const gs_vocab *vocab;
    int32_t *ids;
    size_t capacity, count; /* the count goes on past the capacity */
    bool out_of_memory;
    gs_arena arena;
    gs_text word;
    struct gs_symbol *symbols; /* [room] */
    uint64_t *heap;            /* [2 * room] possible merges as rank << 32 | left symbol: best, then leftmost, first */
    size_t room, heap_size;
} gs_merger;

static inline void gs_emit(gs_merger *m, int32_t token) {
    if (m->count < m->capacity) m->ids[m->count] = token;
    m->count++;
}

/* Emits the word's tokens. The state is a gs_merger. */
void gs_merge_word(void *state, gs_text word);
