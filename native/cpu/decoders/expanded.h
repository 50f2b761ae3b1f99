/* The decoders that the codebook and the ternary types share.
 *
 * These types take far longer to decode than to multiply, so they gain little from kernels of their own. A function in
 * expand.c turns whole blocks into codes, which the kernels then only load. */
#pragma once

#include "cpu/decoders/decoder.h"
#include "cpu/variant.h"

#define EACH_SHARED_DECODER(X) X(EXPANDED_NARROW) X(EXPANDED_BYTES) X(EXPANDED_BYTES_BY_16)
enum { EXPANDED_NARROW = GS_LAST_TYPE + 1, EXPANDED_BYTES, EXPANDED_BYTES_BY_16 };

enum { LARGEST_EXPANDED_BYTES = 110 }; /* IQ3_S's block */

static const decoder EXPANDED_NARROW_DECODER = {
    EXPANDED_NARROW, LARGEST_EXPANDED_BYTES, .runs = SPAN_RUNS, .groups = 1, .zero = 16,
};

static const decoder EXPANDED_BYTES_DECODER = {
    EXPANDED_BYTES, LARGEST_EXPANDED_BYTES, .runs = SPAN_RUNS, .groups = 1, .whole_bytes = true, .zero = BYTE_ZERO,
};

static const decoder EXPANDED_BYTES_BY_16_DECODER = {
    EXPANDED_BYTES_BY_16, LARGEST_EXPANDED_BYTES, .runs = SPAN_RUNS,
    .groups = 2,          .whole_bytes = true,    .zero = BYTE_ZERO,
};

GS_INLINE bool is_shared(const decoder *d) { return d->id > GS_LAST_TYPE; }

/* The levels of IQ2 and IQ3_XXS are too large to be narrow. IQ1_M's are not, but it is too rare for a fourth decoder.
 */
GS_INLINE const decoder *shared_decoder_of(gs_type type) {
    if (gs_layout_of(type).group < RUN) return &EXPANDED_BYTES_BY_16_DECODER;
    return type == GS_IQ2_XXS || type == GS_IQ3_XXS ? &EXPANDED_BYTES_DECODER : &EXPANDED_NARROW_DECODER;
}

#define gs_expand PER_VARIANT(gs_expand)

/* Gives the header its scales, and all the block's quads in order as `shared`. */
void gs_expand(gs_type type, lane_blocks blocks, block_header *header);

/* Side 0 goes to `low`, and side 1 to `high`. */
GS_INLINE void load_expanded(half_pair at, packed_quads *to) {
    const wide_bits *quads = at.header->shared + 2 * at.pair * QUADS + at.half * HALF_QUADS;
    GS_UNROLL
    for (int quad = 0; quad < HALF_QUADS; quad++) {
        to->low[quad] = quads[quad];
        to->high[quad] = quads[QUADS + quad];
    }
}

GS_INLINE wide_bits expanded_quad(const packed_quads *from, quad_place at) {
    return at.side ? from->high[at.quad] : from->low[at.quad];
}
