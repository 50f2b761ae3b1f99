/* The decoders of Q2_K to Q6_K: blocks of 256, whose groups' scales are small multiples of the block's. */
#pragma once

#include "cpu/decoders/decoder.h"

/* Q2_K, Q3_K and Q6_K have a field of [2][32] bytes, in which byte [h][i] holds two bits of value i for each of runs 4h
 * to 4h + 3. It is read with the header. Their pairs skip a run, so a pair's two sides lie a nibble apart. */

GS_INLINE void read_bit_pairs(lane_blocks blocks, size_t offset, block_header *header) {
    load_32_bytes(blocks, offset, header->shared);
    load_32_bytes(blocks, offset + 32, header->shared + QUADS);
}

GS_INLINE void take_bit_pairs(half_pair at, wide_bits to[HALF_QUADS]) {
    const wide_bits *words = at.header->shared + at.pair / 2 * QUADS + at.half * HALF_QUADS;
    GS_UNROLL
    for (int quad = 0; quad < HALF_QUADS; quad++) to[quad] = words[quad] >> at.pair % 2 * 2;
}

/* Q2_K */

static const decoder GS_Q2_K_DECODER = {
    GS_Q2_K, sizeof(gs_q2_k), .runs = SPAN_RUNS, .groups = 2, .has_bases = true, .pairs_skip_a_run = true,
};

GS_INLINE void read_header_GS_Q2_K(lane_blocks blocks, block_header *header) {
    excerpt end;
    load_excerpt(blocks, sizeof(gs_q2_k) - 16, &end);
    const wide_float d = f16_at(&end, offsetof(gs_q2_k, d)), dmin = f16_at(&end, offsetof(gs_q2_k, dmin));
    wide_bits packed[4];
    load_16_bytes(blocks, offsetof(gs_q2_k, packed), packed);
    GS_UNROLL
    for (int g = 0; g < 16; g++) {
        header->runs[g / 2].scale[g % 2] = d * wide_to_float(number_in(packed[g / 4], g % 4 * 8, 4));
        header->runs[g / 2].base[g % 2] = -dmin * wide_to_float(number_in(packed[g / 4], g % 4 * 8 + 4, 4));
    }
    read_bit_pairs(blocks, offsetof(gs_q2_k, low), header);
}

GS_INLINE void load_packed_GS_Q2_K(half_pair at, packed_quads *to) { take_bit_pairs(at, to->low); }

GS_INLINE wide_bits decode_quad_GS_Q2_K(const packed_quads *from, quad_place at) {
    return bit_field(from->low[at.quad], 4 * at.side, 2, 0);
}

/* Q3_K */

static const decoder GS_Q3_K_DECODER = {
    GS_Q3_K, sizeof(gs_q3_k), .runs = SPAN_RUNS, .groups = 2, .zero = 4, .pairs_skip_a_run = true,
};

GS_INLINE void read_header_GS_Q3_K(lane_blocks blocks, block_header *header) {
    excerpt end, scales;
    load_excerpt(blocks, sizeof(gs_q3_k) - 16, &end);
    const wide_float d = f16_at(&end, offsetof(gs_q3_k, d));
    /* The twelve bytes are taken with the four before them, since the block ends too soon. */
    load_excerpt(blocks, offsetof(gs_q3_k, packed) - 4, &scales);
    const wide_bits *packed = scales.words + 1;
    GS_UNROLL
    for (int g = 0; g < 16; g++) {
        const wide_bits four = nibbles(packed[g % 8 / 4], g / 8) | bit_field(packed[2], g / 4 * 2, 2, 4);
        header->runs[g / 2].scale[g % 2] = d * wide_to_float(number_in(four, g % 4 * 8, 6) - 32);
    }
    read_bit_pairs(blocks, offsetof(gs_q3_k, low), header);
}

GS_INLINE void load_packed_GS_Q3_K(half_pair at, packed_quads *to) {
    const int first_run = at.pair + (at.pair & 2);
    load_16_bytes(at.blocks, offsetof(gs_q3_k, high) + 16 * at.half, to->high);
    GS_UNROLL
    for (int quad = 0; quad < HALF_QUADS; quad++) to->high[quad] >>= first_run;
    take_bit_pairs(at, to->low);
}

GS_INLINE wide_bits decode_quad_GS_Q3_K(const packed_quads *from, quad_place at) {
    return bit_field(from->low[at.quad], 4 * at.side, 2, 0) | bit_field(from->high[at.quad], 2 * at.side, 1, 2);
}

/* Q4_K, and Q5_K, which starts alike */

