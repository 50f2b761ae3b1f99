/* The decoders that the codebook and the ternary types share.
 *
 * These types take far longer to decode than to multiply, so they gain little from kernels of their own. A function in
 * expand.c turns whole blocks into codes, which the kernels then only load. Only for a lone token is it a
 * tenth quicker to look the entries up between the products. */
#pragma once

#include "cpu/decoders/codebooks.h"
#include "cpu/variant.h"

#define EACH_SHARED_DECODER(X) X(EXPANDED) X(EXPANDED_BY_16)
enum { EXPANDED = GS_LAST_TYPE + 1, EXPANDED_BY_16 };

static const decoder EXPANDED_DECODER = {EXPANDED, LARGEST_CODEBOOK_BYTES, .runs = SPAN_RUNS, .groups = 1, .zero = 16};

/* IQ2's levels reach 43, so the sums in int16 need smaller activations: 8 * 43 * 95 < 32768. Their coarser rounding
 * adds about a thousandth to the squared error that these types' own causes. */
static const decoder EXPANDED_BY_16_DECODER = {
    EXPANDED_BY_16, LARGEST_CODEBOOK_BYTES, .runs = SPAN_RUNS, .groups = 2, .zero = 43, .largest_activation = 95,
};

GS_INLINE bool is_shared(const decoder *d) { return d->id > GS_LAST_TYPE; }

/* The levels of IQ2_XXS and IQ3_XXS are too large for whole runs. */
GS_INLINE const decoder *shared_decoder_of(gs_type type) {
    const bool is_by_16 = gs_layout_of(type).group < RUN || type == GS_IQ2_XXS || type == GS_IQ3_XXS;
    return is_by_16 ? &EXPANDED_BY_16_DECODER : &EXPANDED_DECODER;
}

#define gs_expand PER_VARIANT(gs_expand)

/* Gives the header its scales, and all the block's quads in order as `shared`. */
void gs_expand(gs_type type, lane_blocks blocks, block_header *header);

GS_INLINE void read_expanded_header(const decoder *d, gs_type type, lane_blocks blocks, block_header *header) {
    if (d->looks_up) read_codebook_header(d, d->looks_up, blocks, header);
    else gs_expand(type, blocks, header);
}

/* Side 0 goes to `low`, and side 1 to `high`. */
GS_INLINE void load_expanded(const decoder *d, half_pair at, packed_quads *to) {
    if (d->looks_up) {
        decode_half_run(d, d->looks_up, at.header, 2 * at.pair, at.half, to->low);
        decode_half_run(d, d->looks_up, at.header, 2 * at.pair + 1, at.half, to->high);
        return;
    }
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
