/* Drafts from a second model: a smaller one, or the model's own layer for multi-token prediction (MTP). It has a
 * context of its own, on the same threads, whose sequences follow those of the main context. All calls take the main
 * one. */
#pragma once

#include "runtime/context.h"
#include "runtime/drafts/odds.h"

/* Sets the context's drafter, also if it fails. With no path, it is the MTP layer. */
bool gs_open_drafter(gs_context *context, const char *path);
void gs_close_drafter(gs_context *context);

/* Runs the context's batch, and lets the drafter read along. */
bool gs_run_with_drafter(gs_context *context, float *logits);

/* Follows gs_copy_sequence. */
bool gs_copy_in_drafter(gs_context *context, int32_t from, int32_t to, int32_t length);

void gs_reset_modelled(gs_draft *draft);
bool gs_can_extend(const gs_context *context, const gs_draft *draft);

typedef struct {
    int32_t sequence;
    gs_draft *draft; /* it follows the first draft->first tokens of that sequence's history */
} gs_growing_draft;

/* Adds the likeliest token to each, in one pass. There are fewer than GS_MOST_CHECKED_ROWS. */
bool gs_extend_drafts(gs_context *context, const gs_growing_draft *growing, int count);
