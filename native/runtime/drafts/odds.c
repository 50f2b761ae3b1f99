#include "runtime/drafts/odds.h"

#include <math.h>

#include "base/numbers.h"

static const float GUESS_TOKENS = 10, TOKEN_MEMORY = 0.98f;

float gs_rate_value(gs_rate rate) { return (rate.accepted + GUESS_TOKENS * rate.guess) / (rate.seen + GUESS_TOKENS); }

void gs_fade(gs_rate *rate) {
    rate->accepted *= TOKEN_MEMORY;
    rate->seen *= TOKEN_MEMORY;
}

static void count_token(gs_rate *rate, bool is_accepted) {
    gs_fade(rate);
    rate->accepted += is_accepted;
    rate->seen++;
}

void gs_reset_draft(gs_draft *draft, const float guesses[GS_GRADES], float overall_guess) {
    *draft = (gs_draft){.overall = {overall_guess}};
    for (int grade = 0; grade < GS_GRADES; grade++) draft->rates[grade].guess = guesses[grade];
}

void gs_score_draft(gs_draft *draft, int32_t index, int32_t token) {
    const int32_t at = index - draft->first;
    if (at < 0 || at >= draft->count) return;
    const bool is_accepted = draft->tokens[at] == token;
    count_token(&draft->rates[draft->grades[at]], is_accepted);
    count_token(&draft->overall, is_accepted);
    if (!is_accepted) draft->count = at;
}

static float rate_of_token(const gs_draft *draft, int at) { return gs_rate_value(draft->rates[draft->grades[at]]); }

float gs_chance_of(const gs_draft *draft, int count) {
    float chance = 1;
    for (int at = 0; at < count; at++) chance *= rate_of_token(draft, at);
    return chance;
}

/* Costs. The guesses are low, because only what is tried gets timed. For the same reason a cost slowly sinks back. */

static const float ROW_GUESS = 0.15f, DRAFT_STEP_GUESS = 0.05f, SINKING = 0.9995f;
static const float MOST_TIMINGS = 10, LARGEST_SURPRISE = 1.5f; /* more is taken for another program's doing */

static float guess_for(int rows) { return 1 + ROW_GUESS * (float)(rows - 1); }

void gs_guess_costs(gs_costs *costs) {
    *costs = (gs_costs){.of_draft_step = DRAFT_STEP_GUESS};
    for (int rows = 1; rows <= GS_MOST_CHECKED_ROWS; rows++) costs->of_rows[rows] = guess_for(rows);
}

static float bounded(double surprise) { return (float)fmin(fmax(surprise, 1 / LARGEST_SURPRISE), LARGEST_SURPRISE); }

static float sunk(float cost, float guess) { return cost > guess ? cost * SINKING : cost; }

/* The unit itself changes with the context's length and the machine's load. So a pass is only compared with the one
 * before it, and the larger of the two takes the correction. */
void gs_note_pass(gs_costs *costs, int rows, double seconds) {
    const int last = costs->last_rows;
    if (last && last != rows && costs->unit_seconds > 0) {
        const int larger = GS_MAX(rows, last);
        const float surprise = bounded(seconds / (costs->unit_seconds * costs->of_rows[rows]));
        costs->timings[larger] = fminf(costs->timings[larger] + 1, MOST_TIMINGS);
        costs->of_rows[larger] *= powf(surprise, (larger == rows ? 1.f : -1.f) / (costs->timings[larger] + 0.5f));
    }
    costs->unit_seconds = seconds / costs->of_rows[rows];
    costs->last_rows = rows;
    for (int i = 1; i <= GS_MOST_CHECKED_ROWS; i++) costs->of_rows[i] = sunk(costs->of_rows[i], guess_for(i));
    costs->of_draft_step = sunk(costs->of_draft_step, DRAFT_STEP_GUESS);
}

void gs_note_draft_step(gs_costs *costs, double seconds) {
    if (costs->unit_seconds > 0)
        costs->of_draft_step *= sqrtf(bounded(seconds / (costs->unit_seconds * costs->of_draft_step)));
}

/* Lengths */

/* The best of several estimates tends to be too high, so drafts must promise this much more than a pass without. */
static const float LEAST_GAIN = 1.04f;

typedef struct {
    int rows;
    float tokens;                        /* that the pass is expected to give */
    int lengths[GS_MOST_CHECKED_ROWS];   /* of each draft */
    float chances[GS_MOST_CHECKED_ROWS]; /* of the last token that each has so far */
} selection;

static void take_token(selection *s, const gs_draft *const *drafts, int i) {
    s->chances[i] *= rate_of_token(drafts[i], s->lengths[i]++);
    s->tokens += s->chances[i];
    s->rows++;
}

/* The draft whose next token is the likeliest, or -1. */
static int likeliest(const selection *s, const gs_draft *const *drafts, int count, int shortest) {
    int best = -1;
    float highest = 0;
    for (int i = 0; i < count; i++) {
        if (s->lengths[i] == drafts[i]->count || s->lengths[i] < shortest) continue;
        const float chance = s->chances[i] * rate_of_token(drafts[i], s->lengths[i]);
        if (chance <= highest) continue;
        highest = chance;
        best = i;
    }
    return best;
}

/* Kernels take tokens in tiles, so a row may be cheap only together with the next few. */
static float cost_of_next_row(const gs_costs *costs, int rows) {
    enum { TILE = 4 };
    float least = INFINITY;
    for (int more = 1; more <= GS_MIN(TILE, GS_MOST_CHECKED_ROWS - rows); more++)
        least = fminf(least, (costs->of_rows[rows + more] - costs->of_rows[rows]) / (float)more);
    return fmaxf(least, 0);
}

float gs_choose_lengths(const gs_costs *costs, const gs_draft *const *drafts, int count, int shortest, float extra_cost,
                        int *lengths) {
    selection s = {count, (float)count};
    for (int i = 0; i < count; i++) {
        s.chances[i] = 1;
        if (drafts[i]->count < shortest || s.rows + shortest > GS_MOST_CHECKED_ROWS) continue;
        while (s.lengths[i] < shortest) take_token(&s, drafts, i);
    }
    float best_yield = 0;
    while (true) {
        const float yield = s.tokens / costs->of_rows[s.rows];
        if (yield > best_yield) {
            best_yield = s.rows == count ? yield * LEAST_GAIN : yield;
            memcpy(lengths, s.lengths, count * sizeof *lengths);
        }
        const int next = s.rows < GS_MOST_CHECKED_ROWS ? likeliest(&s, drafts, count, shortest) : -1;
        if (next < 0) return best_yield * (cost_of_next_row(costs, s.rows) + extra_cost);
        take_token(&s, drafts, next);
    }
}
