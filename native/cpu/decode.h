/* Reads weights from their blocks into vectors. With a constant type, each function folds to a few instructions.
 *
 * A lane is a row's block, so decoding is the same arithmetic on words for every instruction set. */
#pragma once

#include <stddef.h>

#include "cpu/simd/wide.h"
#include "format/blocks.h"

/* A quad is four codes, a run is 32, and a span is 256, or what is left at the end of a row. */
enum { RUN = 32, QUADS = RUN / 4, SPAN_RUNS = 8, SPAN = RUN * SPAN_RUNS };
enum { LARGEST_SPAN_BYTES = SPAN_RUNS * sizeof(gs_q8_0), CACHE_LINE = 64 };

/* For switch statements: `GS_EACH_QUANTIZED_TYPE(SPECIALIZE)` runs the file's CALL(type) with a constant type. */
#define SPECIALIZE(type)                                                                                               \
    case type: CALL(type); break;

GS_INLINE int runs_per_block(gs_type type) { return gs_layout_of(type).values / RUN; }
GS_INLINE bool has_bytes(gs_type type) { return type == GS_Q8_0 || gs_layout_of(type).has_table; }
GS_INLINE int groups_per_run(gs_type type) { return RUN / gs_layout_of(type).group; }

/* What the kernels take off every code. Five-bit codes need that to fit 16 products in int16 (16 * 16 * 127 < 32768),
 * so the types that have no zero of their own get one, and their mins make up for it. VNNI needs bytes unsigned. */
GS_INLINE int kernel_zero(gs_type type) {
    return HAS_VNNI && has_bytes(type) ? 128 : gs_layout_of(type).bits == 5 ? 16 : gs_layout_of(type).zero;
}

/* WIDE_LANES blocks. */
typedef struct {
    const uint8_t *first;
    size_t stride;
} lane_blocks;

/* At the end of a matrix only `count` rows have `bytes` to read. They are then copied, with zeros for the others. */
GS_INLINE lane_blocks blocks_at(const uint8_t *first, size_t stride, int count, size_t bytes, uint8_t *padded) {
    if (__builtin_expect(count >= WIDE_LANES, true)) return (lane_blocks){first, stride};
    memset(padded, 0, WIDE_LANES * bytes);
    GS_LOOP
    for (int i = 0; i < count; i++) memcpy(padded + i * bytes, first + i * stride, bytes);
    return (lane_blocks){padded, bytes};
}

/* value = scale[group] * (code - kernel_zero) + base[group] */
typedef struct {
    wide_float scale[2], base[2];
} run_scales;

/* What is decoded ahead of the codes, so that the loop over those stays short. */
typedef struct {
    run_scales runs[SPAN_RUNS];
    wide_bits high[2 * QUADS]; /* the codes' bits past the fourth, or in Q2_K and Q3_K their first two */
} block_heads;

GS_INLINE void load_32_bytes(lane_blocks b, size_t offset, wide_bits words[QUADS]) {
    load_words(b.first + offset, b.stride, words);
    load_words(b.first + offset + 16, b.stride, words + 4);
}

/* `count` bits from bit `from` of each byte, moved to bit `to`. */
GS_INLINE wide_bits bit_field(wide_bits v, int from, int count, int to) {
    return (from > to ? v >> (from - to) : v << (to - from)) & (((1u << count) - 1) << to) * 0x01010101;
}

/* The bits under the mask trade places with those that lie `distance` above them. */
GS_INLINE wide_bits swap_bits(wide_bits v, uint32_t mask, int distance) {
    const wide_bits differing = (v ^ v >> distance) & mask;
    return v ^ differing ^ differing << distance;
}

/* The six-bit scale (field 0) or min (field 1) of a group. */
GS_INLINE wide_float six_bits(const wide_bits head[4], int field, int group) {
    const wide_bits early = head[1 + field];
    const wide_bits four = group < 4 ? early : bit_field(head[3], 4 * field, 4, 0) | bit_field(early, 6, 2, 4);
    return wide_to_float((wide_int)(four >> group % 4 * 8 & 63));
}

