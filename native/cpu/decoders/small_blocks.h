/* The decoders of Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0: one run and one scale in a block. */
#pragma once

#include "cpu/decoders/decoder.h"

/* Sixteen bytes hold a run, with its first half in their low nibbles. So one load serves both halves. */
GS_INLINE void load_run_of_nibbles(half_pair at, size_t offset, wide_bits words[HALF_QUADS]) {
    if (at.half == 0) load_16_bytes(at.blocks, offset, words);
}

/* The bits under the mask trade places with those that lie `distance` above them. */
GS_INLINE wide_bits swap_bits(wide_bits v, uint32_t mask, int distance) {
    const wide_bits differing = (v ^ v >> distance) & mask;
    return v ^ differing ^ differing << distance;
}

/* Moves a bit of value i from bit i into byte i % 4. There quad q has it at bit q % 2 * 4 + q / 2. */
GS_INLINE wide_bits spread_by_quad(wide_bits in_order) {
    return swap_bits(swap_bits(in_order, 0xcccc, 14), 0xaa00aa, 7);
}

/* From nibbles in `low`, and the spread fifth bits in high[0]. */
GS_INLINE wide_bits five_bit_quad(const packed_quads *from, quad_place at) {
    const int quad = at.half * HALF_QUADS + at.quad;
    return nibbles(from->low[at.quad], at.half) | bit_field(from->high[0], quad % 2 * 4 + quad / 2, 1, 4);
}

/* Q4_0 */

static const decoder GS_Q4_0_DECODER = {GS_Q4_0, sizeof(gs_q4_0), .runs = 1, .groups = 1, .zero = 8};

GS_INLINE void read_header_GS_Q4_0(lane_blocks blocks, block_header *header) {
    excerpt start;
    load_excerpt(blocks, 0, &start);
    header->runs[0].scale[0] = f16_at(&start, offsetof(gs_q4_0, d));
}

GS_INLINE void load_packed_GS_Q4_0(half_pair at, packed_quads *to) {
    load_run_of_nibbles(at, offsetof(gs_q4_0, low), to->low);
}

GS_INLINE wide_bits decode_quad_GS_Q4_0(const packed_quads *from, quad_place at) {
    return nibbles(from->low[at.quad], at.half);
}

/* Q4_1 */

static const decoder GS_Q4_1_DECODER = {GS_Q4_1, sizeof(gs_q4_1), .runs = 1, .groups = 1, .has_bases = true};

GS_INLINE void read_header_GS_Q4_1(lane_blocks blocks, block_header *header) {
    excerpt start;
    load_excerpt(blocks, 0, &start);
    header->runs[0].scale[0] = f16_at(&start, offsetof(gs_q4_1, d));
    header->runs[0].base[0] = f16_at(&start, offsetof(gs_q4_1, base));
}

GS_INLINE void load_packed_GS_Q4_1(half_pair at, packed_quads *to) {
    load_run_of_nibbles(at, offsetof(gs_q4_1, low), to->low);
}

GS_INLINE wide_bits decode_quad_GS_Q4_1(const packed_quads *from, quad_place at) {
    return nibbles(from->low[at.quad], at.half);
}

/* Q5_0 */

static const decoder GS_Q5_0_DECODER = {GS_Q5_0, sizeof(gs_q5_0), .runs = 1, .groups = 1, .zero = 16};

GS_INLINE void read_header_GS_Q5_0(lane_blocks blocks, block_header *header) {
    excerpt start;
    load_excerpt(blocks, 0, &start);
    header->runs[0].scale[0] = f16_at(&start, offsetof(gs_q5_0, d));
    const size_t high = offsetof(gs_q5_0, high); /* it lies across two words */
    header->shared[0] = spread_by_quad(bytes_at(&start, high) | bytes_at(&start, high + 2) << 16);
}

GS_INLINE void load_packed_GS_Q5_0(half_pair at, packed_quads *to) {
    load_run_of_nibbles(at, offsetof(gs_q5_0, low), to->low);
    to->high[0] = at.header->shared[0];
}

GS_INLINE wide_bits decode_quad_GS_Q5_0(const packed_quads *from, quad_place at) { return five_bit_quad(from, at); }

/* Q5_1 */

static const decoder GS_Q5_1_DECODER = {
    GS_Q5_1, sizeof(gs_q5_1), .runs = 1, .groups = 1, .zero = FIVE_BIT_ZERO, .has_bases = true,
};

GS_INLINE void read_header_GS_Q5_1(lane_blocks blocks, block_header *header) {
    excerpt start;
    load_excerpt(blocks, 0, &start);
    header->runs[0].scale[0] = f16_at(&start, offsetof(gs_q5_1, d));
    header->runs[0].base[0] = f16_at(&start, offsetof(gs_q5_1, base));
    make_up_for_five_bit_zero(&header->runs[0]);
    header->shared[0] = spread_by_quad(bytes_at(&start, offsetof(gs_q5_1, high)));
}

GS_INLINE void load_packed_GS_Q5_1(half_pair at, packed_quads *to) {
    load_run_of_nibbles(at, offsetof(gs_q5_1, low), to->low);
    to->high[0] = at.header->shared[0];
}

GS_INLINE wide_bits decode_quad_GS_Q5_1(const packed_quads *from, quad_place at) { return five_bit_quad(from, at); }

/* Q8_0 */

static const decoder GS_Q8_0_DECODER = {
    GS_Q8_0, sizeof(gs_q8_0), .runs = 1, .groups = 1, .whole_bytes = true, .zero = BYTE_ZERO,
};

GS_INLINE void read_header_GS_Q8_0(lane_blocks blocks, block_header *header) {
    excerpt start;
    load_excerpt(blocks, 0, &start);
    header->runs[0].scale[0] = f16_at(&start, offsetof(gs_q8_0, d));
}

GS_INLINE void load_packed_GS_Q8_0(half_pair at, packed_quads *to) {
    load_16_bytes(at.blocks, offsetof(gs_q8_0, codes) + 16 * at.half, to->low);
}

GS_INLINE wide_bits decode_quad_GS_Q8_0(const packed_quads *from, quad_place at) {
    return codes_of_bytes(from->low[at.quad]);
}
