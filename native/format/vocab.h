/* A byte-level BPE vocabulary, read from GGUF metadata. */
#pragma once

#include "format/gguf.h"
#include "format/splitter.h"

enum { GS_NO_TOKEN = -1, GS_MAX_VOCAB = 1 << 22, GS_LONGEST_ADDED_TOKEN = 255 };

typedef struct {
    gs_text bytes;
    bool is_added;   /* matched in the text before splitting, never made by merges */
    bool is_control; /* for an added token: matched only on request */
    bool is_end;
} gs_token;

typedef struct {
    int32_t left, right;
    int32_t rank; /* from 1; 0 marks a free slot */
    int32_t merged;
} gs_merge;

typedef struct {
    int32_t size, bos, eos;
    bool adds_bos, adds_eos;
    const gs_splitter *splitter;
    gs_token *tokens;
    int32_t byte_tokens[256];
    /* Two open-addressed hash tables, at most half full. A token slot holds id + 1. */
    int32_t *token_slots;
    gs_merge *merge_slots;
    size_t token_mask, merge_mask;
    bool starts_added[256], is_added_length[GS_LONGEST_ADDED_TOKEN + 1];
} gs_vocab;

bool gs_vocab_load(gs_vocab *vocab, gs_gguf *file);

/* GS_NO_TOKEN or NULL when there is none. */
int32_t gs_vocab_find(const gs_vocab *vocab, gs_text bytes, bool is_added);
const gs_merge *gs_vocab_merge(const gs_vocab *vocab, int32_t left, int32_t right);

/* As gs_tokenize. */
int64_t gs_vocab_encode(const gs_vocab *vocab, gs_text text, uint32_t flags, int32_t *ids, size_t capacity);