/* Group g's multiple of d (field 0) or of dmin (field 1), from the 16 bytes that hold them. */
GS_INLINE wide_float multiple_of(gs_type type, const wide_bits words[4], int field, int g) {
    wide_bits low, high;
    switch (type) {
    case GS_Q2_K: return wide_to_float((wide_int)(words[g / 4] >> (g % 4 * 8 + 4 * field) & 15));
    case GS_Q6_K: return wide_to_float((wide_int)(words[g / 4] << (24 - g % 4 * 8)) >> 24);
    case GS_Q3_K:
        low = bit_field(words[1 + g % 8 / 4], g / 8 * 4, 4, 0), high = bit_field(words[3], g / 4 * 2, 2, 4);
        return wide_to_float((wide_int)((low | high) >> g % 4 * 8 & 63) - 32);
    case GS_IQ4_XS:
        low = words[1] >> 4 * g & 15, high = words[0] >> (12 + 2 * g) & 48;
        return wide_to_float((wide_int)(low | high) - 32);
    default: return six_bits(words, field, g);
    }
}

GS_INLINE void decode_heads(gs_type type, lane_blocks b, block_heads *heads) {
    const gs_layout layout = gs_layout_of(type);
    const bool d_is_last = layout.group == 16;
    wide_bits head[4], *high = heads->high;
    load_words(b.first + (d_is_last ? layout.bytes - 16 : 0), b.stride, head);
    const wide_bits both = d_is_last ? head[3] >> 16 * !layout.has_mins : head[0];
    const wide_float d = wide_low_halves(both), second = wide_low_halves(both >> 16);
    /* Q3_K's twelve bytes are taken with the four before them, since the block ends too soon. */
    const size_t scales_at = type == GS_Q6_K   ? offsetof(gs_q6_k, scales)
                             : type == GS_Q3_K ? offsetof(gs_q3_k, packed) - 4
                                               : 0;
    if (d_is_last) load_words(b.first + scales_at, b.stride, head);
    GS_UNROLL
    for (int i = 0; i < runs_per_block(type) * groups_per_run(type); i++) {
        run_scales *s = &heads->runs[i / groups_per_run(type)];
        const int g = i % groups_per_run(type);
        s->scale[g] = layout.values == RUN ? d : d * multiple_of(type, head, 0, i);
        if (layout.has_mins) s->base[g] = layout.values == RUN ? second : -second * multiple_of(type, head, 1, i);
        if (layout.has_mins && kernel_zero(type)) s->base[g] += s->scale[g] * (float)kernel_zero(type);
    }
    if (d_is_last) {
        const size_t at = type == GS_Q6_K   ? offsetof(gs_q6_k, high)
                          : type == GS_Q3_K ? offsetof(gs_q3_k, low)
                                            : offsetof(gs_q2_k, low);
        load_32_bytes(b, at, high);
        load_32_bytes(b, at + 32, high + QUADS);
    } else if (type == GS_Q5_K) {
        load_32_bytes(b, offsetof(gs_q5_k, high), high);
    } else if (layout.bits == 5) {
        /* The swaps move value i's bit into byte i % 4, at a place that depends only on its quad. */
        const wide_bits in_order = layout.has_mins ? head[1] : head[0] >> 16 | head[1] << 16;
        *high = swap_bits(swap_bits(in_order, 0xcccc, 14), 0xaa00aa, 7);
    }
}

/* A block of 256 has four pairs of runs, mostly in the low and the high nibbles of the same bytes. */
GS_INLINE int pairs_per_block(gs_type type) { return GS_CEIL_DIV(runs_per_block(type), 2); }
GS_INLINE int runs_per_pair(gs_type type) { return GS_MIN(runs_per_block(type), 2); }
GS_INLINE int run_of(gs_type type, int pair, int side) {
    return groups_per_run(type) == 2 ? pair + (pair & 2) + 2 * side : 2 * pair + side;
}

