/* Picks the next token from logits, with llama.cpp's order of stages. */
#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "ggsmith.h"

typedef struct {
    float logit;
    int32_t token;
} candidate;

static bool check_settings(const gs_sampling *s) {
    if (s->size != sizeof *s) return gs_fail("sampling settings must start from GS_SAMPLING_DEFAULTS.");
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
    for (int64_t child; (child = 2 * (int64_t)at + 1) < size; at = (int32_t)child) {
        child += child + 1 < size && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], item)) break;
        heap[at] = heap[child];
    }
    heap[at] = item;
}

/* Leaves the best `keep` at the front, best first. */
static void sort_best(candidate *all, int32_t count, int32_t keep) {
    for (int32_t i = keep / 2; i--;) sink(all, keep, i, all[i]);
    for (int32_t i = keep; i < count; i++)
        if (is_worse(all[0], all[i])) sink(all, keep, 0, all[i]);
    while (--keep) {
        candidate last = all[keep];
        all[keep] = all[0];
        sink(all, keep, 0, last);
    }
}

/* Unnormalized: the best candidate has weight 1. */
static double weight(const candidate *sorted, int32_t i, float temperature) {
    return exp(((double)sorted[i].logit - sorted[0].logit) / temperature);
}

/* The fewest of the best candidates that hold `share` of the probability. */
static int32_t count_to_reach(const candidate *sorted, int32_t count, float temperature, double share) {
    double total = 0, sum = 0;
    for (int32_t i = 0; i < count; i++) total += weight(sorted, i, temperature);
    int32_t taken = 0;
    do sum += weight(sorted, taken++, temperature);
    while (taken < count && sum < share * total);
    return taken;
}

static int32_t draw(const gs_sampling *s, candidate *all, int32_t count, size_t turn) {
    int32_t kept = s->temperature == 0 ? 1 : s->top_k ? GS_MIN(s->top_k, count) : count;
    sort_best(all, count, kept);
    if (kept == 1) return all[0].token;
    if (s->top_p < 1) kept = count_to_reach(all, kept, 1, s->top_p);
    while (kept > 1 && weight(all, kept - 1, 1) < s->min_p) kept--;
    double uniform = (double)(gs_mix64(gs_mix64(s->seed) + (turn + 1) * 0x9e3779b97f4a7c15u) >> 11) * 0x1p-53;
    return all[count_to_reach(all, kept, s->temperature, uniform) - 1].token;
}

int32_t gs_sample(const gs_sampling *sampling, const float *logits, int32_t vocab_size, const int32_t *history,
                  size_t history_length) {
    if (!check_settings(sampling)) return -1;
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
        penalize(sampling, logits, all, vocab_size, history, history_length);
        token = draw(sampling, all, vocab_size, history_length);
    }
    free(all);
    return token;
}
