/* Stands in for libggsmith-cuda.so: two GPUs that fail at the call that FAILS_AT names, or else at the first step that
 * has a file's weights. The reference runs the others, which are the self-check's, unless FAILS_AT is "answers". */
#include <stdlib.h>

#include "gpu/backend.h"
#include "plan/reference.h"

static gs_fault fault_at(const char *call) { return strcmp(getenv("FAILS_AT"), call) ? NULL : "it broke."; }

static gs_fault list(gs_device_facts *facts, int *count) {
    facts[0] = facts[1] = (gs_device_facts){"Pretend GPU", strtoull(getenv("MEMORY"), NULL, 10), true};
    *count = 2;
    return fault_at("list");
}

static gs_fault open_queue(int device, gs_queue **queue) {
    *queue = fault_at("open") ? NULL : malloc(1);
    return fault_at("open");
}

static void close_queue(gs_queue *queue) { free(queue); }
static void *allocate(gs_queue *queue, size_t bytes) { return fault_at("allocate") ? NULL : malloc(bytes); }
static void release(gs_queue *queue, void *memory) { free(memory); }
static gs_fault copy(gs_queue *queue, void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    return fault_at("copy");
}
static size_t scratch_bytes(const gs_step *step, const gs_device_frame *frame) { return 0; }

static gs_fault run(gs_queue *queue, const gs_step *step, const gs_device_frame *frame) {
    static float cache[1 << 16], *caches[] = {cache};
    static gs_batch batch;
    if (step->weights->tensor) return "it broke.";
    batch.count = frame->count;
    memcpy(batch.rows, frame->host_rows, frame->count * sizeof *batch.rows);
    gs_reference_step(&(gs_reference){frame->buffers, caches, GS_PAGE_TOKENS, frame->cache_types}, step, &batch);
    if (fault_at("answers") && step->op == GS_OP_ATTENTION) frame->buffers[step->out.buffer][5] += 1;
    return NULL;
}

const gs_backend gs_backend_cuda = {GS_VERSION, list, open_queue,    close_queue, allocate,
                                    release,    copy, scratch_bytes, run};
