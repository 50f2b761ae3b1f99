/* What the quantizers share. A lane holds a whole block, so a search reads like scalar code and never mixes lanes. With
 * no fused multiply-add and no fast math either, every variant rounds alike and writes the same bytes. */
#pragma once

#define WIDEST_LANES

#include "cpu/floats.h"
#include "cpu/quantize.h"
#include "cpu/spans.h"

GS_INLINE vfloat nearest(vfloat v) { return v + ROUNDER - ROUNDER; }
GS_INLINE vfloat ratio(vfloat a, vfloat b) { return pick(b != 0, a / b, splat(0)); }

GS_INLINE vfloat round_to_half(vfloat v) {
    gs_half halves[LANES];
    store_halves(halves, v);
    return load_halves(halves);
}

#define gs_encode_with_codebook PER_VARIANT(gs_encode_with_codebook)

/* Encodes the first `blocks` lanes of x[256], which it changes, and returns whether the type could hold them.
 * `importance` and `feedback` may be NULL. */
bool gs_encode_with_codebook(gs_type type, vfloat *x, const vfloat *importance, const float *feedback, int blocks,
                             uint8_t *target);
