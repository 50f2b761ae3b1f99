/* The decoders of IQ4_NL and IQ4_XS: runs laid out as Q4_0's, whose nibbles pick from a table of levels. */
#pragma once

#include "cpu/decoders/small_blocks.h"

GS_INLINE wide_bits iq4_levels(wide_bits indices) { return codes_from_table(GS_LOW_LEVELS, GS_HIGH_LEVELS, indices); }

/* IQ4_NL, whose block is Q4_0's */

static const decoder GS_IQ4_NL_DECODER = {
    GS_IQ4_NL, sizeof(gs_q4_0), .runs = 1, .groups = 1, .whole_bytes = true, .zero = BYTE_ZERO,
};

GS_INLINE void read_header_GS_IQ4_NL(lane_blocks blocks, block_header *header) { read_header_GS_Q4_0(blocks, header); }

GS_INLINE void load_packed_GS_IQ4_NL(half_pair at, packed_quads *to) { load_packed_GS_Q4_0(at, to); }

GS_INLINE wide_bits decode_quad_GS_IQ4_NL(const packed_quads *from, quad_place at) {
    return iq4_levels(decode_quad_GS_Q4_0(from, at));
}

/* IQ4_XS */

static const decoder GS_IQ4_XS_DECODER = {
    GS_IQ4_XS, sizeof(gs_iq4_xs), .runs = SPAN_RUNS, .groups = 1, .whole_bytes = true, .zero = BYTE_ZERO,
};

GS_INLINE void read_header_GS_IQ4_XS(lane_blocks blocks, block_header *header) {
    excerpt start;
    load_excerpt(blocks, 0, &start);
    const wide_float d = f16_at(&start, offsetof(gs_iq4_xs, d));
    const wide_bits low = bytes_at(&start, offsetof(gs_iq4_xs, nibbles));
    const wide_bits high = bytes_at(&start, offsetof(gs_iq4_xs, d)); /* `pairs` follows, from bit 16 on */
    GS_UNROLL
    for (int g = 0; g < SPAN_RUNS; g++) {
        const wide_bits top_two = high >> (16 + 2 * g - 4) & 0x30;
        const wide_int multiple = number_in(low, 4 * g, 4) | (wide_int)top_two;
        header->runs[g].scale[0] = d * wide_to_float(multiple - 32);
    }
}

/* Side 0 goes to `low`, and side 1 to `high`. */
GS_INLINE void load_packed_GS_IQ4_XS(half_pair at, packed_quads *to) {
    load_run_of_nibbles(at, offsetof(gs_iq4_xs, low) + 32 * at.pair + 16, to->high);
    load_run_of_nibbles(at, offsetof(gs_iq4_xs, low) + 32 * at.pair, to->low);
}

GS_INLINE wide_bits decode_quad_GS_IQ4_XS(const packed_quads *from, quad_place at) {
    return iq4_levels(nibbles(at.side ? from->high[at.quad] : from->low[at.quad], at.half));
}
