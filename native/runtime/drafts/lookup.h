/* Drafts from n-grams of the context: what followed the last time that the sequence ended as it does now. */
#pragma once

#include "runtime/context.h"
#include "runtime/drafts/odds.h"

void gs_reset_lookup(gs_draft *draft);

/* Drafts up to `most` tokens that may follow the history's first draft->first. */
void gs_look_up_draft(const gs_vocab *vocab, const gs_past_token *history, int most, gs_draft *draft);
