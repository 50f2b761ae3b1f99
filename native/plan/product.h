/* What the matmul and gated steps do, and what an expert does twice. Back ends have one implementation for all. */
#pragma once

#include "format/matrix.h"
#include "plan/plan.h"

typedef struct {
    gs_matrix parts[GS_MAX_MATRICES];
    int part_count;
    bool is_gated; /* the first part's activation multiplies the second. Otherwise the parts lie side by side */
    gs_product_args args;
    float scale;
    bool accumulates;
} gs_product;

/* The parts that have columns of their own in the output. */
GS_ANYWHERE int gs_output_parts(const gs_product *p) { return p->is_gated ? 1 : p->part_count; }

static inline gs_matrix gs_matrix_of(const gs_step *step, int slot, int expert) {
    const gs_weight *weight = &step->weights[slot];
    const float *biases = gs_floats_of(&step->weights[GS_BIASES + slot]);
    const size_t first = (size_t)expert * weight->rows;
    const size_t earlier_a = (size_t)expert * weight->low_rank.rank * weight->columns;
    return (gs_matrix){weight->type,
                       weight->rows,
                       weight->columns,
                       gs_weight_row(weight, first),
                       biases ? biases + first : NULL,
                       weight->rows,
                       gs_low_rank_from(weight->low_rank, earlier_a, first)};
}

/* The first or the second half of its rows. */
static inline gs_matrix gs_half_of(gs_matrix matrix, int which) {
    matrix.rows /= 2;
    matrix.data += which * matrix.rows * gs_row_bytes(&matrix);
    if (matrix.bias) matrix.bias += which * matrix.rows;
    matrix.low_rank = gs_low_rank_from(matrix.low_rank, 0, (size_t)which * matrix.rows);
    return matrix;
}

static inline gs_product gs_step_product(const gs_step *step, bool is_gated) {
    gs_product p = {
        .is_gated = is_gated, .args = step->args.product, .scale = step->scale, .accumulates = step->accumulates};
    while (p.part_count < GS_MAX_MATRICES && step->weights[p.part_count].rows) {
        p.parts[p.part_count] = gs_matrix_of(step, p.part_count, 0);
        p.part_count++;
    }
    return p;
}

/* Of a matmul step whose weight is a stack. */
static inline gs_product gs_head_product(const gs_step *step, int head) {
    gs_product p = gs_step_product(step, false);
    p.parts[0] = gs_matrix_of(step, 0, head);
    return p;
}

static inline gs_product gs_expert_up(const gs_step *step, int expert) {
    if (!step->weights[GS_GATE].rows)
        return (gs_product){
            .parts = {gs_matrix_of(step, GS_UP, expert)}, .part_count = 1, .args = step->args.product, .scale = 1};
    const gs_matrix gate = gs_matrix_of(step, GS_GATE, expert);
    const bool is_fused = !step->weights[GS_UP].rows;
    return (gs_product){.parts = {is_fused ? gs_half_of(gate, 0) : gate,
                                  is_fused ? gs_half_of(gate, 1) : gs_matrix_of(step, GS_UP, expert)},
                        .part_count = 2,
                        .is_gated = true,
                        .args = step->args.product,
                        .scale = 1};
}

static inline gs_product gs_expert_down(const gs_step *step, int expert) {
    return (gs_product){.parts = {gs_matrix_of(step, GS_DOWN, expert)}, .part_count = 1, .scale = step->scale};
}
