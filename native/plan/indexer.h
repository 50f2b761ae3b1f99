/* What the back ends share of indexed attention: where the keys of blocks are kept, and how a choice is read. */
#pragma once

#include "plan/plan.h"

/* A block's key is in the page of its last token, so it is copied and forgotten with that token. Keys are F32 whatever
 * the cache's types are: they are few, and rounding one would change the choice. */
GS_ANYWHERE int gs_block_keys_in_page(int block_tokens) { return GS_CEIL_DIV(GS_PAGE_TOKENS, block_tokens); }

GS_ANYWHERE float *gs_block_key(const gs_pages *pages, int sequence, int block, int block_tokens, int size) {
    const int last = (block + 1) * block_tokens - 1;
    return (float *)gs_page_of(pages, sequence, last) + last % GS_PAGE_TOKENS / block_tokens * size;
}

/* With the row's own token. */
GS_ANYWHERE int gs_ended_blocks(const gs_row *row, int block_tokens) { return (row->index + 1) / block_tokens; }

GS_ANYWHERE bool gs_ends_block(const gs_row *row, int block_tokens) { return (row->index + 1) % block_tokens == 0; }

/* The tokens that one row attends to, as a list of `tokens` places: the chosen blocks, and then its own. */
typedef struct {
    const float *blocks; /* NULL if nothing is left out, so that the mask alone decides */
    int block_tokens, in_blocks, tokens, own_block;
} gs_choice;

/* For row `t` of an attention step's in[1], which has `count` columns or is absent. */
GS_ANYWHERE gs_choice gs_choice_of(gs_rows chosen, int count, int block_tokens, const gs_row *rows, int t) {
    const int ended = count ? gs_ended_blocks(&rows[t], block_tokens) : 0, in_blocks = count * block_tokens;
    if (ended <= count) return (gs_choice){NULL, 0, 0, 0, 0};
    return (gs_choice){gs_row_at(chosen, t), block_tokens, in_blocks, in_blocks + (rows[t].index + 1) % block_tokens,
                       ended};
}

/* The index in the sequence. */
GS_ANYWHERE int gs_chosen_token(const gs_choice *choice, int place) {
    const int block = place < choice->in_blocks ? (int)choice->blocks[place / choice->block_tokens] : choice->own_block;
    return block * choice->block_tokens + place % choice->block_tokens;
}
