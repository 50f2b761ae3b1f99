/* What a variant's library gives the runtime. All of cpu/ is compiled once per variant. */
#pragma once

#include "base/threads.h"
#include "cpu/quantize.h"
#include "plan/plan.h"

/* The memory that a step works on. */
typedef struct {
    const gs_batch *batch;
    int first_row; /* of the batch, in the buffers */
    float **buffers;
    const gs_pages *states;
    gs_cache_types cache_types;
    uint8_t *shared_scratch;
    uint8_t *worker_scratch; /* [worker][worker_bytes] */
    size_t worker_bytes;
    gs_float_rounding float_rounding;
    bool reads_across_pages; /* this CPU does so faster: see prefetch.h */
} gs_frame;

static inline gs_rows gs_rows_of(const gs_frame *frame, gs_view view) {
    return gs_rows_in(frame->buffers, view, frame->first_row);
}

typedef struct {
    size_t shared_bytes, worker_bytes;
} gs_scratch;

typedef struct {
    /* Every worker of the team calls it, and a barrier follows. No result depends on the number of workers. */
    void (*run)(const gs_step *step, const gs_frame *frame, gs_worker *worker);
    gs_scratch (*scratch)(const gs_step *step); /* NULL if it needs none */
} gs_kernel;

/* The one symbol that a variant's library exports, as gs_kernels_<variant>. */
typedef struct {
    const char *version; /* stays first, so that any release can refuse another's table */
    const gs_kernel *of_op[GS_OP_COUNT];
    /* One KV head's part of a page of the cache. */
    size_t (*head_page_bytes)(const gs_state *cache, gs_cache_types types);
    gs_encoding (*quantize)(gs_type source_type, const void *source, size_t count, gs_type target_type, void *target,
                            gs_importance importance);
} gs_kernels;
