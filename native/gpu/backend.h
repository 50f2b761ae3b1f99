/* What a GPU back end's library gives the runtime. The rest of gpu/ is C++, compiled once for CUDA and once for SYCL.
 */
#pragma once

#include "plan/plan.h"

enum { GS_MAX_DEVICES = 16 };

typedef struct {
    char description[160];
    uint64_t memory;
    bool is_gpu;
} gs_device_facts;

/* What one step works on. The step's weights are the device's too. */
typedef struct {
    const gs_row *rows, *host_rows; /* the step's rows, on the device and on the host */
    const int *selected;            /* on the device */
    int count;                      /* of the step's rows, in all batches together */
    float **buffers;                /* this array and the next are the host's, with the device's addresses */
    const gs_pages *states;
    gs_cache_types cache_types;
    void *scratch;
} gs_device_frame;

/* A page of a cache is [KV head][token][key, value]. Each key and each value starts on a multiple of four bytes. */
static inline size_t gs_cached_bytes(const gs_state *cache, gs_cache_types types, int side) {
    if (side >= gs_stored_sides(cache)) return 0;
    const gs_layout layout = gs_layout_of(types.of[side]);
    return GS_ROUND_UP(GS_CEIL_DIV(cache->head_sizes[side], layout.values) * layout.bytes, 4);
}

static inline size_t gs_device_head_page_bytes(const gs_state *cache, gs_cache_types types) {
    return GS_PAGE_TOKENS * (gs_cached_bytes(cache, types, GS_KEYS) + gs_cached_bytes(cache, types, GS_VALUES));
}

/* Work on a queue runs in order. Memory that one queue took serves the device's other queues too. */
typedef struct gs_queue gs_queue;

/* NULL, or the cause and the remedy, valid until the thread's next call. */
typedef const char *gs_fault;

/* The one symbol that the library exports, as gs_backend_cuda or gs_backend_sycl. No entry throws. */
typedef struct {
    const char *version; /* stays first, as in gs_kernels */
    gs_fault (*list)(gs_device_facts facts[GS_MAX_DEVICES], int *count);
    gs_fault (*open)(int device, gs_queue **queue);
    void (*close)(gs_queue *queue);
    void *(*allocate)(gs_queue *queue, size_t bytes); /* NULL if there is no room */
    void (*release)(gs_queue *queue, void *memory);
    /* In any direction. It waits for the queue, and so also reports the faults of earlier steps. */
    gs_fault (*copy)(gs_queue *queue, void *to, const void *from, size_t bytes);
    /* Enough for the frame's count of rows, or any smaller one. */
    size_t (*scratch_bytes)(const gs_step *step, const gs_device_frame *frame);
    gs_fault (*run)(gs_queue *queue, const gs_step *step, const gs_device_frame *frame);
} gs_backend;
