/* Picks the next token from logits, with llama.cpp's order of stages. */
#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "ggsmith.h"
#include "runtime/options.h"

typedef struct {
    float logit;
    int32_t token;
} candidate;

static bool check_settings(const gs_sampling *s) {
    if (!(s->temperature >= 0 && isfinite(s->temperature)))
        return gs_fail("the temperature is %g; use 0 or more.", s->temperature);
    if (s->top_k < 0) return gs_fail("top-k is %d; use 0 (off) or more.", s->top_k);
    if (!(s->top_p >= 0 && s->top_p <= 1)) return gs_fail("top-p is %g; use 0 to 1.", s->top_p);
    if (!(s->min_p >= 0 && s->min_p <= 1)) return gs_fail("min-p is %g; use 0 to 1.", s->min_p);
    if (!(s->repeat_penalty >= 1e-3f && s->repeat_penalty <= 1e3f))
        return gs_fail("the repeat penalty is %g; use 0.001 to 1000, where 1 is off.", s->repeat_penalty);
    return s->repeat_last_n >= -1 || gs_fail("repeat-last-n is %d; use -1 (all) or more.", s->repeat_last_n);
}

/* Works from the original logits, so a token that occurs twice is penalized once. */
static void penalize(const gs_sampling *s, const float *logits, candidate *all, int32_t count, const int32_t *history,
                     size_t length) {
    size_t window = s->repeat_last_n < 0 ? length : GS_MIN(length, (size_t)s->repeat_last_n);
    for (size_t i = length - window; i < length; i++) {
        int32_t token = history[i];
        if (token >= 0 && token < count)
            all[token].logit =
                logits[token] > 0 ? logits[token] / s->repeat_penalty : logits[token] * s->repeat_penalty;
    }
}

static bool is_worse(candidate a, candidate b) {
    return a.logit < b.logit || (a.logit == b.logit && a.token > b.token);
}

/* Puts `item` at `at` in a heap whose root is the worst, and lets it sink. */
static void sink(candidate *heap, int32_t size, int32_t at, candidate item) {
    while (at < size / 2) {
        int32_t child = 2 * at + 1;
        if (child + 1 < size && is_worse(heap[child + 1], heap[child])) child++;
        if (!is_worse(heap[child], item)) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = item;
}

/* Moves the best `keep` to the front, best first. */
static void sort_best(candidate *all, int32_t count, int32_t keep) {
    for (int32_t i = keep / 2; i--;) sink(all, keep, i, all[i]);
    for (int32_t i = keep; i < count; i++)
        if (is_worse(all[0], all[i])) {
            const candidate better = all[i];
            all[i] = all[0];
            sink(all, keep, 0, better);
        }
    while (--keep) {
        candidate last = all[keep];
        all[keep] = all[0];
        sink(all, keep, 0, last);
    }
}

/* The candidates that are left. Only the first `sorted` are in order, since a draw seldom goes far down. */
typedef struct {
    candidate *all;
    int32_t count, sorted;
} ranking;

static candidate ranked(ranking *r, int32_t i) {
    if (i >= r->sorted) {
        r->sorted = (int32_t)GS_MIN(16 * (i + 4LL), r->count);
        sort_best(r->all, r->count, r->sorted);
    }
    return r->all[i];
}

/* Unnormalized: the best candidate has weight 1. */
static double weight(const ranking *r, candidate c, float temperature) {
    return expf((c.logit - r->all->logit) / temperature);
}

/* The fewest of the best candidates that hold `share` of the probability. */
static int32_t count_to_reach(ranking *r, float temperature, double share) {
    double total = 0, sum = 0;
    for (int32_t i = 0; i < r->count; i++) total += weight(r, r->all[i], temperature);
    int32_t taken = 0;
    do sum += weight(r, ranked(r, taken++), temperature);
    while (taken < r->count && sum < share * total && r->all[taken - 1].logit > -INFINITY);
    return taken - (r->all[taken - 1].logit == -INFINITY); /* rounding may leave the sum just short */
}

static int32_t draw(const gs_sampling *s, candidate *all, int32_t count, size_t turn) {
    const int32_t top_k = s->temperature == 0 ? 1 : GS_MIN(s->top_k, count);
    ranking r = {all, top_k ? top_k : count, top_k};
    if (top_k) sort_best(all, count, top_k);
    const int32_t best = ranked(&r, 0).token;
    if (r.count == 1) return best;
    if (s->top_p < 1) r.count = count_to_reach(&r, 1, s->top_p);
    if (s->min_p > 0)
        for (int32_t i = 1; i < r.count; i++)
            if (weight(&r, ranked(&r, i), 1) < s->min_p) r.count = i;
    double uniform = (double)(gs_mix64(gs_mix64(s->seed) + (turn + 1) * 0x9e3779b97f4a7c15u) >> 11) * 0x1p-53;
    return all[count_to_reach(&r, s->temperature, uniform) - 1].token;
}

int32_t gs_sample(const gs_sampling *given, const float *logits, int32_t vocab_size, const int32_t *history,
                  size_t history_length) {
    gs_sampling sampling = GS_SAMPLING_DEFAULTS;
    if (!gs_read_options(&sampling, given, "GS_SAMPLING_DEFAULTS") || !check_settings(&sampling)) return -1;
    candidate *all = vocab_size > 0 ? malloc(vocab_size * sizeof *all) : NULL;
    if (!all) {
        gs_fail("cannot sample from %d logits.", vocab_size);
        return -1;
    }
    bool broken = false, any_allowed = false; /* a caller may rule tokens out with minus infinity */
    for (int32_t i = 0; i < vocab_size; i++) {
        all[i] = (candidate){logits[i], i};
        broken |= !(logits[i] < INFINITY);
        any_allowed |= logits[i] > -INFINITY;
    }
    int32_t token = -1;
    if (broken || !any_allowed) {
        gs_fail("the logits hold NaN or infinity, or allow no token. Leave at least one finite.");
    } else {
        penalize(&sampling, logits, all, vocab_size, history, history_length);
        token = draw(&sampling, all, vocab_size, history_length);
    }
    free(all);
    return token;
}
