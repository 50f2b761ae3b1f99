/* What a variant's library gives the runtime. All of cpu/ is compiled once per variant. */
#pragma once

#include "base/threads.h"
#include "cpu/quantize.h"
#include "plan/plan.h"

/* The memory of one context. The kernels decide the layout of the cache and the scratch areas. */
typedef struct {
    const gs_plan *plan;
    const gs_batch *batch;
    float *buffers[GS_MAX_BUFFERS];
    gs_cache_shape shape;
    uint8_t *cache; /* [sequence][cache_bytes] */
    uint8_t *shared_scratch;
    uint8_t *worker_scratch; /* [worker][worker_bytes] */
    size_t cache_bytes, shared_bytes, worker_bytes;
} gs_frame;

static inline float *gs_frame_row(const gs_frame *frame, int buffer, int row) {
    return frame->buffers[buffer] + (size_t)row * frame->plan->widths[buffer];
}

/* Every worker of the team calls it, and a barrier follows. No result depends on the number of workers. */
typedef void gs_kernel(const gs_step *step, const gs_frame *frame, gs_worker *worker);

/* The one symbol that a variant's library exports, as gs_kernels_<variant>. */
typedef struct {
    const char *version; /* stays first, so that any release can refuse another's table */
    /* Fills in the frame's three sizes from its plan and its cache's shape. */
    void (*measure)(gs_frame *frame);
    gs_kernel *steps[GS_STEP_KINDS];
    gs_encoding (*quantize)(gs_type source_type, const void *source, size_t count, gs_type target_type, void *target,
                            gs_importance importance);
} gs_kernels;
