/* The hidden states that an MTP layer reads: the inputs of a plan's last step, which makes the logits. */
#pragma once

#include "runtime/context.h"

/* The model's for the latest tokens of each sequence, and the one that the MTP layer last gave itself. */
typedef struct {
    int width, rows;
    float *latest;  /* [sequence][index % rows][width] */
    gs_range *held; /* the indices, for each sequence */
    float *guessed; /* [sequence][width] */
    float *zeros;
} gs_hidden_states;

/* The memory is the context's. */
bool gs_open_hidden_states(gs_hidden_states *states, gs_context *context, int rows);

/* Runs the context's batch, and keeps the states of all its rows. */
bool gs_run_keeping_hidden_states(gs_hidden_states *states, gs_context *context, float *logits);

/* Zeros for one that is no longer held, as after a cut far back. That can only make drafts a little worse. */
const float *gs_hidden_state(const gs_hidden_states *states, int32_t sequence, int32_t index);

/* `to` then holds no other. */
void gs_copy_hidden_state(gs_hidden_states *states, int32_t from, int32_t to, int32_t index);

/* From this row of logits in the last run of the MTP layer. */
bool gs_keep_guessed_state(gs_hidden_states *states, int32_t sequence, gs_runner *runner, int row);
float *gs_guessed_state(const gs_hidden_states *states, int32_t sequence);
