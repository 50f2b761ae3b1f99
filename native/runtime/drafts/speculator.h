/* Speculative decoding, behind gs_eval. When a sequence gets one token, a draft of the next ones goes through the model
 * with it. The sequence is then ahead: its states have tokens that its length does not count yet, and their logits wait
 * here. If the caller's next token is the draft's, it needs no pass. So callers sample as they do without drafts. */
#pragma once

#include "runtime/context.h"

/* Reads the context's options, and sets its longest_draft. It sets no speculator if they ask for no drafts. */
bool gs_create_speculator(gs_context *context);

/* gs_eval in a context that has a speculator. */
bool gs_eval_with_drafts(gs_context *context, const gs_input *inputs, size_t count, float *logits);
