/* WordPiece takes the longest piece, again and again. GGUF spells a word's first piece with a space mark before it, and
 * the others without their ##. */
#include "tokens/words.h"

enum { MARK_BYTES = sizeof GS_SPACE_MARK - 1 };

/* The longest piece from *at that ends past `after` and no later than `last`. Moves *at past it. */
static int32_t longest_piece(const gs_vocab *vocab, gs_text word, size_t *at, size_t after, size_t last) {
    for (size_t end = last; end > after; end--) {
        if (end < word.length && gs_continues_character(word.bytes[end])) continue;
        const int32_t id = gs_find_token(&vocab->pieces, gs_slice(word, *at, end));
        if (id == GS_NO_TOKEN || vocab->tokens[id].is_control || vocab->tokens[id].is_only_added) continue;
        *at = end;
        return id;
    }
    return GS_NO_TOKEN;
}

static bool emit_pieces(gs_word_encoder *w, gs_text marked) {
    for (size_t at = 0; at < marked.length;) {
        /* A typed mark within a word does not begin another. */
        const size_t longest = at && gs_has_at(marked, at, GS_SPACE_MARK) ? MARK_BYTES : w->vocab->longest_piece;
        const int32_t id =
            longest_piece(w->vocab, marked, &at, GS_MAX(at, MARK_BYTES), GS_MIN(marked.length, at + longest));
        if (id == GS_NO_TOKEN) return false;
        gs_emit(w, id);
    }
    return true;
}

void gs_wordpiece_word(void *state, gs_text word) {
    gs_word_encoder *w = state;
    const size_t first_token = w->count;
    size_t characters = 0;
    for (size_t i = 0; i < word.length; i++) characters += !gs_continues_character(word.bytes[i]);
    if (characters <= w->vocab->longest_word) {
        w->work.length = 0;
        gs_append(&w->work, gs_text_of(GS_SPACE_MARK));
        gs_append(&w->work, word);
        if (emit_pieces(w, gs_written(&w->work))) return;
    }
    w->count = first_token;
    gs_emit(w, w->vocab->unknown);
}
