#include "tokens/pieces.h"

#include <stdio.h>

/* Values of tokenizer.ggml.token_type. */
enum { KIND_NORMAL = 1, KIND_UNKNOWN, KIND_CONTROL, KIND_USER_DEFINED, KIND_UNUSED };

enum { MAX_MERGES = 1 << 22, UNKNOWN_PENALTY = 10 };

/* Byte-level BPE spells a byte as itself if it is visible in Latin-1, and the 68 others as U+0100 and on. */
static int byte_spelled_by(int32_t character) {
    if (character < 0x100) {
        const bool is_visible = character > ' ' && (character < 0x7f || character > 0xa0) && character != 0xad;
        return is_visible ? character : -1;
    }
    const int index = character - 0x100;
    if (index < 33) return index;             /* 0 to the space */
    if (index < 67) return index - 33 + 0x7f; /* 0x7f to 0xa0 */
    return index == 67 ? 0xad : -1;
}

/* The key of a spelling among the pieces, which is never longer. Its bytes are NULL if it can have none. */
static gs_text key_of(const gs_vocab *vocab, gs_text spelling, char *buffer) {
    if (vocab->kind != GS_BYTE_BPE) return spelling;
    size_t length = 0;
    for (size_t at = 0; at < spelling.length;) {
        int byte = byte_spelled_by(gs_utf8_next(spelling, &at));
        if (byte < 0) return (gs_text){NULL, 0};
        buffer[length++] = (char)byte;
    }
    return (gs_text){buffer, length};
}

static gs_text with_plain_spaces(gs_text spelling, char *buffer) {
    size_t length = 0;
    for (size_t at = 0; at < spelling.length;) {
        const bool is_mark = gs_has_at(spelling, at, GS_SPACE_MARK);
        buffer[length++] = is_mark ? ' ' : spelling.bytes[at];
        at += is_mark ? strlen(GS_SPACE_MARK) : 1;
    }
    return (gs_text){buffer, length};
}

static size_t total_length(const gs_entry *strings) {
    size_t total = 0;
    const uint8_t *cursor = strings->items;
    for (size_t i = 0; i < strings->count; i++) total += gs_next_string(&cursor).length;
    return total;
}

/* An added token stands for its spelling as plain text. Yet merges may use or make it too, so it is also a piece. */
static void add_token(gs_vocab *vocab, int32_t id, gs_text spelling, double kind, char *buffer) {
    gs_token *token = &vocab->tokens[id];
    const gs_text key = key_of(vocab, spelling, buffer);
    token->is_added = kind == KIND_UNKNOWN || kind == KIND_CONTROL || kind == KIND_USER_DEFINED;
    token->is_control = kind == KIND_UNKNOWN || kind == KIND_CONTROL || kind == KIND_UNUSED;
    if (token->is_added || !key.bytes) token->bytes = spelling;
    else if (vocab->kind == GS_BYTE_BPE) token->bytes = key;
    else token->bytes = with_plain_spaces(spelling, buffer);
    if (kind != KIND_UNUSED) vocab->longest_piece = GS_MAX(vocab->longest_piece, key.length);
    if (key.length && kind != KIND_UNUSED && (!token->is_added || gs_find_token(&vocab->pieces, key) == GS_NO_TOKEN))
        gs_name_token(&vocab->pieces, key, id);
}

static bool load_tokens(gs_vocab *vocab, gs_gguf *file) {
    const gs_entry *spellings = gs_gguf_array(file, "tokenizer.ggml.tokens", true, true);
    const gs_entry *kinds = gs_gguf_array(file, "tokenizer.ggml.token_type", false, false);
    if (file->failed) return false;
    if (!spellings->count) return gs_gguf_fail(file, "has no tokens." GS_REMEDY_DAMAGED);
    if (spellings->count > GS_MAX_VOCAB)
        return gs_gguf_fail(file, "has %zu tokens; the limit is %d. Use a model with fewer.", spellings->count,
                            GS_MAX_VOCAB);
    if (kinds && kinds->count != spellings->count)
        return gs_gguf_fail(file, "has %zu tokens but %zu token types." GS_REMEDY_DAMAGED, spellings->count,
                            kinds->count);
    vocab->size = (int32_t)spellings->count;
    vocab->tokens = gs_gguf_alloc(file, vocab->size, sizeof(gs_token));
    vocab->pieces.mask = gs_table_mask(vocab->size);
    vocab->pieces.slots = gs_gguf_alloc(file, vocab->pieces.mask + 1, sizeof(gs_name));
    char *pool = gs_gguf_alloc(file, total_length(spellings), 1);
    if (file->failed) return false;
    const uint8_t *cursor = spellings->items;
    for (int32_t id = 0; id < vocab->size; id++) {
        const gs_text spelling = gs_next_string(&cursor);
        add_token(vocab, id, spelling, kinds ? gs_entry_number(kinds, id) : KIND_NORMAL, pool);
        pool += spelling.length;
    }
    return true;
}

