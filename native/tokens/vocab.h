/* A BPE vocabulary, over bytes or over SentencePiece's characters, read from GGUF metadata. */
#pragma once

#include "format/gguf.h"
#include "ggsmith.h"
#include "tokens/splitter.h"
#include "tokens/tables.h"

#define GS_SPACE_MARK "\xe2\x96\x81" /* U+2581, SentencePiece's spelling of a space */

typedef struct {
    gs_text bytes;
    bool is_added;   /* matched in the text before splitting */
    bool is_control; /* for an added token: matched only on request */
    bool is_end;
    bool strips_left, strips_right; /* takes the white space on that side with it */
    bool is_single_word;            /* matched only where no letter, digit or underscore touches it */
    bool is_only_added;             /* a character that merging spells in bytes, although it has this token */
} gs_token;

typedef struct {
    gs_names names;
    bool has_first_byte[256], has_length[GS_MAX_ADDED_TOKEN_BYTES + 1];
} gs_added_tokens;

/* Where SentencePiece puts a space before text. The last two are those of the Metaspace step, which adds none before a
 * space, and which marks spaces only once all added tokens have been found. */
typedef enum { GS_PREFIX_NEVER, GS_PREFIX_EACH, GS_PREFIX_UNSPACED, GS_PREFIX_FIRST } gs_prefix;

typedef struct {
    int32_t size, bos, eos, unknown;
    bool adds_bos, adds_eos;
    const gs_splitter *splitter; /* NULL for SentencePiece */
    bool uses_nfc, is_metaspace;
    gs_prefix prefix;
    gs_token *tokens;
    int32_t byte_tokens[256];
    gs_names pieces; /* what merges join and make: by their bytes, or SentencePiece's by their spelling */
    gs_added_tokens raw, normalized; /* found before the text is normalized, and after */
    gs_merges merges;
    const gs_entry *scores; /* in a file without merges, any two pieces may join: those that make the highest first */
} gs_vocab;

bool gs_vocab_load(gs_vocab *vocab, gs_gguf *file);

/* Two more flags, for a text that is one part of a prompt: it does not start that, or does not end it. */
enum { GS_PUBLIC_FLAGS = 0xffff, GS_FOLLOWS_TOKENS = 1 << 16, GS_PRECEDES_TOKENS = 1 << 17 };

/* As gs_tokenize. */
int64_t gs_vocab_encode(const gs_vocab *vocab, gs_text text, uint32_t flags, int32_t *ids, size_t capacity);
