/* Character classes, case and normal forms, with the tables of `tokenizers`. */
#pragma once

#include "tokens/buffer.h"

/* The bits of a character's class. Each step of `tokenizers` has its own version of Unicode, and so its own bits. */
enum {
    /* In regular expressions. */
    GS_UPPER = 1 << 0,
    GS_TITLE = 1 << 1,
    GS_LOWER = 1 << 2,
    GS_MODIFIER = 1 << 3,
    GS_CASELESS = 1 << 4,
    GS_MARK = 1 << 5,
    GS_NUMBER = 1 << 6,
    GS_DECIMAL = 1 << 7,
    GS_PUNCTUATION = 1 << 8,
    GS_SYMBOL = 1 << 9,
    GS_SPACE = 1 << 10, /* which all steps share */
    GS_HAN = 1 << 11,
    GS_REGEX_WORD = 1 << 12,
    GS_LETTER = GS_UPPER | GS_TITLE | GS_LOWER | GS_MODIFIER | GS_CASELESS,

    GS_NUMERIC = 1 << 13, /* what the step Digits isolates */
    GS_WORD = 1 << 14,    /* what may not touch an added token with single_word */
    GS_BERT_CONTROL = 1 << 15,
    GS_BERT_HAN = 1 << 16,
    GS_BERT_ACCENT = 1 << 17,
    GS_BERT_PUNCTUATION = 1 << 18,
    GS_COMBINING_MARK = 1 << 19, /* what StripAccents drops */

    /* The roles in a grapheme cluster. */
    GS_CLUSTER_EXTEND = 1 << 20,
    GS_CLUSTER_CONTROL = 1 << 21,
    GS_CLUSTER_PREPEND = 1 << 22,
    GS_PICTOGRAPH = 1 << 23,
    GS_CONSONANT = 1 << 24,
    GS_LINKER = 1 << 25,
};

/* A table of runs holds each run's first character << GS_RUN_BITS | its value, in order, from character 0 on. */
enum { GS_RUN_BITS = 11, GS_RUN_VALUE = (1 << GS_RUN_BITS) - 1 };
int gs_value_in_runs(const uint32_t *runs, int count, uint32_t character);

enum { GS_CHARACTER_COUNT = 0x110000 };

/* The character's class. Sets *end past the last character from there on that has the same. */
uint32_t gs_class_of_run(uint32_t character, uint32_t *end);

/* The one byte outside UTF-8 that these functions let through, for GS_PARSE_ESCAPES. */
#define GS_ESCAPE '\xff'

#define GS_SPACE_MARK "\xe2\x96\x81" /* U+2581, SentencePiece's spelling of a space */

static inline bool gs_continues_character(char byte) { return ((uint8_t)byte & 0xc0) == 0x80; }

/* The class of the character at *at, which steps past it; 0 for an escape, and at the end of the text. */
uint32_t gs_next_class(gs_text text, size_t *at);

size_t gs_past_spaces(gs_text text, size_t at);

/* Where the spaces before `at` begin, but no earlier than `earliest`. */
size_t gs_before_spaces(gs_text text, size_t earliest, size_t at);

/* The end of the grapheme cluster that starts at `at`. It takes each Hangul letter and each half of a flag as one. */
size_t gs_cluster_end(gs_text text, size_t at);

void gs_append_lowercase(gs_text_buffer *out, gs_text text);

/* A form is any of these bits: NFD has none, and NFKC both. */
enum { GS_COMPOSED = 1, GS_COMPATIBLE = 2 };
void gs_append_normal_form(gs_text_buffer *out, gs_text text, uint32_t form);
