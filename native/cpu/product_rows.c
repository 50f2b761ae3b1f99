/* Products of float weights with a few tokens, along each row. */
#include "cpu/product.h"

/* The file is mapped in small pages, and the CPU's own prefetcher stops at the end of each. */
enum { PREFETCH_BYTES = 8192 };

GS_INLINE void prefetch_ahead(const operand *x, const uint8_t *at, int bytes) {
    if (x->reads_across_pages) {
        prefetch_across_pages(PAGE_GROUP, (uintptr_t)at, bytes);
        return;
    }
    GS_UNROLL
    for (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch((const void *)((uintptr_t)at + PREFETCH_BYTES + i));
}

GS_INLINE vfloat float_row(gs_type type, const uint8_t *row, int columns, const operand *x, int token) {
    const float *values = x->values + token * x->stride;
    enum { CHAINS = 4 }; /* independent sums, to cover the latency of an addition */
    vfloat chains[CHAINS] = {0};
    int at = 0;
    for (; at + CHAINS * LANES <= columns; at += CHAINS * LANES) {
        prefetch_ahead(x, row + gs_bytes_of(type, at), gs_bytes_of(type, CHAINS * LANES));
        GS_UNROLL
        for (int i = 0; i < CHAINS; i++)
            chains[i] =
                multiply_add(decode_floats(type, row, at + i * LANES), load(values + at + i * LANES), chains[i]);
    }
    for (; at < columns; at += LANES)
        chains[0] = multiply_add(decode_some_floats(type, row, at, columns - at), load_some(values + at, columns - at),
                                 chains[0]);
    return (chains[0] + chains[1]) + (chains[2] + chains[3]);
}

GS_INLINE void multiply(gs_type type, const gs_matrix *matrix, int first, int count, const operand *x,
                        float (*out)[PANEL_ROWS]) {
    for (int i = 0; i < count; i++) {
        const uint8_t *row = matrix->data + (first + i) * gs_bytes_of(type, matrix->columns);
        for (int t = 0; t < x->tokens; t++) out[t][i] = sum_of_lanes(float_row(type, row, matrix->columns, x, t));
    }
}

void gs_multiply_rows(const gs_matrix *matrix, int first, int count, const operand *x, float (*sums)[PANEL_ROWS]) {
    switch (matrix->type) {
    case GS_F32: multiply(GS_F32, matrix, first, count, x, sums); break;
    case GS_F16: multiply(GS_F16, matrix, first, count, x, sums); break;
    case GS_BF16: multiply(GS_BF16, matrix, first, count, x, sums); break;
    default: break;
    }
}
