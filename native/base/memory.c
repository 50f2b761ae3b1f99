#include "base/memory.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/system.h"

enum { CACHE_LINE = 64 };

struct gs_allocation {
    struct gs_allocation *older;
};

void *gs_arena_alloc(gs_arena *arena, size_t count, size_t item_bytes) {
    size_t bytes;
    struct gs_allocation *allocation = NULL;
    if (!__builtin_mul_overflow(count, item_bytes, &bytes) && bytes < SIZE_MAX / 2)
        allocation = calloc(1, sizeof *allocation + CACHE_LINE + bytes);
    if (!allocation) {
        gs_fail("out of memory: %.0f MB more are needed. Use a smaller context or model.",
                (double)count * (double)item_bytes / 1e6);
        return NULL;
    }
    gs_prefer_huge_pages(allocation, bytes);
    allocation->older = arena->newest;
    arena->newest = allocation;
    return (void *)GS_ROUND_UP((uintptr_t)(allocation + 1), CACHE_LINE);
}

void gs_arena_free(gs_arena *arena) {
    while (arena->newest) {
        struct gs_allocation *older = arena->newest->older;
        free(arena->newest);
        arena->newest = older;
    }
}
