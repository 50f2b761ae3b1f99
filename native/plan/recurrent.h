/* What the back ends' recurrent steps share: the order of a batch's rows, and the shape of their heads. */
#pragma once

#include "plan/plan.h"

/* The first row of each sequence in a batch. */
typedef struct {
    int count;
    int16_t rows[GS_MAX_SEQUENCES];
} gs_first_rows;

static inline gs_first_rows gs_first_rows_of(const gs_row *rows, int count) {
    gs_first_rows firsts = {0, {0}};
    bool is_seen[GS_MAX_SEQUENCES] = {false};
    for (int t = 0; t < count; t++) {
        if (!is_seen[rows[t].sequence]) firsts.rows[firsts.count++] = (int16_t)t;
        is_seen[rows[t].sequence] = true;
    }
    return firsts;
}

/* The next row of the same sequence, or `count`. */
GS_ANYWHERE int gs_next_row(const gs_row *rows, int count, int t) {
    int next = t + 1;
    while (next < count && rows[next].sequence != rows[t].sequence) next++;
    return next;
}

GS_ANYWHERE float *gs_live_floats(const gs_pages *pages, const gs_row *row) {
    return (float *)gs_page_of(pages, row->sequence, 0);
}

/* Where a kernel copies the state before it runs a row that has a snapshot_page. */
GS_ANYWHERE float *gs_snapshot_floats(const gs_pages *pages, const gs_row *row) {
    return (float *)(gs_page_of(pages, row->sequence, 0) + row->snapshot_page * pages->page_stride);
}

/* The tokens from a convolution's first tap to its last. Its state has all of them but the latest. */
GS_ANYWHERE int gs_convolution_span(int taps, int dilation) { return (taps - 1) * dilation + 1; }

/* A head's state has room for whole runs of this many columns, in the back end's own layout. */
enum { GS_STATE_COLUMNS = 32 };

GS_ANYWHERE int gs_head_state_floats(const gs_recurrent_heads *args) {
    return args->key_size * GS_ROUND_UP(args->value_size, GS_STATE_COLUMNS);
}

/* The columns that a value head reads: of in[0] for the first three, and of in[1] for the others. */
typedef struct {
    int query, key, value, beta, alpha;
} gs_head_columns;

GS_ANYWHERE gs_head_columns gs_head_columns_of(const gs_recurrent_heads *args, bool is_delta_net, int head) {
    const int group = args->value_heads / args->key_heads, key_width = args->key_heads * args->key_size;
    const int query = (args->is_grouped ? head / group : head % args->key_heads) * args->key_size;
    const int value_width = args->value_heads * args->value_size;
    if (!is_delta_net)
        return (gs_head_columns){value_width + key_width + query, value_width + query, head * args->value_size, 0,
                                 head};
    const int run = args->is_grouped ? group : args->value_heads, beta = head / run * 2 * run + head % run;
    return (gs_head_columns){query, key_width + query, 2 * key_width + head * args->value_size, beta, beta + run};
}
