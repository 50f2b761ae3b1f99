/* The vectors of the register tiles, where prompts and attention spend their time. A lane is a row of weights.
 *
 * These are wide.h's, but for AVX alone, which has wide floats and no wide integers. */
#pragma once

#include "cpu/simd/wide.h"

#if defined(__AVX__) && LANES == 4
#define TILE_LANES 8
#else
#define TILE_LANES WIDE_LANES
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

#if TILE_LANES > WIDE_LANES
#include "cpu/simd/tile_avx.h"
#else

typedef wide_int tile_partial;

GS_INLINE tile_float tile_multiply_add(tile_float a, tile_float b, tile_float c) { return wide_multiply_add(a, b, c); }
GS_INLINE tile_float tile_load_halves(const gs_half *from) { return wide_load_halves(from); }
GS_INLINE tile_partial tile_splat_partial(int32_t lane) { return wide_splat(lane); }
GS_INLINE tile_float tile_finish(tile_partial sum, bool bytes) { return wide_finish(sum, bytes); }

/* Adds each row's four codes times the same four activations. */
GS_INLINE tile_partial tile_add_dot4(tile_partial sum, const int32_t *codes, int32_t activations, bool bytes) {
    sum = wide_add_dot4(sum, wide_load(codes), (wide_bits)tile_splat_partial(activations), bytes);
    WIDE_PIN(sum);
    return sum;
}

#endif

/* Four consecutive codes of each row of a tile. */
typedef int32_t tile_quad[TILE_ROWS];

/* Has the last word on the layout of four quads, before they are stored. */
GS_INLINE void arrange_quads(wide_bits quads[4]);

/* Adds `count` quads, a multiple of four, times as many quads of activations for each token. */
GS_INLINE void tile_add_dots(tile_partial sums[TILE_TOKENS][TILE_VECTORS], const tile_quad *quads, int count,
                             const int8_t *const tokens[TILE_TOKENS], bool bytes);

#ifdef __ARM_FEATURE_DOTPROD
#include "cpu/simd/tile_arm.h"
#else

GS_INLINE void arrange_quads(wide_bits quads[4]) { (void)quads; }

GS_INLINE void tile_add_dots(tile_partial sums[TILE_TOKENS][TILE_VECTORS], const tile_quad *quads, int count,
                             const int8_t *const tokens[TILE_TOKENS], bool bytes) {
    GS_UNROLL
    for (int quad = 0; quad < count; quad++) {
        GS_UNROLL
        for (int i = 0; i < TILE_TOKENS * TILE_VECTORS; i++) {
            const int t = i / TILE_VECTORS, v = i % TILE_VECTORS;
            sums[t][v] =
                tile_add_dot4(sums[t][v], quads[quad] + v * TILE_LANES, load_word(tokens[t] + 4 * quad), bytes);
        }
    }
}

#endif