/* Quads 4 * half to 4 * half + 3 of both runs of a pair, before they are masked. */
typedef struct {
    wide_bits low[4], high[4];
} packed_quads;

GS_INLINE void load_half(gs_type type, lane_blocks b, const wide_bits *high, int pair, int half, packed_quads *to) {
    const gs_layout layout = gs_layout_of(type);
    const int start = layout.group == 16 ? 0 : layout.bytes - layout.values / (type == GS_Q8_0 ? 1 : 2);
    const bool is_one_load = layout.bits < 8 && (layout.values == RUN || layout.has_table); /* for both halves */
    if (type == GS_IQ4_XS && !half) load_words(b.first + start + pair * 32 + 16, b.stride, to->high);
    if (type != GS_Q2_K && !(half && is_one_load))
        load_words(b.first + start + (type == GS_Q3_K ? 0 : pair * 32) + half * 16, b.stride, to->low);
    GS_UNROLL
    for (int i = 0; i < 4; i++) {
        if (type == GS_Q3_K) to->low[i] >>= run_of(type, pair, 0);
        if (layout.group == 16) to->high[i] = high[pair / 2 * QUADS + 4 * half + i] >> pair % 2 * 2;
        else if (type == GS_Q5_K) to->high[i] = high[4 * half + i] >> 2 * pair;
        else if (layout.bits == 5) to->high[i] = *high;
    }
}

GS_INLINE wide_bits decode_quad(gs_type type, const packed_quads *from, int side, int q) {
    if (type == GS_Q2_K) return bit_field(from->high[q % 4], 4 * side, 2, 0);
    const wide_bits low = (type == GS_IQ4_XS && side ? from->high : from->low)[q % 4];
    const uint64_t unsigning = kernel_zero(type) * UINT64_C(0x0101010101010101);
    if (type == GS_Q8_0) return low ^ (uint32_t)unsigning;
    if (type == GS_Q3_K) return bit_field(from->high[q % 4], 4 * side, 2, 0) | bit_field(low, 2 * side, 1, 2);
    if (gs_layout_of(type).has_table)
        return wide_look_up(GS_LOW_LEVELS ^ unsigning, GS_HIGH_LEVELS ^ unsigning, bit_field(low, q / 4 * 4, 4, 0));
    const wide_bits nibbles = bit_field(low, 4 * (runs_per_block(type) > 1 ? side : q / 4), 4, 0);
    if (type == GS_Q6_K) return nibbles | bit_field(from->high[q % 4], 4 * side, 2, 4);
    if (type == GS_Q5_K) return nibbles | bit_field(from->high[q % 4], side, 1, 4);
    return gs_layout_of(type).bits == 5 ? nibbles | bit_field(from->high[q % 4], q % 2 * 4 + q / 2, 1, 4) : nibbles;
}

/* LANES values of a float type, from value `at` on. */
GS_INLINE vfloat decode_floats(gs_type type, const void *values, size_t at) {
    if (type == GS_F32) return load((const float *)values + at);
    const uint16_t *shorts = (const uint16_t *)values + at;
    return type == GS_F16 ? load_halves(shorts) : (vfloat)shift_left(widen_shorts(shorts), 16);
}

/* The same at the end of an array: only `count` are read, and zeros follow. */
GS_INLINE vfloat decode_some_floats(gs_type type, const void *values, size_t at, int count) {
    if (count >= LANES) return decode_floats(type, values, at);
    float padded[LANES] = {0};
    memcpy(padded, (const uint8_t *)values + gs_bytes_of(type, at), gs_bytes_of(type, count));
    return decode_floats(type, padded, 0);
}

GS_INLINE vfloat load_some(const float *from, int count) { return decode_some_floats(GS_F32, from, 0, count); }

GS_INLINE void store_some(float *to, vfloat v, int count) {
    if (count >= LANES) store(to, v);
    else memcpy(to, &(vfloat[]){v}, count * sizeof *to);
}