/* SentencePiece spells the bytes of a character that has no token as <0xE2>. */
static void find_byte_tokens(gs_vocab *vocab, gs_gguf *file) {
    char *bytes = gs_gguf_alloc(file, 256, 1), spelling[8];
    if (!bytes) return;
    for (int i = 0; i < 256; i++) {
        const gs_text byte = {bytes + i, 1};
        bytes[i] = (char)i;
        snprintf(spelling, sizeof spelling, "<0x%02X>", i);
        const int32_t id = gs_find_token(&vocab->pieces, vocab->kind == GS_BYTE_BPE ? byte : gs_text_of(spelling));
        if (id != GS_NO_TOKEN && !vocab->tokens[id].is_added) vocab->tokens[id].bytes = byte;
        vocab->byte_tokens[i] = id;
    }
}

static int32_t find_spelled(const gs_vocab *vocab, gs_text spelling) {
    char buffer[GS_MAX_MERGE_BYTES];
    const gs_text key = key_of(vocab, spelling, buffer);
    return key.bytes ? gs_find_token(&vocab->pieces, key) : GS_NO_TOKEN;
}

/* A merge is "left right". Its spellings hold no spaces, and it has at most GS_MAX_MERGE_BYTES. */
static bool add_merge(gs_vocab *vocab, gs_text text, uint32_t rank) {
    const char *space = memchr(text.bytes, ' ', text.length);
    if (!space) return false;
    gs_text left = {text.bytes, space - text.bytes}, right = {space + 1, text.length - left.length - 1};
    char joined[GS_MAX_MERGE_BYTES];
    memcpy(joined, left.bytes, left.length);
    memcpy(joined + left.length, right.bytes, right.length);
    gs_merge merge = {find_spelled(vocab, left), find_spelled(vocab, right), rank,
                      find_spelled(vocab, (gs_text){joined, text.length - 1})};
    if (merge.left < 0 || merge.right < 0 || merge.merged < 0) return false;
    *gs_merge_slot(&vocab->merges, merge.left, merge.right) = merge;
    return true;
}

static bool load_merges(gs_vocab *vocab, gs_gguf *file) {
    const gs_entry *merges = gs_gguf_array(file, "tokenizer.ggml.merges", true, true);
    if (!merges) return false;
    if (merges->count > MAX_MERGES)
        return gs_gguf_fail(file, "has %zu merges; the limit is %d. Use a model with fewer.", merges->count,
                            MAX_MERGES);
    vocab->merges.mask = gs_table_mask(merges->count);
    vocab->merges.slots = gs_gguf_alloc(file, vocab->merges.mask + 1, sizeof(gs_merge));
    if (file->failed) return false;
    const uint8_t *cursor = merges->items;
    for (size_t i = 0; i < merges->count; i++) {
        gs_text text = gs_next_string(&cursor);
        if (text.length > GS_MAX_MERGE_BYTES)
            return gs_gguf_fail(file, "merge %zu has %zu bytes; the limit is %d. Use a model with shorter tokens.", i,
                                text.length, GS_MAX_MERGE_BYTES);
        if (!add_merge(vocab, text, (uint32_t)i + 1))
            return gs_gguf_fail(file, "the merge \"%.*s\" does not join two tokens into a third." GS_REMEDY_DAMAGED,
                                GS_SHOW(text));
    }
    return true;
}

/* llama.cpp reads only 32 bits of a score. Where the source has more, they decide between paths that nearly tie. */
static bool load_scores(gs_vocab *vocab, gs_gguf *file) {
    vocab->scores = gs_gguf_array(file, "tokenizer.ggsmith.scores", false, false);
    if (!vocab->scores) vocab->scores = gs_gguf_array(file, "tokenizer.ggml.scores", false, true);
    if (vocab->scores && vocab->scores->count != (size_t)vocab->size)
        gs_gguf_fail(file, "has %d tokens but %zu scores." GS_REMEDY_DAMAGED, vocab->size, vocab->scores->count);
    return !file->failed;
}

static bool load_unigram(gs_vocab *vocab, gs_gguf *file) {
    if (vocab->longest_piece > GS_MAX_MERGE_BYTES)
        return gs_gguf_fail(file, "has a token of %zu bytes; the limit is %d. Use a model with shorter tokens.",
                            vocab->longest_piece, GS_MAX_MERGE_BYTES);
    for (int byte = 0; byte < 256; byte++)
        if (vocab->falls_back_to_bytes && vocab->byte_tokens[byte] == GS_NO_TOKEN)
            return gs_gguf_fail(file, "falls back to bytes, and has no token <0x%02X>." GS_REMEDY_DAMAGED, byte);
    if (!load_scores(vocab, file)) return false;
    double lowest = 0;
    for (int32_t id = 0; id < vocab->size; id++)
        if (!vocab->tokens[id].is_control) lowest = GS_MIN(lowest, gs_entry_number(vocab->scores, id));
    vocab->unknown_score = lowest - UNKNOWN_PENALTY;
    return true;
}

bool gs_load_pieces(gs_vocab *vocab, gs_gguf *file) {
    if (!load_tokens(vocab, file)) return false;
    if (vocab->kind == GS_WORDPIECE) return true;
    find_byte_tokens(vocab, file);
    if (vocab->kind == GS_UNIGRAM) return load_unigram(vocab, file);
    const bool has_merges = vocab->kind == GS_BYTE_BPE || gs_gguf_entry(file, "tokenizer.ggml.merges");
    return has_merges ? load_merges(vocab, file) : load_scores(vocab, file);
}
