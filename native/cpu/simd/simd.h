/* Vectors of the variant's own width. Arithmetic uses the compiler's vector operators. An instruction set supplies
 * only the primitives that those cannot express, which are declared here. */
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

#define GS_LOOP _Pragma("GCC unroll 1") /* for a body so long that copies would overflow the cache of instructions */

/* Picks lanes by number from the integer vectors a, then b. */
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

/* PIN keeps a value in a register, which stops the compiler from reordering sums until they spill. */
#if defined(__aarch64__)
#define PIN(vector) __asm__("" : "+w"(vector))
#else
#define PIN(vector) __asm__("" : "+v"(vector))
#endif

/* A file that defines WIDEST_LANES before its includes gets 16 with AVX-512, and then only some of the primitives. */
#if defined(WIDEST_LANES) && defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LANES 8
#else
#define LANES 4
#endif
#if LANES == 8 && (defined(__AVXVNNI__) || (defined(__AVX512VNNI__) && defined(__AVX512VL__)))
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif
enum { VECTOR_BYTES = 4 * LANES };

/* may_alias and aligned(1) let any memory be read and written as vectors. */
typedef float vfloat __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vint __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vuint __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vushort __attribute__((vector_size(VECTOR_BYTES)));
typedef vfloat any_vfloat __attribute__((may_alias, aligned(1)));
typedef vint any_vint __attribute__((may_alias, aligned(1)));

GS_INLINE vfloat load(const float *from) { return *(const any_vfloat *)from; }
GS_INLINE void store(float *to, vfloat v) { *(any_vfloat *)to = v; }
GS_INLINE vint load_bits(const void *from) { return *(const any_vint *)from; }
GS_INLINE void store_bits(void *to, vint v) { *(any_vint *)to = v; }
GS_INLINE vfloat splat(float value) { return value - (vfloat){0}; }
GS_INLINE vint splat_byte(uint8_t value) { return (vint)(value * 0x01010101u + (vuint){0}); }

GS_INLINE int32_t load_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word;
}

GS_INLINE vint lane_numbers(void) {
    static const int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_bits(NUMBERS);
}

GS_INLINE vfloat to_float(vint v) { return __builtin_convertvector(v, vfloat); }
GS_INLINE vint shift_right(vint v, int bits) { return (vint)((vuint)v >> bits); }
GS_INLINE vint shift_left(vint v, int bits) { return (vint)((vuint)v << bits); }
GS_INLINE vint pick_bits(vint mask, vint yes, vint no) { return (mask & yes) | (~mask & no); }
GS_INLINE vfloat pick(vint mask, vfloat yes, vfloat no) { return (vfloat)pick_bits(mask, (vint)yes, (vint)no); }
GS_INLINE vfloat magnitude(vfloat v) { return (vfloat)((vint)v & INT32_MAX); }

/* Floats near 1.5 * 2^23 are spaced by 1, so adding it rounds to nearest even. Needs |v| < 2^22. */
#define ROUNDER 0x1.8p23f
GS_INLINE vint nearest_int(vfloat v) { return (vint)((vuint)(v + ROUNDER) - gs_float_bits(ROUNDER)); }

/* Primitives at every width */

GS_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c);
GS_INLINE vfloat larger(vfloat a, vfloat b); /* both give b when either is NaN, or when they are equal */
GS_INLINE vfloat smaller(vfloat a, vfloat b);
GS_INLINE float sum_of_lanes(vfloat v);
GS_INLINE vint widen_shorts(const void *from); /* LANES 16-bit values, without sign */
GS_INLINE vfloat load_halves(const void *from);
GS_INLINE void store_halves(gs_half *to, vfloat v);
GS_INLINE vint look_up(uint64_t low, uint64_t high, vint nibbles); /* each byte picks one of the 16 in two words */
GS_INLINE void transpose(vint v[LANES]); /* lane j of v[i] trades places with lane i of v[j] */

#if LANES == 16
#include "cpu/simd/sixteen_lanes.h"
#else

/* Primitives on 4 and 8 lanes */

GS_INLINE float largest_lane(vfloat v);
GS_INLINE vfloat low_halves(vint words);                          /* the F16 in the low 16 bits of each lane */
GS_INLINE vint load_quarters(const uint8_t *from, size_t stride); /* 16 bytes from each stride, to fill a vector */
GS_INLINE vint narrow_to_bytes(const vint v[4]);                  /* values within int8, in order */
GS_INLINE void look_up_words(const uint32_t *table, const uint8_t *numbers, vint v[4]); /* v[j][i] by byte 4i + j */

/* Primitives: dot products of bytes
 *
 * A lane of a `partial` is a running sum of products, four at a time. It is one int32, except for narrow codes
 * (unsigned, of up to 6 bits) on x86 without VNNI: there it is two int16, which may wrap around as long as they end in
 * range. Codes that are whole `bytes` are signed, or with 128 added where VNNI needs them unsigned. */
typedef vint partial;

#if defined(__aarch64__) || HAS_VNNI
GS_INLINE bool is_paired(bool bytes) { return (void)bytes, false; }
#else
GS_INLINE bool is_paired(bool bytes) { return !bytes; }
#endif

GS_INLINE partial add_partials(partial a, partial b, bool bytes) {
    return is_paired(bytes) ? (vint)((vushort)a + (vushort)b) : a + b;
}
GS_INLINE partial negate_partial(partial a, bool bytes) { return is_paired(bytes) ? (vint)(-(vushort)a) : -a; }

GS_INLINE partial add_dot4(partial sum, vint codes, vint activations, bool bytes);
GS_INLINE vint finish_partial(partial sum, bool bytes);

/* `pieces` covers LANES runs of 32 values. Lane j of halves[h] becomes the sum of half h of run j. */
GS_INLINE void sum_halves(const partial pieces[8], bool bytes, partial halves[2]);

#if defined(__aarch64__)
#include "cpu/simd/neon.h"
#elif LANES == 8
#include "cpu/simd/avx2.h"
#else
#include "cpu/simd/sse.h"
#endif

GS_INLINE partial dot4(vint codes, vint activations, bool bytes) {
    return add_dot4((partial){0}, codes, activations, bytes);
}

#endif

GS_INLINE vfloat clamp(vfloat v, float lowest, float highest) {
    return smaller(larger(v, splat(lowest)), splat(highest));
}

/* e^x within 3e-7, flushed to 0 below e^-87 and capped at e^88: 2^n times a Taylor series on |r| <= ln(2) / 2. */
GS_INLINE vfloat exponential(vfloat x) {
    const vfloat bounded = smaller(splat(88), larger(splat(-87), x)); /* in this order NaN passes through */
    const vint n = nearest_int(bounded * (float)M_LOG2E);
    vfloat r = multiply_add(to_float(n), splat(-0.693359375f), bounded);
    PIN(r); /* ln(2) comes in two parts, which fast math would join */
    r = multiply_add(to_float(n), splat(2.12194440e-4f), r);
    static const float TERMS[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vfloat series = splat(1 / 720.f);
    GS_UNROLL
    for (int i = 0; i < GS_COUNT(TERMS); i++) series = multiply_add(series, r, splat(TERMS[i]));
    return pick(x < -87, splat(0), series * (vfloat)(((vuint)n + 127) << 23));
}
