/* A small dense product in registers, for float weights and for attention. */
#pragma once

#include "cpu/decode.h"
#include "cpu/simd/tile.h"

enum { FLOAT_TILE_SUMS = 8, FLOAT_TILE_COLUMNS = 2 * TILE_LANES };

/* c[rows][columns] += a[rows][depth] * b[depth][columns], where b is F32 or F16. Strides count values. */
typedef struct {
    float *c;
    const float *a;
    const void *b;
    size_t c_stride, a_stride, b_stride;
    int depth;
} dense_product;

GS_INLINE void add_float_tile(gs_type b_type, const dense_product *p, int row, int rows, int column, int vectors) {
    float *c = p->c + row * p->c_stride + column;
    const float *a = p->a + row * p->a_stride;
    tile_float sums[FLOAT_TILE_SUMS];
    GS_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        sums[i] = tile_load(c + i / vectors * p->c_stride + i % vectors * TILE_LANES);
    for (int k = 0; k < p->depth; k++) {
        GS_UNROLL
        for (int i = 0; i < rows * vectors; i++) {
            const size_t at = k * p->b_stride + column + i % vectors * TILE_LANES;
            const tile_float b =
                b_type == GS_F16 ? tile_load_halves((const gs_half *)p->b + at) : tile_load((const float *)p->b + at);
            sums[i] = tile_multiply_add(tile_splat(a[i / vectors * p->a_stride + k]), b, sums[i]);
        }
    }
    GS_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        tile_store(c + i / vectors * p->c_stride + i % vectors * TILE_LANES, sums[i]);
}

/* `columns` is a multiple of FLOAT_TILE_COLUMNS. Tiles are 4 rows by 2 vectors, so that eight sums are in flight.
 * A row that is left over gets as many as fit in 64 columns, the usual size of a head. */
GS_INLINE void multiply_dense(gs_type b_type, dense_product p, int rows, int columns) {
    const int across = GS_MIN(FLOAT_TILE_SUMS, 64 / TILE_LANES);
    int row = 0;
    for (; row + 4 <= rows; row += 4)
        for (int column = 0; column < columns; column += FLOAT_TILE_COLUMNS)
            add_float_tile(b_type, &p, row, 4, column, 2);
    for (; row < rows; row++) {
        int column = 0;
        for (; column + across * TILE_LANES <= columns; column += across * TILE_LANES)
            add_float_tile(b_type, &p, row, 1, column, across);
        for (; column < columns; column += FLOAT_TILE_COLUMNS) add_float_tile(b_type, &p, row, 1, column, 2);
    }
}
