/* The three ways to make tokens of one word: BPE, WordPiece and Unigram. */
#pragma once

#include "tokens/vocab.h"

/* Starts with the first four fields set. Free the arena and the work's bytes at the end. */
typedef struct {
    const gs_vocab *vocab;
    int32_t *ids;
    size_t capacity;
    bool spells_control; /* whether Unigram may take a control token as a piece, as `tokenizers` does */
    size_t count;        /* goes on past the capacity */
    gs_text_buffer work; /* WordPiece's marked word, or Unigram's paths */
    bool out_of_memory;  /* the rest is BPE's */
    gs_arena arena;
    gs_text word;
    struct gs_symbol *symbols; /* [room] */
    uint64_t *heap;            /* [2 * room] possible merges as rank << 32 | left symbol: best, then leftmost, first */
    size_t room, heap_size;
} gs_word_encoder;

static inline void gs_emit(gs_word_encoder *w, int32_t token) {
    if (w->count < w->capacity) w->ids[w->count] = token;
    w->count++;
}

/* Each emits the word's tokens. The state is a gs_word_encoder. */
void gs_merge_word(void *state, gs_text word);
void gs_wordpiece_word(void *state, gs_text word);
void gs_unigram_word(void *state, gs_text word);
