/* Reads and writes the float types, a vector at a time. */
#pragma once

#include "cpu/simd/simd.h"
#include "format/blocks.h"

/* LANES values of a float type, from value `at` on. */
GS_INLINE vfloat decode_floats(gs_type type, const void *values, size_t at) {
    if (type == GS_F32) return load((const float *)values + at);
    const uint16_t *shorts = (const uint16_t *)values + at;
    return type == GS_F16 ? load_halves(shorts) : (vfloat)shift_left(widen_shorts(shorts), 16);
}

/* The same at the end of an array: only `count` are read, and zeros follow. */
GS_INLINE vfloat decode_some_floats(gs_type type, const void *values, size_t at, int count) {
    if (count >= LANES) return decode_floats(type, values, at);
    float padded[LANES] = {0};
    memcpy(padded, (const uint8_t *)values + gs_bytes_of(type, at), gs_bytes_of(type, count));
    return decode_floats(type, padded, 0);
}

GS_INLINE vfloat load_some(const float *from, int count) { return decode_some_floats(GS_F32, from, 0, count); }

GS_INLINE void store_some(float *to, vfloat v, int count) {
    if (count >= LANES) store(to, v);
    else memcpy(to, &(vfloat[]){v}, count * sizeof *to);
}
