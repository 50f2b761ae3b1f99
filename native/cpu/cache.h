/* The KV cache's layout. A page has one KV head after another, each as keys[width][64] and then values[64][width],
 * where `width` is that side's head size padded to a tile. With the keys transposed, both of attention's products
 * broadcast one side and leave no sum across lanes. In Q8_0 each side is followed by its scales, as F16[run][64].
 * The values of a cache that has only keys take no bytes. */
#pragma once

#include "cpu/dense.h"
#include "cpu/steps.h"

enum { PAGE = GS_PAGE_TOKENS };

typedef struct {
    gs_type type;
    int size, width;
    size_t offset, bytes;
} side_layout;

typedef struct {
    side_layout sides[GS_CACHE_SIDES];
    size_t bytes;
} head_layout;

static inline head_layout layout_of_head(const gs_state *cache, gs_cache_types types) {
    head_layout head = {0};
    for (int side = 0; side < GS_CACHE_SIDES; side++) {
        const gs_type type = types.of[side];
        const int size = cache->head_sizes[side], width = GS_ROUND_UP(size, DENSE_COLUMNS);
        const size_t token_bytes =
            type == GS_Q8_0 ? width + GS_CEIL_DIV(width, RUN) * sizeof(gs_half) : gs_bytes_of(type, width);
        const size_t bytes = side < gs_stored_sides(cache) ? PAGE * token_bytes : 0;
        head.sides[side] = (side_layout){type, size, width, head.bytes, bytes};
        head.bytes += bytes;
    }
    return head;
}

/* One KV head of one sequence. */
typedef struct {
    const head_layout *layout;
    const gs_pages *pages;
    int sequence, kv_head;
} cached_head;

static inline uint8_t *page_with(const cached_head *head, int index) {
    return gs_page_of(head->pages, head->sequence, index) + head->kv_head * head->layout->bytes;
}
