/* The quantizers. The runtime reaches them through a variant's table. */
#pragma once

#include "cpu/variant.h"
#include "format/blocks.h"

typedef enum { GS_ENCODED, GS_NOT_FINITE, GS_TOO_LARGE } gs_encoding;

/* Of each column of a row. NULL values count all alike. */
typedef struct {
    const float *values;
    size_t count;
    const float *feedback; /* the shares that gs_quantize_with_feedback takes, or NULL */
    const uint8_t *order;  /* goes with them */
} gs_importance;

#ifdef GS_VARIANT
#define gs_encode PER_VARIANT(gs_encode)

/* Encodes `count` values of a float type, a whole number of the target's blocks. */
gs_encoding gs_encode(gs_type source_type, const void *source, size_t count, gs_type target_type, void *target,
                      gs_importance importance);
#endif
