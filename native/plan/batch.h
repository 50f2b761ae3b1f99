/* The tokens of one pass over a plan. */
#pragma once

#include "base/numbers.h"
#include "plan/ops.h"

enum { GS_MAX_BATCH = 512, GS_POSITION_AXES = 3 };

typedef struct {
    int32_t token, sequence;
    int32_t index; /* order in the sequence: the place in the cache, and the causal mask */
    int32_t position[GS_POSITION_AXES];
    bool is_long;           /* its sequence has outgrown LongRoPE's short frequencies */
    const float *embedding; /* of a picture's token, in place of the table's row */
    gs_range groups[2];     /* the indices of its whole image, and of its window there. Empty for text */
    bool starts_turn;       /* the token before it ended one */
    bool is_draft;          /* it may be taken back soon, and is no part of a prompt */
    int8_t snapshot_page;   /* if not 0, recurrent steps first copy the sequence's state to this page */
    /* The latest first, as far as the sequence has them. A picture's is GS_IMAGE_TOKEN. */
    int32_t earlier_tokens[GS_MAX_NGRAM - 1];
} gs_row;

/* The rows of one sequence have consecutive indices, but other sequences' rows may lie between them. */
typedef struct {
    int count, selected_count;
    int draft_count; /* of the rows. They must not change how the others round */
    gs_row rows[GS_MAX_BATCH];
    int selected[GS_MAX_BATCH]; /* ascending */
} gs_batch;

/* The cached tokens that a row's attention covers. Neither end falls from one row of a sequence to the next. A window
 * of 0 is none. */
GS_ANYWHERE gs_range gs_visible_to(const gs_row *row, gs_mask mask, int window) {
    if (mask == GS_MASK_WHOLE_IMAGE || mask == GS_MASK_IMAGE_WINDOW) return row->groups[mask - GS_MASK_WHOLE_IMAGE];
    const int32_t end = row->index + 1, first = window && window < end ? end - window : 0;
    return (gs_range){first, mask == GS_MASK_CAUSAL ? end : GS_MAX(end, row->groups[0].end)};
}
