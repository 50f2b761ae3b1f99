/* Unigram takes the pieces whose scores have the highest sum, by the Viterbi algorithm. */
#include "tokens/words.h"

/* The best way to spell the word up to some byte. */
typedef struct {
    double score;
    int32_t token;
    uint32_t length; /* of its last piece; 0 while no way is known */
} path;

/* Of equal paths the first stays, which has the longest last piece. */
static void offer(path *paths, size_t start, size_t end, int32_t token, double score) {
    score += paths[start].score;
    if (!paths[end].length || score > paths[end].score) paths[end] = (path){score, token, (uint32_t)(end - start)};
}

static bool is_piece(const gs_word_encoder *w, int32_t id) {
    if (id == GS_NO_TOKEN || w->vocab->tokens[id].is_only_added) return false;
    return w->spells_control || !w->vocab->tokens[id].is_control;
}

static void offer_pieces_from(const gs_word_encoder *w, gs_text word, size_t start, path *paths) {
    const gs_vocab *vocab = w->vocab;
    size_t character_end = start;
    gs_utf8_next(word, &character_end);
    bool knows_character = false;
    uint64_t hash = GS_EMPTY_HASH;
    for (size_t end = start + 1; end <= GS_MIN(word.length, start + vocab->longest_piece); end++) {
        hash = gs_hash_more(hash, word.bytes[end - 1]);
        if (end < word.length && gs_continues_character(word.bytes[end])) continue;
        const gs_name *slot = gs_hashed_slot(&vocab->pieces, gs_slice(word, start, end), hash);
        if (!slot->bytes || !is_piece(w, slot->token)) continue;
        offer(paths, start, end, slot->token, gs_entry_number(vocab->scores, slot->token));
        knows_character |= end == character_end;
    }
    if (!knows_character) offer(paths, start, character_end, vocab->unknown, vocab->unknown_score);
}

static void emit_unknown(gs_word_encoder *w, gs_text text) {
    if (!w->vocab->falls_back_to_bytes) {
        gs_emit(w, w->vocab->unknown);
        return;
    }
    for (size_t i = 0; i < text.length; i++) gs_emit(w, w->vocab->byte_tokens[(uint8_t)text.bytes[i]]);
}

/* Moves each piece of the best path from the place where it ends to the place where it starts. */
static void turn_forward(path *paths, size_t end) {
    path piece = paths[end];
    while (end > 0) {
        end -= piece.length;
        const path earlier = paths[end];
        paths[end] = piece;
        piece = earlier;
    }
}

void gs_unigram_word(void *state, gs_text word) {
    gs_word_encoder *w = state;
    const size_t bytes = (word.length + 1) * sizeof(path);
    if (!gs_reserve(&w->work, bytes)) return;
    path *paths = memset(w->work.bytes, 0, bytes);
    for (size_t at = 0; at < word.length; gs_utf8_next(word, &at)) offer_pieces_from(w, word, at, paths);
    turn_forward(paths, word.length);
    for (size_t at = 0, end; at < word.length; at = end) {
        end = at + paths[at].length;
        if (paths[at].token != w->vocab->unknown) {
            gs_emit(w, paths[at].token);
            continue;
        }
        while (end < word.length && paths[end].token == w->vocab->unknown) end += paths[end].length;
        emit_unknown(w, gs_slice(word, at, end));
    }
}
