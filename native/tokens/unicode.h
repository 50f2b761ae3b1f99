/* Character classes and NFC, with the tables of `tokenizers`. */
#pragma once

#include "base/text.h"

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
    GS_LETTER = GS_UPPER | GS_LOWER | GS_CASELESS,
    GS_SPACE = GS_BLANK | GS_NEWLINE,
};

/* The one byte outside UTF-8 that these functions let through, for GS_PARSE_ESCAPES. */
#define GS_ESCAPE '\xff'

/* The class of the character at *at, which steps past it; 0 at the end of the text. */
int gs_next_class(gs_text text, size_t *at);

/* `work` has room for twice the text's length, and `out` for three times. */
gs_text gs_to_nfc(gs_text text, uint64_t *work, char *out);
