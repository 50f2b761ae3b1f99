/* A softmax that is summed in parts, with the values that it weighs. */
#pragma once

#include <float.h>
#include <string.h>

#include "cpu/activate.h"

/* Each value has been weighted by e^(score - highest). */
typedef struct {
    float highest, total;
    float unused[14]; /* keeps the values in whole cache lines */
    float values[];   /* whole vectors */
} weighted_sum;

GS_INLINE size_t floats_in_sum(int width) { return sizeof(weighted_sum) / sizeof(float) + width; }

/* They lie one after another. */
GS_INLINE weighted_sum *sum_at(void *sums, int width, size_t number) {
    return (weighted_sum *)((float *)sums + number * floats_in_sum(width));
}

/* A sink is a score with no value. Without one, `highest` is finite, for a first page that is wholly masked. */
GS_INLINE void start_sum(weighted_sum *sum, int width, const float *sink) {
    sum->highest = sink ? *sink : -FLT_MAX;
    sum->total = sink ? 1 : 0;
    memset(sum->values, 0, width * sizeof(float));
}

/* Turns whole vectors of scores into weights, for the caller to add their values with. What came before is rescaled if
 * the highest score has risen. */
GS_INLINE void weigh_scores(weighted_sum *sum, int width, float *scores, int count) {
    vfloat top = splat(sum->highest), total = splat(0);
    for (int i = 0; i < count; i += LANES) top = larger(top, load(scores + i));
    const float highest = largest_lane(top);
    for (int i = 0; i < count; i += LANES) {
        store(scores + i, exponential(load(scores + i) - highest));
        total += load(scores + i);
    }
    if (highest > sum->highest && sum->total != 0) {
        const vfloat shrink = exponential(splat(sum->highest - highest));
        for (int i = 0; i < width; i += LANES) store(sum->values + i, load(sum->values + i) * shrink);
        sum->total *= shrink[0];
    }
    sum->highest = highest;
    sum->total += sum_of_lanes(total);
}

static inline void merge_sums(weighted_sum *sum, const weighted_sum *part, int width) {
    const float highest = GS_MAX(sum->highest, part->highest);
    const vfloat old_share = exponential(splat(sum->highest - highest));
    const vfloat new_share = exponential(splat(part->highest - highest));
    for (int i = 0; i < width; i += LANES)
        store(sum->values + i, multiply_add(load(part->values + i), new_share, load(sum->values + i) * old_share));
    sum->total = multiply_add(splat(part->total), new_share, sum->total * old_share)[0];
    sum->highest = highest;
}
