#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>

static inline bool gs_are_finite(const float *values, size_t count) {
    int unbounded = 0;
    for (size_t i = 0; i < count; i++) unbounded |= !(fabsf(values[i]) <= FLT_MAX);
    return !unbounded;
}
