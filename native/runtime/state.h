/* The memory of a plan's states, and the way back to an earlier point of a sequence.
 *
 * A full cache can go on from any length. A ring can from those whose window it still holds, and a recurrent state
 * only from its latest. For other lengths there are a few snapshots, from which the caller runs the tokens again. */
#pragma once

#include "runtime/devices/upload.h"

/* How much a runner must hold. */
typedef struct {
    int sequences;
    int length; /* tokens in a sequence */
    int rows;   /* the most in one pass */
    gs_cache_types cache_types;
    int draft_rows; /* how many of a sequence's latest draft rows can be taken back with no replay */
    bool is_packed; /* many share the pages of one sequence: the number of each is that of its first page */
    gs_float_rounding float_rounding;
} gs_extent;

/* Starts as {0}. */
typedef struct {
    gs_pages *pages; /* for each state of the plan, on the side that its steps run on */
    bool may_replay; /* whether some state forgets, so that gs_states_resume may stop short */
    bool has_recurrent;
    int draft_snapshots;
    struct gs_pool *pools;
    int pool_count;
    struct gs_progress *sequences;
    const gs_device_arena *device;
    gs_arena arena;
} gs_states;

/* `placed` is NULL if all runs on the CPU. Lack of room on its device shows in `device`, and is no failure here. Close
 * the states whether or not they opened. */
bool gs_states_open(gs_states *states, const gs_plan *plan, gs_extent extent, const gs_placed *placed,
                    gs_device_arena *device);
void gs_states_close(gs_states *states);

/* Forgets what came after this length. It does no work until the sequence is resumed. */
void gs_states_truncate(gs_states *states, int sequence, int32_t length);

/* Gives `to` what `from` would have after gs_states_truncate, with its snapshots. Only a device can fail. */
bool gs_states_copy(gs_states *states, int from, int to, int32_t length);

/* What gs_states_resume would return. */
int32_t gs_states_reach(const gs_states *states, int sequence);

/* Brings the states as near to the sequence's length as they can come, and returns where they stand. The caller runs
 * the tokens from there on again. Only a device can fail, with -1. */
int32_t gs_states_resume(gs_states *states, int sequence, int32_t length);

/* Around each batch. Beginning may give rows a snapshot_page. Only a batch that succeeded is ended. */
bool gs_states_begin_batch(gs_states *states, gs_batch *batch);
void gs_states_end_batch(gs_states *states, const gs_batch *batch);

/* In place of gs_states_begin_batch, for a pass of one sequence's rows that may fill several batches. */
bool gs_states_begin_span(gs_states *states, int sequence, int rows);
