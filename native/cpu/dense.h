/* A small dense product in registers, for float weights and for attention. */
#pragma once

#include "cpu/decode.h"
#include "cpu/simd/tile.h"
#include "cpu/variant.h"

enum { DENSE_COLUMNS = 2 * TILE_LANES };

/* c[rows][columns] += a[rows][depth] * b[depth][columns]. Strides count values. */
typedef struct {
    float *c;
    const float *a;
    const void *b;
    size_t c_stride, a_stride, b_stride;
    int depth;
    const void *next_b;   /* as many bytes as are read of b are fetched from here meanwhile, unless it is NULL */
    const void *next_run; /* if not NULL, the start of whole groups of pages around those, which are read across */
} dense_product;

#define gs_multiply_dense PER_VARIANT(gs_multiply_dense)

/* b is F32 or F16, and `columns` is a multiple of DENSE_COLUMNS. */
void gs_multiply_dense(gs_type b_type, const dense_product *product, int rows, int columns);
