/* The decoders of MXFP4 and NVFP4, whose nibbles are small floats. */
#pragma once

#include "cpu/decoders/small_blocks.h"

/* MXFP4: a run laid out as Q4_0's, and a power of two for a scale. */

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

/* NVFP4: two runs in a block. As whole bytes they share the panel kernel of the types that are expanded by 16. */

static const decoder GS_NVFP4_DECODER = {
    GS_NVFP4, sizeof(gs_nvfp4), .runs = 2, .groups = 2, .whole_bytes = true, .zero = BYTE_ZERO,
};

/* Seven bits, moved up by seven, are an F16 of 2^-8 times their value. */
GS_INLINE void read_header_GS_NVFP4(lane_blocks blocks, block_header *header) {
    excerpt start;
    load_excerpt(blocks, 0, &start);
    GS_UNROLL
    for (int g = 0; g < 4; g++) {
        const wide_int byte = number_in(start.words[0], 8 * g, 8);
        const wide_int size = byte & (byte != GS_NVFP4_NAN) & 127;
        header->runs[g / 2].scale[g % 2] = wide_low_halves((wide_bits)size << 7) * 128;
    }
}

/* Side 0 goes to `low`, and side 1 to `high`. */
GS_INLINE void load_packed_GS_NVFP4(half_pair at, packed_quads *to) {
    load_run_of_nibbles(at, offsetof(gs_nvfp4, low), to->low);
    load_run_of_nibbles(at, offsetof(gs_nvfp4, low) + 16, to->high);
}

GS_INLINE wide_bits decode_quad_GS_NVFP4(const packed_quads *from, quad_place at) {
    const wide_bits word = (at.side ? from->high : from->low)[2 * at.half + at.quad % 2];
    return codes_from_table(GS_FP4_SIZES, GS_NEGATED_FP4_SIZES, nibbles(word, at.quad / 2));
}
