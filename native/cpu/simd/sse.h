/* The primitives of simd.h with SSE2, and with the byte products of SSSE3 and the widening of SSE4.1 if present. */
#pragma once

#ifdef __SSE4_1__
#include <smmintrin.h>
#else
#include <emmintrin.h>
#endif

#include "cpu/simd/four_lanes.h"

/* Intrinsics of one and two integer operands, on our vector type. */
#define SSE1(name, a) (vint) _mm_##name((__m128i)(a))
#define SSE2(name, a, b) (vint) _mm_##name((__m128i)(a), (__m128i)(b))

GS_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return a * b + c; }
GS_INLINE vfloat larger(vfloat a, vfloat b) { return _mm_max_ps(a, b); }
GS_INLINE vfloat smaller(vfloat a, vfloat b) { return _mm_min_ps(a, b); }

GS_INLINE vfloat low_halves(vint halves) {
    vint size = halves & 0x7fff;
    vint normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & 112 << 23);
    return (vfloat)(pick_bits(size < 0x400, (vint)(to_float(size) * 0x1p-24f), normal) |
                    shift_left(halves & 0x8000, 16));
}

GS_INLINE vfloat load_halves(const void *from) { return low_halves(widen_shorts(from)); }

GS_INLINE void store_halves(gs_half *to, vfloat v) {
    for (int i = 0; i < LANES; i++) to[i] = gs_half_from_float(v[i]);
}

GS_INLINE vint narrow_to_bytes(const vint v[4]) {
    return SSE2(packs_epi16, SSE2(packs_epi32, v[0], v[1]), SSE2(packs_epi32, v[2], v[3]));
}

GS_INLINE vint add_pairs(vint v) { return SSE2(madd_epi16, v, _mm_set1_epi16(1)); }

#ifdef __SSE4_1__

GS_INLINE vint widen_shorts(const void *from) { return SSE1(cvtepu16_epi32, _mm_loadl_epi64(from)); }

GS_INLINE vint look_up(uint64_t low, uint64_t high, vint nibbles) {
    return SSE2(shuffle_epi8, _mm_set_epi64x(high, low), nibbles);
}

/* maddubs takes one side unsigned, and saturates. Neither 2 * 63 * 127 nor 2 * 128 * 127 reaches 32768. */
GS_INLINE vint multiply_pairs(vint codes, vint activations, bool bytes) {
    if (!bytes) return SSE2(maddubs_epi16, codes, activations);
    return SSE2(maddubs_epi16, SSE1(abs_epi8, codes), SSE2(sign_epi8, activations, codes));
}

#else

GS_INLINE vint widen_shorts(const void *from) { return SSE2(unpacklo_epi16, _mm_loadl_epi64(from), (vint){0}); }

static __attribute__((noinline, unused)) vint look_up_each(uint64_t low, uint64_t high, vint nibbles) {
    vint found = {0};
    GS_UNROLL
    for (int i = 0; i < 16; i++)
        found |= SSE2(cmpeq_epi8, nibbles, splat_byte(i)) & splat_byte((i < 8 ? low : high) >> i % 8 * 8);
    return found;
}

GS_INLINE vint look_up(uint64_t low, uint64_t high, vint nibbles) { return look_up_each(low, high, nibbles); }

GS_INLINE vushort odd_bytes(vushort v) { return (vushort)_mm_srai_epi16((__m128i)v, 8); }

GS_INLINE vint multiply_pairs(vint codes, vint activations, bool bytes) {
    const vushort c = (vushort)codes, a = (vushort)activations;
    return (vint)((bytes ? odd_bytes(c << 8) : c & 255) * odd_bytes(a << 8) + odd_bytes(c) * odd_bytes(a));
}

#endif

GS_INLINE partial add_dot4(partial sum, vint codes, vint activations, bool bytes) {
    vint pairs = multiply_pairs(codes, activations, bytes);
    PIN(pairs); /* which spares gcc some copies between registers */
    return add_partials(sum, bytes ? add_pairs(pairs) : pairs, bytes);
}

GS_INLINE vint finish_partial(partial sum, bool bytes) { return bytes ? sum : add_pairs(sum); }

GS_INLINE partial add_neighbours(partial a, partial b, bool bytes) {
    return add_partials(SHUFFLE(a, b, 0, 2, 4, 6), SHUFFLE(a, b, 1, 3, 5, 7), bytes);
}
