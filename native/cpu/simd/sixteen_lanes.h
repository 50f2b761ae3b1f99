/* The primitives that simd.h has at every width, with AVX-512. */
#pragma once

#include <immintrin.h>

GS_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
GS_INLINE vfloat larger(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
GS_INLINE vfloat smaller(vfloat a, vfloat b) { return _mm512_min_ps(a, b); }

GS_INLINE float sum_of_lanes(vfloat v) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += v[lane];
    return sum;
}

GS_INLINE vint widen_shorts(const void *from) { return (vint)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
GS_INLINE vfloat load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
GS_INLINE void store_halves(gs_half *to, vfloat v) {
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

GS_INLINE vint look_up(uint64_t low, uint64_t high, vint nibbles) {
    return (vint)_mm512_shuffle_epi8(_mm512_set4_epi64(high, low, high, low), (__m512i)nibbles);
}

/* A word's place has four bits for its vector, and four for its lane. Each interleaving rotates them by one. */
GS_INLINE void transpose(vint v[LANES]) {
    GS_UNROLL
    for (int round = 0; round < 4; round++) {
        vint mixed[LANES];
        GS_UNROLL
        for (int i = 0; i < LANES / 2; i++) {
            const vint a = v[i], b = v[i + LANES / 2];
            mixed[2 * i] = SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            mixed[2 * i + 1] = SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
        GS_UNROLL
        for (int i = 0; i < LANES; i++) v[i] = mixed[i];
    }
}
