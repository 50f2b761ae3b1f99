/* A matrix of weights, in any type that we run. */
#pragma once

#include "format/blocks.h"

typedef struct {
    gs_type type;
    int rows, columns;
    const uint8_t *data; /* as in the file, row after row */
    const float *bias;   /* [rows], or NULL */
    int stack_rows;      /* from this matrix to the next of its stack, also in the bias */
} gs_matrix;

GS_ANYWHERE size_t gs_row_bytes(const gs_matrix *matrix) { return gs_bytes_of(matrix->type, matrix->columns); }
