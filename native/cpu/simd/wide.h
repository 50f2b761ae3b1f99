/* The widest integer vectors that the variant has, for decoding blocks one to a lane. With AVX-512 that is twice LANES.
 *
 * A vector is made of quarters of 16 bytes, and shuffles stay inside those, where every instruction set is fast. */
#pragma once

#include "cpu/simd/simd.h"

#if LANES == 8 && defined(__AVX512BW__)
#define WIDE_LANES 16
#else
#define WIDE_LANES LANES
#endif

/* Whether products of int16 beat those of floats. With AVX-512, that takes VNNI. */
#define HAS_SHORT_DOTS (WIDE_LANES == 8 || HAS_VNNI)

typedef float wide_float __attribute__((vector_size(4 * WIDE_LANES)));
typedef int32_t wide_int __attribute__((vector_size(4 * WIDE_LANES)));
typedef uint32_t wide_bits __attribute__((vector_size(4 * WIDE_LANES)));
typedef wide_bits any_wide_bits __attribute__((may_alias, aligned(1)));

GS_INLINE wide_bits wide_load(const void *from) { return *(const any_wide_bits *)from; }
GS_INLINE void wide_store(void *to, wide_bits v) { *(any_wide_bits *)to = v; }
GS_INLINE wide_int wide_splat(int32_t lane) { return lane + (wide_int){0}; }
GS_INLINE wide_float wide_broadcast(float lane) { return lane - (wide_float){0}; }
GS_INLINE wide_float wide_to_float(wide_int v) { return __builtin_convertvector(v, wide_float); }

/* The tests' emulation has no register to pin 64 bytes in. */
#ifndef WIDE_PIN
#define WIDE_PIN PIN
#endif

#if WIDE_LANES == 16
#include "cpu/simd/avx512.h"
#else

/* Each of these is simd.h's namesake, WIDE_LANES wide. avx512.h defines the same set. */
GS_INLINE wide_bits wide_load_quarters(const uint8_t *from, size_t stride) {
    return (wide_bits)load_quarters(from, stride);
}
GS_INLINE wide_float wide_load_halves(const gs_half *from) { return load_halves(from); }
GS_INLINE wide_float wide_low_halves(wide_bits words) { return low_halves((vint)words); }
GS_INLINE wide_bits wide_look_up(uint64_t low, uint64_t high, wide_bits nibbles) {
    return (wide_bits)look_up(low, high, (vint)nibbles);
}
GS_INLINE void wide_look_up_words(const uint32_t *table, const uint8_t *numbers, wide_int v[4]) {
    look_up_words(table, numbers, v);
}
GS_INLINE wide_float wide_multiply_add(wide_float a, wide_float b, wide_float c) { return multiply_add(a, b, c); }
GS_INLINE wide_float wide_finish(wide_int sum, bool bytes) { return to_float(finish_partial(sum, bytes)); }

GS_INLINE wide_int wide_add_dot4(wide_int sum, wide_bits codes, wide_bits activations, bool bytes) {
    return add_dot4(sum, (vint)codes, (vint)activations, bytes);
}

#if HAS_SHORT_DOTS
GS_INLINE wide_int wide_add_dot2(wide_int sum, wide_bits a, wide_bits b) { return add_dot2(sum, (vint)a, (vint)b); }
#endif

#endif

/* In each quarter, picks lanes by number from a's four and then b's. */
#define QUARTER_LANE(at, lane) at + (lane) % 4 + (lane) / 4 * WIDE_LANES
#define QUARTER(at, i, j, k, l) QUARTER_LANE(at, i), QUARTER_LANE(at, j), QUARTER_LANE(at, k), QUARTER_LANE(at, l)
#if WIDE_LANES == 16
#define MIX(a, b, ...)                                                                                                 \
    SHUFFLE(a, b, QUARTER(0, __VA_ARGS__), QUARTER(4, __VA_ARGS__), QUARTER(8, __VA_ARGS__), QUARTER(12, __VA_ARGS__))
#elif WIDE_LANES == 8
#define MIX(a, b, ...) SHUFFLE(a, b, QUARTER(0, __VA_ARGS__), QUARTER(4, __VA_ARGS__))
#else
#define MIX SHUFFLE
#endif

/* Lane i of words[j] becomes word j of the 16 bytes at `from` + i * stride. */
GS_INLINE void load_words(const uint8_t *from, size_t stride, wide_bits words[4]) {
    const wide_bits v0 = wide_load_quarters(from, 4 * stride);
    const wide_bits v1 = wide_load_quarters(from + stride, 4 * stride);
    const wide_bits v2 = wide_load_quarters(from + 2 * stride, 4 * stride);
    const wide_bits v3 = wide_load_quarters(from + 3 * stride, 4 * stride);
    const wide_bits a = MIX(v0, v1, 0, 4, 1, 5), b = MIX(v0, v1, 2, 6, 3, 7);
    const wide_bits c = MIX(v2, v3, 0, 4, 1, 5), d = MIX(v2, v3, 2, 6, 3, 7);
    words[0] = MIX(a, c, 0, 1, 4, 5);
    words[1] = MIX(a, c, 2, 3, 6, 7);
    words[2] = MIX(b, d, 0, 1, 4, 5);
    words[3] = MIX(b, d, 2, 3, 6, 7);
}
