/* What each step means, as slow and obvious code. Tests hold every back end to it; the library leaves it out. */
#pragma once

#include "plan/plan.h"

typedef struct {
    const gs_plan *plan;
    float *buffers[GS_MAX_BUFFERS];
    float *cache; /* [sequence][layer][length][K V], rounded to their types */
    gs_cache_shape shape;
} gs_reference;

void gs_reference_step(const gs_reference *state, const gs_step *step, const gs_batch *batch);
