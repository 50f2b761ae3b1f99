/* What each step means, as slow and obvious code. Tests hold every back end to it; the library leaves it out. */
#pragma once

#include "plan/plan.h"

typedef struct {
    float **buffers;
    float **caches; /* for each state, [sequence][length][the keys, the values], rounded to their types;
                       or [sequence][floats]; or an indexer's [sequence][length][key] */
    int length;
    gs_cache_types types;
} gs_reference;

void gs_reference_step(const gs_reference *memory, const gs_step *step, const gs_batch *batch);
