/* What a weight type's decoder gives the kernels, and the tools for writing one.
 *
 * A lane is a row's block, so decoding is the same arithmetic on words for every instruction set. Every type comes out
 * as byte codes, with a scale and perhaps a base for each group of 16 or 32:
 *     value = scale * (code - zero) + base
 *
 * For a type T of GS_EACH_SCALAR_TYPE, a decoder is these four, of which decode.h selects a type's by name:
 *     T_DECODER       the constants of `decoder`
 *     read_header_T   once for a block: its scales and bases, and any bits that several pairs of runs share
 *     load_packed_T   for half 0 and then half 1 of each pair: the words that hold its codes
 *     decode_quad_T   four codes out of those words, one to a byte
 * The other types share the decoders of expanded.h. */
#pragma once

#include <stddef.h>

#include "cpu/simd/wide.h"
#include "cpu/spans.h"
#include "format/blocks.h"

/* A quad is four codes. The runs of a block of 256 are decoded in pairs, since two mostly share their bytes. A block of
 * 32 is a pair with only side 0. */
enum { QUADS = RUN / 4, HALF_QUADS = QUADS / 2 };

/* VNNI takes its codes unsigned, so there signed bytes have 128 added. */
enum { BYTE_ZERO = HAS_VNNI ? 128 : 0 };

typedef struct {
    int id;          /* its type, unless several share it */
    int block_bytes; /* of the largest of those */
    int runs;        /* in a block: 1, 2 or SPAN_RUNS */
    int groups;      /* in a run: 1 or 2 */
    /* Codes are whole bytes, with BYTE_ZERO as their zero, or else narrow: unsigned and of up to 6 bits. Narrow ones
     * add up in int16, half a group to a sum, so |code - zero| may reach 16 in a group of 32 and 32 in one of 16:
     * 16 * 16 * 127 < 32768. */
    bool whole_bytes;
    int zero;
    int largest_activation; /* if the sums need it to be below 127 */
    bool has_bases;
    bool pairs_skip_a_run; /* the pairs are runs 0 and 2, 1 and 3, and so on, in place of 0 and 1, 2 and 3 */
    gs_type looks_up;      /* a codebook type that a shared decoder decodes in place of expand.c, or 0 */
} decoder;

/* WIDE_LANES blocks. */
typedef struct {
    const uint8_t *first;
    size_t stride;
} lane_blocks;

typedef struct {
    wide_float scale[2], base[2]; /* of each group */
} run_scales;

/* What is decoded ahead of the codes, so that the loop over those stays short. */
typedef struct {
    run_scales runs[SPAN_RUNS];
    wide_bits shared[SPAN_RUNS * (QUADS + 1)]; /* the decoder's own */
} block_header;

/* Sixteen values of each run of a pair. */
typedef struct {
    lane_blocks blocks;
    const block_header *header;
    int pair, half;
} half_pair;

/* The decoder's own. Half 1 finds what half 0 left here. */
typedef struct {
    wide_bits low[HALF_QUADS], high[HALF_QUADS];
} packed_quads;

/* One of the quads of a half_pair. */
typedef struct {
    int side, half, quad; /* the quad counts from the start of its half */
} quad_place;

/* Reading blocks. Offsets count bytes from a block's start, and no load may leave the block. */

GS_INLINE void load_16_bytes(lane_blocks blocks, size_t offset, wide_bits words[4]) {
    load_words(blocks.first + offset, blocks.stride, words);
}

GS_INLINE void load_32_bytes(lane_blocks blocks, size_t offset, wide_bits words[8]) {
    load_16_bytes(blocks, offset, words);
    load_16_bytes(blocks, offset + 16, words + 4);
}

/* Loads the words from byte `first` to byte `end`. The last load goes back over the one before, to stay inside. */
GS_INLINE void load_all_words(lane_blocks blocks, int first, int end, wide_bits *words) {
    GS_UNROLL
    for (int at = 0; at < end - first; at += 16) {
        const int inside = GS_MIN(at, end - first - 16);
        load_16_bytes(blocks, first + inside, words + inside / 4);
    }
}

/* Sixteen bytes of each block, from which its small fields are picked. */
typedef struct {
    size_t start;
    wide_bits words[4];
} excerpt;

GS_INLINE void load_excerpt(lane_blocks blocks, size_t start, excerpt *to) {
    to->start = start;
    load_16_bytes(blocks, start, to->words);
}

/* The bytes from `offset` to the end of the word that it lies in. */
GS_INLINE wide_bits bytes_at(const excerpt *from, size_t offset) {
    const size_t at = offset - from->start;
    return from->words[at / 4] >> at % 4 * 8;
}

GS_INLINE wide_float f16_at(const excerpt *from, size_t offset) { return wide_low_halves(bytes_at(from, offset)); }

/* Arithmetic on bits */

/* `count` bits from bit `from` of each byte, moved to bit `to`. */
GS_INLINE wide_bits bit_field(wide_bits v, int from, int count, int to) {
    const wide_bits moved = from > to ? v >> (from - to) : v << (to - from);
    return moved & (((1u << count) - 1) << to) * 0x01010101;
}

/* The low (0) or the high (1) nibble of each byte. */
GS_INLINE wide_bits nibbles(wide_bits v, int which) { return bit_field(v, 4 * which, 4, 0); }

/* The number in `count` bits from bit `from` of each word. */
GS_INLINE wide_int number_in(wide_bits v, int from, int count) { return (wide_int)(v >> from & ((1u << count) - 1)); }

/* Whole-byte codes from signed bytes. */
GS_INLINE wide_bits codes_of_bytes(wide_bits bytes) { return bytes ^ BYTE_ZERO * 0x01010101u; }

/* Whole-byte codes from a table of 16 signed bytes, in two words. */
GS_INLINE wide_bits codes_from_table(uint64_t low, uint64_t high, wide_bits indices) {
    const uint64_t zeros = BYTE_ZERO * UINT64_C(0x0101010101010101);
    return wide_look_up(low ^ zeros, high ^ zeros, indices);
}

/* Five-bit codes are too large for the sums in int16 unless they have a zero. A type without one of its own takes this
 * one, and its bases make up for it. */
enum { FIVE_BIT_ZERO = 16 };

GS_INLINE void make_up_for_five_bit_zero(run_scales *run) { run->base[0] += run->scale[0] * (float)FIVE_BIT_ZERO; }
