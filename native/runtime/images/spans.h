/* A span is a run of a picture's tokens that see each other in the text model. Each layer needs the keys of all of them
 * before it can attend for any, so a span goes through the model in one pass, however many batches it fills. The states
 * never stand inside one. */
#pragma once

#include "runtime/context.h"

typedef struct {
    const float *embeddings; /* [count][the model's image_width] */
    int32_t count, token_id;
} gs_span;

/* Appends a part of the span, to a sequence that ends with the tokens before that part. The whole span is run either
 * way. `logits` gets the rows of the part's last `wanted`. */
bool gs_eval_span(gs_context *context, int32_t sequence, const gs_span *span, gs_range part, int wanted, float *logits);

/* Runs a span of the sequence's history, at whose start its states stand. */
bool gs_replay_span(gs_context *context, int32_t sequence, gs_range indices);

/* For a sequence that was just cut. If that was inside a span, the tokens that remain see only each other from now on.
 * Returns the length up to which its states still hold. */
int32_t gs_shorten_last_span(gs_sequence *sequence);
