/* How long drafts should be. That follows from how often their tokens are accepted, and from what a larger pass costs.
 * Both are learned while the model generates. */
#pragma once

#include "ggsmith.h"

enum {
    GS_MOST_CHECKED_ROWS = 128, /* in a pass with drafts */
    GS_GRADES = 8,
};

/* A share of recent tokens. It starts from a guess, which counts as a few tokens. */
typedef struct {
    float guess, accepted, seen;
} gs_rate;

float gs_rate_value(gs_rate rate);

/* Lets the past count a little less, so that a rate which is not tested drifts back to its guess. */
void gs_fade(gs_rate *rate);

/* What one source expects of one sequence. Start it with gs_reset_draft. */
typedef struct {
    int32_t first; /* the index that tokens[0] would have in the sequence */
    int count;
    int32_t tokens[GS_MAX_DRAFT];
    uint8_t grades[GS_MAX_DRAFT]; /* how sure the source is of each, in its own terms */
    gs_rate rates[GS_GRADES], overall;
} gs_draft;

void gs_reset_draft(gs_draft *draft, const float guesses[GS_GRADES], float overall_guess);

/* Learns from the token that did come at this index, whether or not the draft was checked. */
void gs_score_draft(gs_draft *draft, int32_t index, int32_t token);

/* The chance that the first `count` tokens are all accepted. */
float gs_chance_of(const gs_draft *draft, int count);

/* The unit of a cost is a pass of one row. Start it with gs_guess_costs. */
typedef struct {
    float of_rows[GS_MOST_CHECKED_ROWS + 1];
    float timings[GS_MOST_CHECKED_ROWS + 1]; /* that each rests on */
    float of_draft_step;                     /* a pass of the draft model */
    double unit_seconds;
    int last_rows;
} gs_costs;

void gs_guess_costs(gs_costs *costs);
void gs_note_pass(gs_costs *costs, int rows, double seconds);
void gs_note_draft_step(gs_costs *costs, double seconds);

/* Sets how many tokens of each draft go into the pass, beside one row for each sequence, so that it is expected to give
 * the most tokens for its cost. Each has at least `shortest`, or none. Returns the chance that a token would need in
 * order to be worth one more row and `extra_cost`. */
float gs_choose_lengths(const gs_costs *costs, const gs_draft *const *drafts, int count, int shortest, float extra_cost,
                        int *lengths);
