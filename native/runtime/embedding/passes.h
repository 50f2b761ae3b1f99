/* Runs an embedder on whole texts, as many in a pass as fit in a batch. A longer one has a pass to itself. */
#pragma once

#include "runtime/embedding/texts.h"
#include "runtime/runner.h"

/* Starts as {0}. */
typedef struct {
    const gs_model *model;
    gs_runner *body; /* the context's */
    gs_runner head;
    gs_batch *batches;
    float *states, *pooled, *head_output;
    int page_capacity;
    gs_text_tokens text; /* room for the next one */
    /* The texts that wait */
    int rows, pages, count;
    gs_range text_rows[GS_MAX_BATCH];
    int unpooled[GS_MAX_BATCH];
    float *results; /* of the first of them */
    gs_arena arena;
} gs_passes;

/* For texts of up to `length` tokens. It opens `body` as gs_runner_open does. Close it whether or not it opened. */
bool gs_passes_open(gs_passes *passes, const gs_model *model, const gs_plan *plan, gs_runner *body,
                    const gs_placed *placed, gs_team *team, int length, char warning[GS_WARNING_BYTES]);
void gs_passes_close(gs_passes *passes);

/* Texts are added between these two calls. Their vectors or scores go to `results`, one after another. */
void gs_passes_begin(gs_passes *passes, float *results);
bool gs_passes_add(gs_passes *passes, const gs_text_tokens *text);
bool gs_passes_finish(gs_passes *passes);
