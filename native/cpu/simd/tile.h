/* The vectors of the register tiles, where prompts and attention spend their time. A lane is a row of weights.
 *
 * These are the widest that the variant has. That is twice LANES with AVX-512, where a run of 32 codes would not fill
 * a vector along a row, and with AVX alone, which has wide floats but no wide integers. */
#pragma once

#include "cpu/simd/simd.h"

#if LANES == 8 && defined(__AVX512BW__)
#define TILE_LANES 16
#elif defined(__AVX__)
#define TILE_LANES 8
#else
#define TILE_LANES LANES
#endif

/* A tile's integer sums take half the registers, or a quarter with AVX-512, whose float sums stay in them too. */
#if defined(__aarch64__)
enum { TILE_VECTORS = 4 };
#elif TILE_LANES == 8 && LANES == 4
enum { TILE_VECTORS = 1 };
#else
enum { TILE_VECTORS = 2 };
#endif
enum { TILE_ROWS = TILE_VECTORS * TILE_LANES, TILE_TOKENS = 4 };

typedef float tile_float __attribute__((vector_size(4 * TILE_LANES)));
typedef tile_float any_tile_float __attribute__((may_alias, aligned(1)));

GS_INLINE tile_float tile_load(const float *from) { return *(const any_tile_float *)from; }
GS_INLINE void tile_store(float *to, tile_float v) { *(any_tile_float *)to = v; }
GS_INLINE tile_float tile_splat(float value) { return value - (tile_float){0}; }

#if TILE_LANES == 16
#include "cpu/simd/tile_avx512.h"
#elif TILE_LANES > LANES
#include "cpu/simd/tile_avx.h"
#else

/* Each of these is simd.h's namesake, TILE_LANES wide. The two headers above define the same set. */
typedef partial tile_partial;

GS_INLINE tile_float tile_multiply_add(tile_float a, tile_float b, tile_float c) { return multiply_add(a, b, c); }
GS_INLINE tile_float tile_load_halves(const gs_half *from) { return load_halves(from); }
GS_INLINE tile_partial tile_splat_partial(int32_t lane) { return lane + (vint){0}; }
GS_INLINE tile_float tile_finish(tile_partial sum, bool wide) { return to_float(finish_partial(sum, wide)); }

/* Adds each row's four codes times the same four activations. */
GS_INLINE tile_partial tile_add_dot4(tile_partial sum, const int32_t *codes, int32_t activations, bool wide) {
    sum = add_dot4(sum, load_bits(codes), activations + (vint){0}, wide);
    PIN(sum);
    return sum;
}

#endif

/* Four consecutive codes of each row of a tile. */
typedef int32_t tile_quad[TILE_ROWS];

/* Has the last word on the layout of LANES quads of LANES rows, before they are stored. */
GS_INLINE void arrange_quads(vint quads[LANES]);

/* Adds `count` quads, a multiple of four, times as many quads of activations for each token. */
GS_INLINE void tile_add_dots(tile_partial sums[TILE_TOKENS][TILE_VECTORS], const tile_quad *quads, int count,
                             const int8_t *const tokens[TILE_TOKENS], bool wide);

#ifdef __ARM_FEATURE_DOTPROD
#include "cpu/simd/tile_arm.h"
#else

GS_INLINE void arrange_quads(vint quads[LANES]) { (void)quads; }

GS_INLINE void tile_add_dots(tile_partial sums[TILE_TOKENS][TILE_VECTORS], const tile_quad *quads, int count,
                             const int8_t *const tokens[TILE_TOKENS], bool wide) {
    GS_UNROLL
    for (int quad = 0; quad < count; quad++) {
        GS_UNROLL
        for (int i = 0; i < TILE_TOKENS * TILE_VECTORS; i++) {
            const int t = i / TILE_VECTORS, v = i % TILE_VECTORS;
            sums[t][v] = tile_add_dot4(sums[t][v], quads[quad] + v * TILE_LANES, load_word(tokens[t] + 4 * quad), wide);
        }
    }
}

#endif
