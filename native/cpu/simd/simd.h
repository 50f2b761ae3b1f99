/* Vectors of the variant's own width. Arithmetic uses the compiler's vector operators; an instruction set supplies
 * only the primitives that those cannot express. portable.h says what each of them does. */
#pragma once

#include <math.h>
#include <stdbool.h>

#include "base/numbers.h"

#define GS_INLINE static inline __attribute__((always_inline))

/* For loops whose bounds become constant once inlined. Given a count, clang would unroll before it knows them. */
#ifdef __clang__
#define GS_UNROLL _Pragma("clang loop unroll(full)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define GS_UNROLL _Pragma("GCC unroll 16")
#endif

/* Picks lanes by number from the integer vectors a, then b. */
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

#ifdef __AVX2__
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
enum { VECTOR_BYTES = 4 * LANES };

/* may_alias and aligned(1) let any memory be read and written as vectors. */
typedef float vfloat __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vint __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vuint __attribute__((vector_size(VECTOR_BYTES)));
typedef vfloat any_vfloat __attribute__((may_alias, aligned(1)));
typedef vint any_vint __attribute__((may_alias, aligned(1)));

GS_INLINE vfloat load(const float *from) { return *(const any_vfloat *)from; }
GS_INLINE void store(float *to, vfloat v) { *(any_vfloat *)to = v; }
GS_INLINE vint load_bits(const void *from) { return *(const any_vint *)from; }
GS_INLINE void store_bits(void *to, vint v) { *(any_vint *)to = v; }
GS_INLINE vfloat splat(float value) { return value - (vfloat){0}; }

/* Four bytes in every lane. */
GS_INLINE vint splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word + (vint){0};
}

GS_INLINE vint lane_numbers(void) {
    static const int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7};
    return load_bits(NUMBERS);
}

GS_INLINE vfloat to_float(vint v) { return __builtin_convertvector(v, vfloat); }
GS_INLINE vint shift_right(vint v, int bits) { return (vint)((vuint)v >> bits); }
GS_INLINE vint shift_left(vint v, int bits) { return (vint)((vuint)v << bits); }
GS_INLINE vint pick_bits(vint mask, vint yes, vint no) { return (mask & yes) | (~mask & no); }
GS_INLINE vfloat pick(vint mask, vfloat yes, vfloat no) { return (vfloat)pick_bits(mask, (vint)yes, (vint)no); }
GS_INLINE vfloat magnitude(vfloat v) { return (vfloat)((vint)v & INT32_MAX); }

/* Floats near 1.5 * 2^23 are spaced by 1, so adding it rounds to nearest even. Both need |v| < 2^22. */
#define ROUNDER 0x1.8p23f
GS_INLINE vfloat nearest(vfloat v) { return v + ROUNDER - ROUNDER; }
GS_INLINE vint nearest_int(vfloat v) { return (vint)((vuint)(v + ROUNDER) - gs_float_bits(ROUNDER)); }

#ifdef __AVX2__
#include "cpu/simd/avx2.h"
#else
#include "cpu/simd/portable.h"
#endif

GS_INLINE vfloat clamp(vfloat v, float lowest, float highest) {
    return smaller(larger(v, splat(lowest)), splat(highest));
}

/* e^x within 3e-7, flushed to 0 below e^-87 and capped at e^88: 2^n times a Taylor series on |r| <= ln(2) / 2. */
GS_INLINE vfloat exponential(vfloat x) {
    vfloat bounded = smaller(splat(88), larger(splat(-87), x)); /* in this order NaN passes through */
    vfloat n = nearest(bounded * (float)M_LOG2E);
    vfloat r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), bounded));
    static const float TERMS[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vfloat series = splat(1 / 720.f);
    GS_UNROLL
    for (int i = 0; i < GS_COUNT(TERMS); i++) series = multiply_add(series, r, splat(TERMS[i]));
    return pick(x < -87, splat(0), series * (vfloat)shift_left(nearest_int(n + 127), 23));
}
