#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/numbers.h"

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

static bool map_descriptor(gs_mapping *mapping, int descriptor, const char *path) {
    struct stat status;
    if (fstat(descriptor, &status) || !S_ISREG(status.st_mode))
        return gs_fail("%s: not a regular file. Give a GGUF file; `ggsmith convert` makes one from a folder.", path);
    if (!status.st_size) return true;
    void *bytes = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (bytes == MAP_FAILED)
        return gs_fail("%s: cannot be mapped: %s. Copy it to a local disk.", path, strerror(errno));
    *mapping = (gs_mapping){bytes, status.st_size};
    return true;
}

bool gs_map_file(gs_mapping *mapping, const char *path) {
    *mapping = (gs_mapping){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe with no writer would block */
    if (descriptor < 0) return gs_fail("%s: %s. Check the path.", path, strerror(errno));
    bool mapped = map_descriptor(mapping, descriptor, path);
    close(descriptor);
    return mapped;
}

void gs_unmap_file(gs_mapping *mapping) {
    if (mapping->bytes) munmap((void *)mapping->bytes, mapping->size);
    *mapping = (gs_mapping){0};
}
