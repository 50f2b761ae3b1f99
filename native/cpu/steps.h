/* The parts of a variant's table, each defined beside its kin. */
#pragma once

#include "cpu/kernels.h"

gs_kernel gs_gather, gs_angles, gs_norm, gs_select, gs_matmul, gs_rope, gs_attend;

/* Each raises the frame's sizes to what its steps need. */
void gs_measure_matmul(gs_frame *frame);
void gs_measure_attention(gs_frame *frame);

gs_encoding gs_encode(gs_type source_type, const void *source, size_t count, gs_type target_type, void *target);

static inline void *gs_own_scratch(const gs_frame *frame, const gs_worker *worker) {
    return frame->worker_scratch + worker->index * frame->worker_bytes;
}
