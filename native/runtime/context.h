/* A context, for the parts of the runtime that work on one. */
#pragma once

#include "runtime/embedding/passes.h"
#include "runtime/runner.h"

/* All that is needed to run a token again. */
typedef struct {
    int32_t token;
    int32_t position[GS_POSITION_AXES];
    int32_t next_position;
    float *embedding; /* a copy, for a picture's token in a context that may replay */
    gs_range span;    /* the indices of the picture's tokens that see each other; empty for others */
} gs_past_token;

typedef struct {
    int32_t length;
    bool is_long;           /* which of LongRoPE's frequencies its states were made with */
    gs_past_token *history; /* [the context's length] */
    gs_range draft;         /* the indices that the running call adds as a draft */
    int32_t ahead;          /* checked tokens of a draft, which the history and the states have beyond the length */
} gs_sequence;

struct gs_context {
    const gs_model *model;
    gs_plan plan; /* the model's, with the adapters' low-rank terms */
    gs_context_options options;
    gs_sequence sequences[GS_MAX_SEQUENCES];
    gs_batch batch;
    int32_t longest_pass; /* in tokens: a batch, or the projector's longest span if that is more */
    gs_team *team;
    gs_runner runner;
    gs_passes passes; /* of an embedder or a reranker, which has no sequences */
    int longest_draft;
    struct gs_speculator *speculator; /* NULL without drafts */
    struct gs_drafter *drafter;       /* NULL unless they come from a model */
    bool is_follower;                 /* it is a drafter's, and the team is the leader's */
    gs_arena arena;
    bool has_narrow_cache; /* of F16, or of Q8_0 with its F16 scales */
    char warning[GS_WARNING_BYTES];
};

/* A context for a drafter's model, with the leader's threads, sequences and cache types. */
gs_context *gs_create_follower(const gs_context *leader, const gs_model *model, const gs_placement *placement);

/* Sets the error for a value outside its range. */
bool gs_check_range(const char *what, int32_t value, int32_t lowest, int32_t highest);

/* Sets the error if the context is another model's. */
bool gs_check_projector(const gs_context *context, const gs_projector *projector);

/* Opens a runner for the projector's tower or head, on the context's threads and device. */
bool gs_open_vision(gs_context *context, const gs_projector *projector, const gs_plan *plan, gs_extent extent,
                    gs_runner *runner);
