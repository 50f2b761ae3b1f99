/* The KV cache's layout. A page holds 64 tokens of one KV head, as keys[width][64] and then values[64][width], where
 * `width` is the head size padded to a tile. With the keys transposed, both of attention's products broadcast one side
 * and leave no sum across lanes. In Q8_0 each of the two is followed by its scales, as F16[run][64].
 *
 * A sequence has the first pages of all its heads, then their second ones, and so on, so memory fills from its start.
 */
#pragma once

#include "cpu/dense.h"
#include "cpu/steps.h"

enum { PAGE = 64, KEYS = 0, VALUES = 1 };

typedef struct {
    const gs_type *types;
    int width;
    size_t bytes[2], stride; /* of a page's keys and of its values; from one page of a head to its next */
} page_layout;

static inline page_layout layout_of_pages(const gs_frame *frame) {
    const gs_attention *a = &frame->plan->attention;
    page_layout p = {frame->shape.types, GS_ROUND_UP(a->head_size, DENSE_COLUMNS)};
    for (int side = KEYS; side <= VALUES; side++)
        p.bytes[side] = PAGE * (p.types[side] == GS_Q8_0 ? p.width + GS_CEIL_DIV(p.width, RUN) * sizeof(gs_half)
                                                         : gs_bytes_of(p.types[side], p.width));
    p.stride = ((size_t)a->layers * a->kv_heads | 1) *
               (p.bytes[KEYS] + p.bytes[VALUES]); /* odd, to spread a head over the L2 cache */
    return p;
}

static inline uint8_t *page_of(const gs_frame *frame, const page_layout *p, int sequence, int layer, int kv_head,
                               int index) {
    const size_t head = (size_t)layer * frame->plan->attention.kv_heads + kv_head;
    return frame->cache + sequence * frame->cache_bytes + index / PAGE * p->stride +
           head * (p->bytes[KEYS] + p->bytes[VALUES]);
}