/* Group g's six-bit scale (field 0) or min (field 1). */
GS_INLINE wide_float six_bits(const wide_bits packed[3], int field, int g) {
    const wide_bits four = g < 4 ? packed[field] : nibbles(packed[2], field) | bit_field(packed[field], 6, 2, 4);
    return wide_to_float(number_in(four, g % 4 * 8, 6));
}

GS_INLINE void read_scales_and_mins(lane_blocks blocks, bool has_five_bits, block_header *header) {
    excerpt start;
    load_excerpt(blocks, 0, &start);
    const wide_float d = f16_at(&start, offsetof(gs_q4_k, d)), dmin = f16_at(&start, offsetof(gs_q4_k, dmin));
    const wide_bits *packed = start.words + offsetof(gs_q4_k, packed) / 4;
    GS_UNROLL
    for (int g = 0; g < SPAN_RUNS; g++) {
        header->runs[g].scale[0] = d * six_bits(packed, 0, g);
        header->runs[g].base[0] = -dmin * six_bits(packed, 1, g);
        if (has_five_bits) make_up_for_five_bit_zero(&header->runs[g]);
    }
}

static const decoder GS_Q4_K_DECODER = {GS_Q4_K, sizeof(gs_q4_k), .runs = SPAN_RUNS, .groups = 1, .has_bases = true};

GS_INLINE void read_header_GS_Q4_K(lane_blocks blocks, block_header *header) {
    read_scales_and_mins(blocks, false, header);
}

GS_INLINE void load_packed_GS_Q4_K(half_pair at, packed_quads *to) {
    load_16_bytes(at.blocks, offsetof(gs_q4_k, low) + 32 * at.pair + 16 * at.half, to->low);
}

GS_INLINE wide_bits decode_quad_GS_Q4_K(const packed_quads *from, quad_place at) {
    return nibbles(from->low[at.quad], at.side);
}

/* Q5_K */

static const decoder GS_Q5_K_DECODER = {
    GS_Q5_K, sizeof(gs_q5_k), .runs = SPAN_RUNS, .groups = 1, .zero = FIVE_BIT_ZERO, .has_bases = true,
};

GS_INLINE void read_header_GS_Q5_K(lane_blocks blocks, block_header *header) {
    read_scales_and_mins(blocks, true, header);
    load_32_bytes(blocks, offsetof(gs_q5_k, high), header->shared);
}

GS_INLINE void load_packed_GS_Q5_K(half_pair at, packed_quads *to) {
    load_16_bytes(at.blocks, offsetof(gs_q5_k, low) + 32 * at.pair + 16 * at.half, to->low);
    GS_UNROLL
    for (int quad = 0; quad < HALF_QUADS; quad++)
        to->high[quad] = at.header->shared[at.half * HALF_QUADS + quad] >> 2 * at.pair;
}

GS_INLINE wide_bits decode_quad_GS_Q5_K(const packed_quads *from, quad_place at) {
    return nibbles(from->low[at.quad], at.side) | bit_field(from->high[at.quad], at.side, 1, 4);
}

/* Q6_K */

static const decoder GS_Q6_K_DECODER = {
    GS_Q6_K, sizeof(gs_q6_k), .runs = SPAN_RUNS, .groups = 2, .zero = 32, .pairs_skip_a_run = true,
};

GS_INLINE void read_header_GS_Q6_K(lane_blocks blocks, block_header *header) {
    excerpt end;
    load_excerpt(blocks, sizeof(gs_q6_k) - 16, &end);
    const wide_float d = f16_at(&end, offsetof(gs_q6_k, d));
    wide_bits scales[4];
    load_16_bytes(blocks, offsetof(gs_q6_k, scales), scales);
    GS_UNROLL
    for (int g = 0; g < 16; g++) {
        const wide_int with_sign = (wide_int)(scales[g / 4] << (24 - g % 4 * 8)) >> 24;
        header->runs[g / 2].scale[g % 2] = d * wide_to_float(with_sign);
    }
    read_bit_pairs(blocks, offsetof(gs_q6_k, high), header);
}

GS_INLINE void load_packed_GS_Q6_K(half_pair at, packed_quads *to) {
    load_16_bytes(at.blocks, offsetof(gs_q6_k, low) + 32 * at.pair + 16 * at.half, to->low);
    take_bit_pairs(at, to->high);
}

GS_INLINE wide_bits decode_quad_GS_Q6_K(const packed_quads *from, quad_place at) {
    return nibbles(from->low[at.quad], at.side) | bit_field(from->high[at.quad], 4 * at.side, 2, 4);
}
