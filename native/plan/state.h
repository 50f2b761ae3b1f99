/* What a plan keeps of each sequence from one batch to the next. */
#pragma once

#include "format/blocks.h"
#include "ggsmith.h"

enum { GS_PAGE_TOKENS = 64, GS_MAX_KEY_SIZE = 2 * GS_MAX_HEAD_SIZE };
enum { GS_KEYS, GS_VALUES, GS_CACHE_SIDES };

typedef enum {
    GS_FULL_CACHE, /* the keys and values of every token, or an indexer's keys */
    GS_RING_CACHE, /* those of the latest tokens, for attention with a window */
    GS_RECURRENT,  /* floats that each token updates. At a sequence's index 0, a kernel takes them for zeros */
} gs_state_kind;

/* Several steps may name one state, as layers that share a cache do. */
typedef struct {
    gs_state_kind kind;
    int kv_heads, head_sizes[GS_CACHE_SIDES]; /* of a cache */
    int window;                               /* of a ring: the most tokens that one sees, with itself */
    int floats;                               /* of a recurrent state, or of a page of an indexer's keys */
    bool has_only_keys;                       /* of a cache: a value is the start of its key, as in latent attention */
    int number;                               /* among the plan's states */
} gs_state;

/* How many of its sides a cache stores. */
GS_ANYWHERE int gs_stored_sides(const gs_state *cache) { return cache->has_only_keys ? 1 : GS_CACHE_SIDES; }

/* Of the keys and of the values: F32, F16 or Q8_0. In Q8_0, each 32 values of a head, or the fewer at its end, are the
 * multiples of an F16 scale that lie nearest to them. The scale is their largest magnitude over 127. */
typedef struct {
    gs_type of[GS_CACHE_SIDES];
} gs_cache_types;

/* Where a state is. A page of a cache has GS_PAGE_TOKENS tokens of every KV head, in the back end's own layout. A ring
 * uses its pages over and over, and a recurrent state is one page. */
typedef struct {
    uint8_t *first;
    size_t page_stride, sequence_stride;
    int count; /* for each sequence */
} gs_pages;

/* The page that has the token at this index. */
GS_ANYWHERE uint8_t *gs_page_of(const gs_pages *pages, int sequence, int index) {
    return pages->first + sequence * pages->sequence_stride +
           index / GS_PAGE_TOKENS % pages->count * pages->page_stride;
}
