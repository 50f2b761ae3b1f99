/* Fetches a long run of memory into the L2 cache ahead of its use, in the order that the CPU reads fastest.
 *
 * AMD's cores like one stream, front to back. Intel's read a fifth more when four pages go forward together, since
 * their prefetcher runs only a little ahead in each. */
#pragma once

#include "cpu/simd/simd.h"

enum { CACHE_LINE = 64, MEMORY_PAGE = 4096, PAGES_TOGETHER = 4, PAGE_GROUP = PAGES_TOGETHER * MEMORY_PAGE };

/* Addresses are numbers here, since they may lie past the end of an array. */
GS_INLINE void prefetch_lines(uintptr_t from, int bytes) {
    GS_UNROLL
    for (int at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch((const void *)(from + at), 0, 2);
}

/* The same as a loop, for a count that is not a constant. */
GS_INLINE void prefetch_range(uintptr_t from, size_t bytes) {
    GS_LOOP
    for (size_t at = 0; at < bytes; at += CACHE_LINE) prefetch_lines(from + at, 1);
}

/* Stands for `bytes` from `offset` in a run. A group of pages is all fetched once the offsets have gone through it. */
GS_INLINE void prefetch_across_pages(uintptr_t run, size_t offset, int bytes) {
    const uintptr_t first = run + offset / PAGE_GROUP * PAGE_GROUP + offset % PAGE_GROUP / PAGES_TOGETHER;
    GS_UNROLL
    for (int page = 0; page < PAGES_TOGETHER; page++)
        prefetch_lines(first + page * MEMORY_PAGE, bytes / PAGES_TOGETHER);
}
