/* A vocabulary and the steps that lead to its tokens, read from GGUF metadata. */
#pragma once

#include "format/gguf.h"
#include "ggsmith.h"
#include "tokens/normalizer.h"
#include "tokens/splitter.h"
#include "tokens/tables.h"
#include "tokens/unicode.h"

typedef enum { GS_BYTE_BPE, GS_SENTENCEPIECE_BPE, GS_WORDPIECE, GS_UNIGRAM } gs_vocab_kind;

typedef struct {
    gs_text bytes;
    bool is_added;   /* matched in the text before splitting */
    bool is_control; /* for an added token: matched only on request */
    bool is_end;
    bool strips_left, strips_right; /* takes the white space on that side with it */
    bool is_single_word;            /* matched only where no letter, digit or underscore touches it */
    bool is_only_added;             /* no piece of a word: such a character is spelled in bytes */
} gs_token;

typedef struct {
    gs_names names;
    bool has_first_byte[256], has_length[GS_MAX_ADDED_TOKEN_BYTES + 1];
} gs_added_tokens;

/* Where SentencePiece puts a space before text. The last two are those of the Metaspace step, which adds none before a
 * space, and which marks spaces only once all added tokens have been found. */
typedef enum { GS_PREFIX_NEVER, GS_PREFIX_EACH, GS_PREFIX_UNSPACED, GS_PREFIX_FIRST } gs_prefix;

enum { GS_FIRST_TEXT = -1, GS_SECOND_TEXT = -2, GS_MAX_TEMPLATE_PARTS = 8 };

/* What a post-processor makes of a text or a pair. Each part is a token or one of the texts, and has a token type. */
typedef struct {
    int count;
    int32_t ids[GS_MAX_TEMPLATE_PARTS], types[GS_MAX_TEMPLATE_PARTS];
} gs_template;

typedef struct {
    gs_vocab_kind kind;
    int32_t size, bos, eos, unknown;
    gs_template single, pair;
    gs_normalizer normalizer;
    gs_splitter splitter; /* the row that the file names, or zeros */
    gs_patterns patterns;
    bool is_metaspace;
    bool splits_at_spaces; /* and drops them */
    bool splits_at_marks;  /* each of which then starts a word */
    gs_prefix prefix;
    gs_token *tokens;
    int32_t byte_tokens[256];
    gs_names pieces; /* what merges join and make: by their bytes, or SentencePiece's by their spelling */
    gs_added_tokens raw, normalized; /* found before the text is normalized, and after */
    gs_merges merges;
    const gs_entry *scores;   /* in BPE without merges, any two pieces may join: those that make the highest first */
    size_t longest_piece;     /* in bytes */
    size_t longest_word;      /* in characters. WordPiece takes a longer one as unknown */
    double unknown_score;     /* Unigram's, for each character */
    bool falls_back_to_bytes; /* Unigram then gives no unknown token */
} gs_vocab;

bool gs_vocab_load(gs_vocab *vocab, gs_gguf *file);

/* Two more flags, for a text that is one part of a prompt: it does not start that, or does not end it. */
enum { GS_PUBLIC_FLAGS = 0xffff, GS_FOLLOWS_TOKENS = 1 << 16, GS_PRECEDES_TOKENS = 1 << 17 };

/* As gs_tokenize. */
int64_t gs_vocab_encode(const gs_vocab *vocab, gs_text text, uint32_t flags, int32_t *ids, size_t capacity);

/* The same, but it writes only as many ids as there is room for, and returns the count of all. */
int64_t gs_vocab_encode_start(const gs_vocab *vocab, gs_text text, uint32_t flags, int32_t *ids, size_t capacity);

typedef struct {
    size_t count, uncut_count;
} gs_wrapped;

/* The ids of one text or of a pair, with the tokens that the post-processor adds, and their token types unless that is
 * NULL. The texts lose their ends until all fits `limit`, which is the room in both arrays. */
bool gs_vocab_encode_wrapped(const gs_vocab *vocab, const gs_text *texts, int text_count, uint32_t flags, size_t limit,
                             int32_t *ids, int32_t *types, gs_wrapped *result);
