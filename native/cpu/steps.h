/* The parts of a variant's table, each defined beside its kin. */
#pragma once

#include "cpu/kernels.h"
#include "cpu/variant.h"

#define gs_gather PER_VARIANT(gs_gather)
#define gs_angles PER_VARIANT(gs_angles)
#define gs_norm PER_VARIANT(gs_norm)
#define gs_select PER_VARIANT(gs_select)
#define gs_matmul PER_VARIANT(gs_matmul)
#define gs_rope PER_VARIANT(gs_rope)
#define gs_attend PER_VARIANT(gs_attend)
#define gs_route PER_VARIANT(gs_route)
#define gs_experts PER_VARIANT(gs_experts)
#define gs_norm_row PER_VARIANT(gs_norm_row)
#define gs_multiply PER_VARIANT(gs_multiply)
#define gs_measure_experts PER_VARIANT(gs_measure_experts)
#define gs_measure_matmul PER_VARIANT(gs_measure_matmul)
#define gs_measure_attention PER_VARIANT(gs_measure_attention)

gs_kernel gs_gather, gs_angles, gs_norm, gs_select, gs_matmul, gs_rope, gs_attend, gs_route, gs_experts;

/* A norm step on one row, and a matmul or gated step on any rows, for the steps that contain one. */
void gs_norm_row(const gs_step *step, const float *in, float *out, int width);
void gs_multiply(const gs_step *step, const gs_frame *frame, gs_worker *worker, const float *in, float *out,
                 int out_width, int tokens);

/* Each raises the frame's sizes to what its steps need. */
void gs_measure_matmul(gs_frame *frame);
void gs_measure_attention(gs_frame *frame);
void gs_measure_experts(gs_frame *frame); /* last: it takes the end of the shared scratch area */

static inline void *gs_own_scratch(const gs_frame *frame, const gs_worker *worker) {
    return frame->worker_scratch + worker->index * frame->worker_bytes;
}
