#include "runtime/drafts/lookup.h"

/* A token's grade goes by the length of the match before it. Each draft token lengthens that by one. */
enum { LONGEST_MATCH = 32 };
static const int SHORTEST_MATCHES[GS_GRADES] = {1, 2, 3, 4, 6, 9, 16, LONGEST_MATCH};
static const float GUESSES[GS_GRADES] = {0.15f, 0.3f, 0.45f, 0.55f, 0.7f, 0.85f, 0.93f, 0.96f};

void gs_reset_lookup(gs_draft *draft) { gs_reset_draft(draft, GUESSES, 0); }

static uint8_t grade_of(int match) {
    uint8_t grade = GS_GRADES - 1;
    while (match < SHORTEST_MATCHES[grade]) grade--;
    return grade;
}

/* The latest of the longest earlier runs that the history ends with. A scan takes far less time than attention does
 * over the same tokens, and there is no index to keep up. */
static gs_range longest_match(const gs_past_token *history, int32_t length) {
    gs_range best = {0, 0};
    for (int32_t end = length - 1; end > 0 && best.end - best.first < LONGEST_MATCH; end--) {
        int size = 0;
        while (size < GS_MIN(end, LONGEST_MATCH) && history[end - 1 - size].token == history[length - 1 - size].token)
            size++;
        if (size > best.end - best.first) best = (gs_range){end - size, end};
    }
    return best;
}

void gs_look_up_draft(const gs_vocab *vocab, const gs_past_token *history, int most, gs_draft *draft) {
    const gs_range match = longest_match(history, draft->first);
    if (!match.end) return;
    for (int32_t from = match.end; draft->count < most; from++) {
        const int32_t token = from < draft->first ? history[from].token : draft->tokens[from - draft->first];
        /* A picture's tokens may have any id, and nobody asks what follows an end. */
        if (token >= vocab->size || vocab->tokens[token].is_end) return;
        draft->grades[draft->count] = grade_of(from - match.first);
        draft->tokens[draft->count++] = token;
    }
}
