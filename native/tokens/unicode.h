/* Character classes, case and normal forms, with the tables of `tokenizers`. */
#pragma once

#include "tokens/buffer.h"

/* A character has one of the first nine bits. By other versions of Unicode, GS_DIGIT is what the digit step isolates,
 * and GS_WORD what may not touch an added token with single_word. */
enum {
    GS_UPPER = 1 << 0, /* Lu, Lt */
    GS_LOWER = 1 << 1,
    GS_CASELESS = 1 << 2, /* Lm, Lo */
    GS_MARK = 1 << 3,
    GS_NUMBER = 1 << 4,
    GS_BLANK = 1 << 5,
    GS_NEWLINE = 1 << 6,
    GS_SYMBOL = 1 << 7, /* P, S */
    GS_OTHER = 1 << 8,
    GS_DIGIT = 1 << 9,
    GS_WORD = 1 << 10,
    GS_BERT_CONTROL = 1 << 11, /* what BERT's normalizer drops */
    GS_BERT_HAN = 1 << 12,
    GS_BERT_ACCENT = 1 << 13,
    GS_BERT_PUNCTUATION = 1 << 14,
    GS_COMBINING_MARK = 1 << 15, /* what StripAccents drops */
    GS_CLUSTER_EXTEND = 1 << 16, /* these six are the roles in a grapheme cluster */
    GS_CLUSTER_CONTROL = 1 << 17,
    GS_CLUSTER_PREPEND = 1 << 18,
    GS_PICTOGRAPH = 1 << 19,
    GS_CONSONANT = 1 << 20,
    GS_LINKER = 1 << 21,
    GS_LETTER = GS_UPPER | GS_LOWER | GS_CASELESS,
    GS_SPACE = GS_BLANK | GS_NEWLINE,
};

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
