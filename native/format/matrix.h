/* A matrix of weights, in any type that we run. */
#pragma once

#include "format/blocks.h"

/* What adapters add to a matrix, or to each of a stack: B * diagonal(scales) * A. Several adapters lie side by side
 * along the rank. B is transposed, so that a kernel can hold neighbouring rows of the matrix in its lanes. */
typedef struct {
    gs_type type;        /* of A and B: F16 or F32 */
    int rank;            /* 0 if there is no term */
    const float *scales; /* [rank] */
    const uint8_t *a;    /* [matrix][rank][columns] */
    const uint8_t *b;    /* [rank][b_stride], with a column for each row of the stack */
    size_t b_stride;
} gs_low_rank;

enum { GS_LOW_RANK_PADDING = 64 }; /* zeros after each row of `b`, which a kernel may read */

typedef struct {
    gs_type type;
    int rows, columns;
    const uint8_t *data; /* as in the file, row after row */
    const float *bias;   /* [rows], or NULL */
    int stack_rows;      /* from this matrix to the next of its stack, also in the bias */
    gs_low_rank low_rank;
} gs_matrix;

GS_ANYWHERE size_t gs_row_bytes(const gs_matrix *matrix) { return gs_bytes_of(matrix->type, matrix->columns); }

/* The A of its low-rank term. */
GS_ANYWHERE gs_matrix gs_a_of(const gs_matrix *matrix) {
    const gs_low_rank *term = &matrix->low_rank;
    const gs_matrix a = {term->type, term->rank, matrix->columns, term->a, NULL, term->rank};
    return a;
}

/* The term of a stack's later matrix, or of later rows. */
GS_ANYWHERE gs_low_rank gs_low_rank_from(gs_low_rank term, size_t a_values, size_t row) {
    if (!term.rank) return term;
    term.a += gs_bytes_of(term.type, a_values);
    term.b += gs_bytes_of(term.type, row);
    return term;
}
