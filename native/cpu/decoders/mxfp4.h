/* The decoder of MXFP4: a run laid out as Q4_0's, whose nibbles are small floats, and a power of two for a scale. */
#pragma once

#include "cpu/decoders/small_blocks.h"

/* The levels lie within 12 of 0, so with that zero they are narrow codes, and add up in int16. */
static const decoder GS_MXFP4_DECODER = {
    GS_MXFP4, sizeof(gs_mxfp4), .runs = 1, .groups = 1, .zero = GS_LARGEST_FP4_LEVEL,
};

/* The two subnormal scales become 0. Quantizers give them to blocks of zeros, and a product with one is slow. */
GS_INLINE void read_header_GS_MXFP4(lane_blocks blocks, block_header *header) {
    excerpt start;
    load_excerpt(blocks, 0, &start);
    const wide_int exponent = number_in(bytes_at(&start, offsetof(gs_mxfp4, exponent)), 0, 8);
    header->runs[0].scale[0] = (wide_float)((wide_bits)((exponent - 1) & (exponent > 0)) << 23);
}

GS_INLINE void load_packed_GS_MXFP4(half_pair at, packed_quads *to) {
    load_run_of_nibbles(at, offsetof(gs_mxfp4, low), to->low);
}

GS_INLINE wide_bits decode_quad_GS_MXFP4(const packed_quads *from, quad_place at) {
    const uint64_t zeros = GS_LARGEST_FP4_LEVEL * UINT64_C(0x0101010101010101);
    return wide_look_up(zeros + GS_FP4_SIZES, zeros - GS_FP4_SIZES, nibbles(from->low[at.quad], at.half));
}
