/* Stands in for a back end's library, and passes its calls on to the real one, REAL_LIBRARY. SYMBOL is their table.
 *
 * With FAULTY_OP, steps of that op are skipped if they have FAULTY_ROWS rows. With DEVICE_BYTES, the device has only
 * that much memory. Its one device passes for a GPU, so that the engine chooses it unasked. */
#include <dlfcn.h>
#include <stdlib.h>

#include "gpu/backend.h"

#define OP_NAME(NAME, name) #name,
static const char *const OP_NAMES[] = {GS_EACH_OP(OP_NAME)};

static const gs_backend *real;
static struct {
    void *memory;
    size_t bytes;
} taken[4096];

gs_backend SYMBOL;
size_t bytes_taken, allocations;

static gs_fault list(gs_device_facts *facts, int *count) {
    const gs_fault fault = real->list(facts, count);
    facts->is_gpu = true;
    *count = GS_MIN(*count, 1);
    return fault;
}

static void *allocate(gs_queue *queue, size_t bytes) {
    if (getenv("DEVICE_BYTES") && bytes_taken + bytes > strtoull(getenv("DEVICE_BYTES"), NULL, 10)) return NULL;
    int slot = 0;
    while (taken[slot].memory) slot++;
    allocations++;
    bytes_taken += taken[slot].bytes = bytes;
    return taken[slot].memory = real->allocate(queue, bytes);
}

static void release(gs_queue *queue, void *memory) {
    int slot = 0;
    while (taken[slot].memory != memory) slot++;
    bytes_taken -= taken[slot].bytes;
    taken[slot].memory = NULL;
    real->release(queue, memory);
}

static gs_fault run(gs_queue *queue, const gs_step *step, const gs_device_frame *frame) {
    const char *op = getenv("FAULTY_OP");
    if (op && !strcmp(op, OP_NAMES[step->op]) && frame->count == atoi(getenv("FAULTY_ROWS"))) return NULL;
    return real->run(queue, step, frame);
}

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

__attribute__((constructor)) static void stand_in(void) {
    real = dlsym(dlopen(REAL_LIBRARY, RTLD_NOW), NAME_OF(SYMBOL));
    SYMBOL = *real;
    SYMBOL.list = list;
    SYMBOL.allocate = allocate;
    SYMBOL.release = release;
    SYMBOL.run = run;
}
