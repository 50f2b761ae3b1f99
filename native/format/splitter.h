/* Cuts text into the words within which BPE merges: hand-written forms of the tokenizers' regular expressions. */
#pragma once

#include "base/text.h"

typedef struct {
    const char *name;     /* as in tokenizer.ggml.pre */
    bool llama3_pattern;  /* else GPT-2's */
    int longest_number;   /* digits per word in Llama 3's pattern */
    bool isolates_digits; /* cuts out each digit before the pattern runs */
    bool whole_words;     /* a word that is itself a token skips merging */
    bool adds_bos;        /* when the file does not say */
} gs_splitter;

/* NULL for an unknown name. */
const gs_splitter *gs_find_splitter(gs_text name);

/* Calls `take` with each word of valid UTF-8 text, in linear time. */
void gs_split(const gs_splitter *splitter, gs_text text, void (*take)(void *state, gs_text word), void *state);
