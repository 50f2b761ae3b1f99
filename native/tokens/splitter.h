/* The pre-tokenizers, or splitters. They cut text into the words within which BPE merges, and are plain functions that
 * match as the regular expressions of `tokenizers` do. */
#pragma once

#include "base/text.h"

/* Gives the end of the match that starts at `at`, or `at` for none. */
typedef size_t (*gs_pattern)(gs_text text, size_t at);

typedef struct {
    const char *const *names; /* as in tokenizer.ggml.pre; NULL ends them */
    gs_pattern patterns[4]; /* each cuts the matches of the one before it, and the gaps between them; NULL ends them */
    bool whole_words;       /* a word that is itself a token skips merging */
    bool adds_bos;          /* when the file does not say */
    bool strips_mask;       /* the token <mask> takes the spaces before it */
} gs_splitter;

/* NULL for an unknown name. */
const gs_splitter *gs_find_splitter(gs_text name);

/* Calls `take` with each word of valid UTF-8 text, in linear time. */
void gs_split(const gs_pattern *patterns, gs_text text, void (*take)(void *state, gs_text word), void *state);
