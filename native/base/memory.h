/* Arenas. Failures set the error message. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Allocations that are freed together. Starts as {0}. */
typedef struct {
    struct gs_allocation *newest;
} gs_arena;

/* Zeroed memory aligned to a cache line. Pages of a large allocation cost nothing until they are touched. */
void *gs_arena_alloc(gs_arena *arena, size_t count, size_t item_bytes);
void gs_arena_free(gs_arena *arena);

#define GS_NEW(arena, type, count) ((type *)gs_arena_alloc(arena, count, sizeof(type)))
