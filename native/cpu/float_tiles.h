/* A small dense product in registers, for float weights and for attention. */
#pragma once

#include "cpu/decode.h"

enum { FLOAT_TILE_SUMS = 8, FLOAT_TILE_COLUMNS = 2 * LANES };

/* c[rows][columns] += a[rows][depth] * b[depth][columns], where b is F32 or F16. Strides count values. */
typedef struct {
    float *c;
    const float *a;
    const void *b;
    size_t c_stride, a_stride, b_stride;
    int depth;
} dense_product;

GS_INLINE void float_tile(gs_type b_type, const dense_product *p, int row, int rows, int column, int vectors) {
    float *c = p->c + row * p->c_stride + column;
    const float *a = p->a + row * p->a_stride;
    vfloat sums[FLOAT_TILE_SUMS];
    GS_UNROLL
    for (int i = 0; i < rows * vectors; i++) sums[i] = load(c + i / vectors * p->c_stride + i % vectors * LANES);
    for (int k = 0; k < p->depth; k++) {
        GS_UNROLL
        for (int i = 0; i < rows * vectors; i++) {
            vfloat b = decode_floats(b_type, p->b, k * p->b_stride + column + i % vectors * LANES);
            sums[i] = multiply_add(splat(a[i / vectors * p->a_stride + k]), b, sums[i]);
        }
    }
    GS_UNROLL
    for (int i = 0; i < rows * vectors; i++) store(c + i / vectors * p->c_stride + i % vectors * LANES, sums[i]);
}

/* `columns` is a multiple of FLOAT_TILE_COLUMNS. Tiles are 4 rows by 2 vectors, and 1 by 8 for the rows left over:
 * either way eight sums are in flight. */
GS_INLINE void multiply_dense(gs_type b_type, dense_product p, int rows, int columns) {
    int row = 0;
    for (; row + 4 <= rows; row += 4)
        for (int column = 0; column < columns; column += FLOAT_TILE_COLUMNS) float_tile(b_type, &p, row, 4, column, 2);
    for (; row < rows; row++) {
        int column = 0;
        for (; column + 8 * LANES <= columns; column += 8 * LANES) float_tile(b_type, &p, row, 1, column, 8);
        for (; column < columns; column += FLOAT_TILE_COLUMNS) float_tile(b_type, &p, row, 1, column, 2);
    }
}
