/* Products of F16 or BF16 weights with many tokens, in int16. x86 multiplies twice as many of those at once as floats.
 * Its BF16 instructions are no faster, and their activations are some twenty times coarser.
 *
 * Both sides are rounded a span at a time. A dot product is at most the product of the two lengths, so steps are chosen
 * by length, and a span's sum stays in int32. Steps are powers of two, so all but the smallest weights stay exact. */
#include <stdalign.h>

#include "cpu/product.h"

#if HAS_SHORT_DOTS

/* Rounding adds under 6 to a span's length, and (32760 + 6) * (2 * 32760 + 6) < 2^31. */
enum { LONGEST = 32760, PAIRS = SHORT_SPAN / 2, MOST_VECTORS = WIDE_LANES == 16 ? 4 : 2 };

/* Smaller values may round to 0. Their squares, and the product of two steps, would be subnormal. */
#define LEAST_SIZE 1e-12f

static float power_of_two_from(float least) {
    return gs_float_from_bits((gs_float_bits(least) + 0x007fffff) & 0x7f800000);
}

/* Returns the step, which is NaN if a value is not finite. No code passes LONGEST. Nor does their length, or for
 * activations half of it. A word pairs two values that lie LANES apart. */
GS_INLINE float round_span(gs_type type, const void *values, int count, int32_t *pairs) {
    const bool are_activations = type == GS_F32;
    float padded[SHORT_SPAN];
    if (count < SHORT_SPAN) values = memcpy(memset(padded, 0, sizeof padded), values, gs_bytes_of(type, count));
    vfloat squares[4] = {0}, largest = splat(0);
    GS_UNROLL
    for (int i = 0; i < SHORT_SPAN / LANES; i++) {
        const vfloat v = decode_floats(type, values, i * LANES);
        squares[i % 4] = multiply_add(v, v, squares[i % 4]);
        largest = larger(largest, magnitude(v));
    }
    const float length = sqrtf(sum_of_lanes((squares[0] + squares[1]) + (squares[2] + squares[3])));
    const float size = are_activations ? GS_MAX(length / 2, largest_lane(largest)) : length;
    const float step = power_of_two_from((size > LEAST_SIZE ? size : LEAST_SIZE) * (1.f / LONGEST));
    const vfloat inverse = splat(1 / step);
    GS_UNROLL
    for (int i = 0; i < PAIRS; i += LANES) {
        const vint low = (vint)multiply_add(decode_floats(type, values, 2 * i), inverse, splat(ROUNDER));
        const vint high = (vint)multiply_add(decode_floats(type, values, 2 * i + LANES), inverse, splat(ROUNDER));
        store_bits(pairs + i, (low & 0xffff) | shift_left(high, 16));
    }
    return isfinite(length) ? step : NAN;
}

void gs_round_to_shorts(int columns, const operand *x, int token, activations *all) {
    activations *a = all + token;
    for (int at = 0; at < columns; at += SHORT_SPAN, a += padded_tokens(x->tokens)) {
        if (token >= x->tokens) memset(a, 0, sizeof *a);
        else *a->scale = round_span(GS_F32, x->values + token * x->stride + at, columns - at, a->pairs);
    }
}

/* One span, with a row in each lane. */
typedef struct {
    int32_t pairs[PAIRS][PANEL_ROWS];
    float steps[PANEL_ROWS];
} panel;

/* Fills `rows` rows. Those past `count` repeat the last one, and their sums are never used. */
GS_INLINE void unpack_span(gs_type type, const gs_matrix *matrix, int first, int count, int rows, int at, panel *to) {
    for (int row = 0; row < rows; row += WIDE_LANES) {
        alignas(CACHE_LINE) int32_t pairs[WIDE_LANES][PAIRS];
        for (int i = 0; i < WIDE_LANES; i++) {
            const uint8_t *span =
                matrix->data + (first + GS_MIN(row + i, count - 1)) * gs_row_bytes(matrix) + gs_bytes_of(type, at);
            prefetch_lines((uintptr_t)span + sizeof *pairs, sizeof *pairs);
            to->steps[row + i] = round_span(type, span, matrix->columns - at, pairs[i]);
        }
        for (int pair = 0; pair < PAIRS; pair += 4) {
            wide_bits words[4];
            load_words((const uint8_t *)pairs + pair * sizeof **pairs, sizeof *pairs, words);
            GS_UNROLL
            for (int i = 0; i < 4; i++) wide_store(to->pairs[pair + i] + row, words[i]);
        }
    }
}

/* Adds `vectors` vectors of rows, times TILE_TOKENS tokens, to their sums. */
GS_INLINE void add_tile(const panel *w, int row, int vectors, const activations *a, float (*sums)[PANEL_ROWS]) {
    wide_int dots[TILE_TOKENS][MOST_VECTORS] = {0};
    _Pragma("GCC unroll 2") for (int pair = 0; pair < PAIRS; pair++) {
        GS_UNROLL
        for (int i = 0; i < TILE_TOKENS * vectors; i++) {
            const int t = i / vectors, v = i % vectors;
            wide_int dot = wide_add_dot2(dots[t][v], wide_load(w->pairs[pair] + row + v * WIDE_LANES),
                                         (wide_bits)wide_splat(a[t].pairs[pair]));
            WIDE_PIN(dot);
            dots[t][v] = dot;
        }
    }
    GS_UNROLL
    for (int i = 0; i < TILE_TOKENS * vectors; i++) {
        const int t = i / vectors, v = i % vectors, at = row + v * WIDE_LANES;
        const wide_float dot = wide_to_float(dots[t][v]) * tile_load(w->steps + at);
        tile_store(sums[t] + at, wide_multiply_add(dot, wide_broadcast(*a[t].scale), tile_load(sums[t] + at)));
    }
}

static __attribute__((noinline)) void multiply_span(const panel *w, int rows, const activations *a, int tokens,
                                                    float (*sums)[PANEL_ROWS]) {
    for (int t = 0; t < tokens; t += TILE_TOKENS) {
        int row = 0;
        for (; row + MOST_VECTORS * WIDE_LANES <= rows; row += MOST_VECTORS * WIDE_LANES)
            add_tile(w, row, MOST_VECTORS, a + t, sums + t);
        if (MOST_VECTORS * WIDE_LANES > TILE_ROWS && row < rows) add_tile(w, row, TILE_VECTORS, a + t, sums + t);
    }
}

void gs_multiply_shorts(const gs_matrix *matrix, int first, int count, const operand *x, float (*sums)[PANEL_ROWS]) {
    alignas(CACHE_LINE) panel w;
    const int tokens = padded_tokens(x->tokens), rows = GS_ROUND_UP(count, TILE_ROWS);
    const activations *a = x->quantized;
    memset(sums, 0, tokens * sizeof *sums);
    for (int at = 0; at < matrix->columns; at += SHORT_SPAN, a += tokens + x->others) {
        if (matrix->type == GS_F16) unpack_span(GS_F16, matrix, first, count, rows, at, &w);
        else unpack_span(GS_BF16, matrix, first, count, rows, at, &w);
        multiply_span(&w, rows, a, tokens, sums);
    }
}

#endif
