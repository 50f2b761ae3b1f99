#include "cpu/low_rank.h"

#include "cpu/dense.h"

_Static_assert((int)DENSE_COLUMNS <= (int)GS_LOW_RANK_PADDING, "the last rows are rounded up to a whole tile");

void gs_project(const gs_matrix *matrix, const operand *x, gs_range items, float *lows) {
    const gs_matrix a = gs_a_of(matrix);
    for (int item = items.first, count; item < items.end; item += count) {
        const int first = item % a.rows;
        const operand token = {1, x->values + item / a.rows * x->stride};
        float sums[1][PANEL_ROWS];
        count = GS_MIN(GS_MIN(a.rows - first, items.end - item), PANEL_ROWS);
        gs_multiply_rows(&a, first, count, &token, sums);
        for (int i = 0; i < count; i++) lows[item + i] = sums[0][i] * matrix->low_rank.scales[first + i];
    }
}

void gs_prefetch_low_rank(const gs_low_rank *term, int first, int count) {
    const size_t stride = gs_bytes_of(term->type, term->b_stride), bytes = gs_bytes_of(term->type, count);
    const uint8_t *row = term->b + gs_bytes_of(term->type, first);
    for (int k = 0; k < term->rank; k++, row += stride) prefetch_range((uintptr_t)row, bytes);
}

void gs_add_low_rank(const gs_low_rank *term, int first, int count, const float *lows, int tokens,
                     float (*sums)[PANEL_ROWS]) {
    const uint8_t *b = term->b + gs_bytes_of(term->type, first);
    const dense_product dense = {*sums, lows, b, PANEL_ROWS, term->rank, term->b_stride, term->rank};
    gs_multiply_dense(term->type, &dense, tokens, GS_ROUND_UP(count, DENSE_COLUMNS));
}
