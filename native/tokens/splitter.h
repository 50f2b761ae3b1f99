/* The pre-tokenizers, or splitters. They cut text into the words within which BPE merges. */
#pragma once

#include "tokens/buffer.h"
#include "tokens/matcher.h"

enum { GS_MAX_PATTERNS = 6 };

/* A row of the table in splitter_table.c. */
typedef struct {
    const char *names;                     /* as in tokenizer.ggml.pre, with spaces between them */
    const char *patterns[GS_MAX_PATTERNS]; /* each cuts the matches of the one before it, and the gaps between them */
    bool whole_words;                      /* a word that is itself a token skips merging */
    bool adds_bos;                         /* when the file does not say */
    bool strips_mask;                      /* the token <mask> takes the spaces before it */
    bool is_recent;                        /* llama.cpp's build 9222 does not know the names */
    bool marks_spaces;                     /* no patterns and no bytes: BPE is on SentencePiece's characters */
    bool is_metaspace;                     /* with that, a mark starts the text and each word */
} gs_splitter;

/* The first row with that name, or NULL. */
const gs_splitter *gs_find_splitter(gs_text name);

typedef struct {
    gs_matcher matchers[GS_MAX_PATTERNS];
    int count;
} gs_patterns;

/* Those of tokenizer.ggsmith.patterns, or else the row's. */
bool gs_load_patterns(gs_patterns *patterns, const gs_splitter *splitter, gs_gguf *file);

typedef struct {
    const gs_patterns *patterns;
    void (*take)(void *state, gs_text word);
    void *state;
    gs_text_buffer work[GS_MAX_PATTERNS];
} gs_splitting;

/* Calls `take` with each word of valid UTF-8 text, in linear time. */
void gs_split(gs_splitting *splitting, gs_text text);
