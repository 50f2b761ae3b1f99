/* The tile primitives with AVX alone: 32-byte floats, fed by two 16-byte integer vectors. */
#pragma once

#include <immintrin.h>

typedef struct {
    partial sides[2];
} tile_partial;

GS_INLINE tile_float tile_multiply_add(tile_float a, tile_float b, tile_float c) { return a * b + c; }

GS_INLINE tile_float tile_load_halves(const gs_half *from) {
    return _mm256_setr_m128(load_halves(from), load_halves(from + LANES));
}

GS_INLINE tile_partial tile_splat_partial(int32_t lane) { return (tile_partial){{lane + (vint){0}, lane + (vint){0}}}; }

GS_INLINE tile_float tile_finish(tile_partial sum, bool bytes) {
    return _mm256_cvtepi32_ps(
        _mm256_setr_m128i((__m128i)finish_partial(sum.sides[0], bytes), (__m128i)finish_partial(sum.sides[1], bytes)));
}

GS_INLINE tile_partial tile_add_dot4(tile_partial sum, const int32_t *codes, int32_t activations, bool bytes) {
    partial low = add_dot4(sum.sides[0], load_bits(codes), activations + (vint){0}, bytes);
    partial high = add_dot4(sum.sides[1], load_bits(codes + LANES), activations + (vint){0}, bytes);
    PIN(low);
    PIN(high);
    return (tile_partial){{low, high}};
}
