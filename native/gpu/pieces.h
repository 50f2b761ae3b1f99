/* Reads weights from their blocks, a piece of a row at a time: all that the GPU kernels know about a type. */
#pragma once

#include "format/codebooks.h"
#include "gpu/groups.h"

namespace gpu {

/* Of a quantized type. A weight is scale * code + offset. An activation is scale * code, and `offset` is their sum. */
struct alignas(8) Codes {
    static constexpr int VALUES = 16;
    uint32_t words[4];
    float scale, offset;
};

struct alignas(16) Floats {
    static constexpr int VALUES = 4;
    float values[VALUES];
};

GS_DEVICE float add_dot(const Codes &weights, const Codes &activations, float sum) {
    int dot = 0;
    GS_UNROLL
    for (int i = 0; i < 4; i++) dot = dot4(weights.words[i], activations.words[i], dot);
    return fma((float)dot, weights.scale * activations.scale, fma(weights.offset, activations.offset, sum));
}

GS_DEVICE float add_dot(const Floats &weights, const Floats &activations, float sum) {
    GS_UNROLL
    for (int i = 0; i < Floats::VALUES; i++) sum = fma(weights.values[i], activations.values[i], sum);
    return sum;
}

GS_DEVICE float value_of(const Codes &piece, int i) {
    return piece.scale * (float)(int8_t)(piece.words[i / 4] >> i % 4 * 8) + piece.offset;
}

GS_DEVICE float value_of(const Floats &piece, int i) { return piece.values[i]; }

/* A device faults on a load that is not aligned, and blocks of 18, 22, 34, 110 or 210 bytes align only to two. */
template <class Block> GS_DEVICE uint32_t load_word(const Block &, const void *bytes) {
    if (sizeof(Block) % 4 == 0) return *(const uint32_t *)bytes;
    return ((const uint16_t *)bytes)[0] | (uint32_t)((const uint16_t *)bytes)[1] << 16;
}

/* Adds `count` bits from bit `from` of each of 16 bytes to the codes, at bit `to`. */
template <class Block>
GS_DEVICE void add_bits(Codes &piece, const Block &block, const void *bytes, int from, int count, int to = 0) {
    GS_UNROLL
    for (int i = 0; i < 4; i++)
        piece.words[i] |= (load_word(block, (const uint8_t *)bytes + 4 * i) >> from & ((1u << count) - 1) * 0x01010101)
                          << to;
}

GS_DEVICE void look_up_levels(Codes &piece) {
    GS_UNROLL
    for (int i = 0; i < 4; i++) {
        uint32_t levels = 0;
        GS_UNROLL
        for (int at = 0; at < 32; at += 8) levels |= (uint32_t)(uint8_t)gs_table_level(piece.words[i] >> at & 15) << at;
        piece.words[i] = levels;
    }
}

template <gs_type TYPE, class Block> GS_DEVICE Codes decode_32(const uint8_t *row, int index) {
    const Block &block = ((const Block *)row)[index / 2];
    const int half = index % 2;
    Codes piece = {{}, from_half(block.d), 0};
    if constexpr (TYPE == GS_Q8_0) add_bits(piece, block, block.codes + 16 * half, 0, 8);
    else add_bits(piece, block, block.low, 4 * half, 4);
    if constexpr (TYPE == GS_Q5_0 || TYPE == GS_Q5_1) {
        const uint32_t fifths = load_word(block, block.high) >> 16 * half;
        GS_UNROLL /* the product puts four neighbouring bits into a byte each */
        for (int i = 0; i < 4; i++) piece.words[i] |= ((fifths >> 4 * i & 15) * 0x00204081 & 0x01010101) << 4;
    }
    if constexpr (TYPE == GS_IQ4_NL) look_up_levels(piece);
    if constexpr (TYPE == GS_Q4_1 || TYPE == GS_Q5_1) piece.offset = from_half(block.base);
    else piece.offset = -piece.scale * (float)gs_layout_of(TYPE).zero;
    return piece;
}

template <gs_type TYPE, class Block> GS_DEVICE Codes decode_8x32(const uint8_t *row, int index) {
    const Block &block = ((const Block *)row)[index / 16];
    const int group = index % 16 / 2, at = index % 2 * 16;
    const uint8_t *packed = block.packed + group % 4;
    const int scale = group < 4 ? packed[0] & 63 : (packed[8] & 15) | packed[0] >> 6 << 4;
    const int minimum = group < 4 ? packed[4] & 63 : packed[8] >> 4 | packed[4] >> 6 << 4;
    Codes piece = {{}, from_half(block.d) * (float)scale, -from_half(block.dmin) * (float)minimum};
    add_bits(piece, block, block.low[group / 2] + at, group % 2 * 4, 4);
    if constexpr (TYPE == GS_Q5_K) add_bits(piece, block, block.high + at, group, 1, 4);
    return piece;
}

GS_DEVICE Codes decode_q6_k(const uint8_t *row, int index) {
    const gs_q6_k &block = ((const gs_q6_k *)row)[index / 16];
    const int half = index % 16 / 8, run = index % 8 / 2, at = index % 2 * 16;
    const float scale = from_half(block.d) * (float)block.scales[index % 16];
    Codes piece = {{}, scale, -scale * (float)gs_layout_of(GS_Q6_K).zero};
    add_bits(piece, block, block.low[half][run % 2] + at, run / 2 * 4, 4);
    add_bits(piece, block, block.high[half] + at, run * 2, 2, 4);
    return piece;
}

GS_DEVICE Codes decode_q2_k(const uint8_t *row, int index) {
    const gs_q2_k &block = ((const gs_q2_k *)row)[index / 16];
    const int run = index % 16 / 2, both = block.packed[index % 16];
    Codes piece = {{}, from_half(block.d) * (float)(both & 15), -from_half(block.dmin) * (float)(both >> 4)};
    add_bits(piece, block, block.low[run / 4] + index % 2 * 16, run % 4 * 2, 2);
    return piece;
}

GS_DEVICE Codes decode_q3_k(const uint8_t *row, int index) {
    const gs_q3_k &block = ((const gs_q3_k *)row)[index / 16];
    const int group = index % 16, run = group / 2, at = index % 2 * 16;
    const float scale = from_half(block.d) * (float)gs_q3_k_scale(&block, group);
    Codes piece = {{}, scale, -scale * (float)gs_layout_of(GS_Q3_K).zero};
    add_bits(piece, block, block.low[run / 4] + at, run % 4 * 2, 2);
    add_bits(piece, block, block.high + at, run, 1, 2);
    return piece;
}

GS_DEVICE Codes decode_iq4_xs(const uint8_t *row, int index) {
    const gs_iq4_xs &block = ((const gs_iq4_xs *)row)[index / 16];
    const int group = index % 16 / 2;
    Codes piece = {{}, from_half(block.d) * (float)gs_iq4_xs_scale(&block, group), 0};
    add_bits(piece, block, block.low[group], index % 2 * 4, 4);
    look_up_levels(piece);
    return piece;
}

GS_DEVICE void set_level(Codes &piece, int i, int level) {
    piece.words[i / 4] |= (uint32_t)(uint8_t)level << i % 4 * 8;
}

/* Blocks of 17 bytes are not aligned at all, so these are read a byte at a time. */
GS_DEVICE Codes decode_mxfp4(const uint8_t *row, int index) {
    const gs_mxfp4 &block = ((const gs_mxfp4 *)row)[index / 2];
    Codes piece = {{}, gs_mxfp4_scale(block.exponent), 0};
    GS_UNROLL
    for (int i = 0; i < Codes::VALUES; i++) set_level(piece, i, gs_fp4_level(block.low[i] >> index % 2 * 4 & 15));
    return piece;
}

GS_DEVICE Codes decode_nvfp4(const uint8_t *row, int index) {
    const gs_nvfp4 &block = ((const gs_nvfp4 *)row)[index / 4];
    Codes piece = {{}, gs_nvfp4_scale(block.scales[index % 4]), 0};
    GS_UNROLL
    for (int i = 0; i < Codes::VALUES; i++)
        set_level(piece, i, gs_fp4_level(block.low[index % 4][i % 8] >> i / 8 * 4 & 15));
    return piece;
}

template <gs_type TYPE, class Block> GS_DEVICE Codes decode_ternary(const uint8_t *row, int index) {
    const Block &block = ((const Block *)row)[index / 16];
    Codes piece = {{}, from_half(block.d), 0};
    GS_UNROLL
    for (int i = 0; i < Codes::VALUES; i++)
        set_level(piece, i, gs_ternary_level(TYPE, (const uint8_t *)&block, (unsigned)index % 16 * Codes::VALUES + i));
    return piece;
}

GS_DEVICE_TABLE uint32_t CODEBOOKS[] = {
#include "format/codebooks.inc"
};

template <gs_type TYPE> GS_DEVICE Codes decode_codebook(const uint8_t *row, int index) {
    const gs_codebook book = gs_codebook_of(TYPE);
    const gs_layout layout = gs_layout_of(TYPE);
    const uint8_t *block = row + index / 16 * layout.bytes;
    const int first = index % 16 * Codes::VALUES;
    Codes piece = {{}, from_half(gs_read_d(&book, block)) * gs_read_scale(&book, block, first / layout.group), 0};
    GS_UNROLL
    for (int at = 0; at < Codes::VALUES; at += GS_OCTET) {
        const uint32_t octet = gs_read_octet(&book, CODEBOOKS, block, (first + at) / GS_OCTET);
        GS_UNROLL
        for (int i = 0; i < GS_OCTET; i++)
            set_level(piece, at + i, gs_codebook_level(&book, octet >> gs_code_shift(i)));
    }
    return piece;
}

/* Piece `index` of a row, which it must not start past. A constant type leaves one case. */
template <class Piece> GS_DEVICE Piece decode(gs_type type, const uint8_t *row, int columns, int index);

template <> GS_DEVICE Codes decode(gs_type type, const uint8_t *row, int, int index) {
    switch (type) {
    case GS_Q4_0: return decode_32<GS_Q4_0, gs_q4_0>(row, index);
    case GS_Q4_1: return decode_32<GS_Q4_1, gs_q4_1>(row, index);
    case GS_Q5_0: return decode_32<GS_Q5_0, gs_q5_0>(row, index);
    case GS_Q5_1: return decode_32<GS_Q5_1, gs_q5_1>(row, index);
    case GS_IQ4_NL: return decode_32<GS_IQ4_NL, gs_q4_0>(row, index);
    case GS_IQ4_XS: return decode_iq4_xs(row, index);
    case GS_MXFP4: return decode_mxfp4(row, index);
    case GS_NVFP4: return decode_nvfp4(row, index);
    case GS_TQ1_0: return decode_ternary<GS_TQ1_0, gs_tq1_0>(row, index);
    case GS_TQ2_0: return decode_ternary<GS_TQ2_0, gs_tq2_0>(row, index);
#define CASE(TYPE)                                                                                                     \
    case TYPE: return decode_codebook<TYPE>(row, index);
        GS_EACH_CODEBOOK_TYPE(CASE)
#undef CASE
    case GS_Q2_K: return decode_q2_k(row, index);
    case GS_Q3_K: return decode_q3_k(row, index);
    case GS_Q4_K: return decode_8x32<GS_Q4_K, gs_q4_k>(row, index);
    case GS_Q5_K: return decode_8x32<GS_Q5_K, gs_q5_k>(row, index);
    case GS_Q6_K: return decode_q6_k(row, index);
    default: return decode_32<GS_Q8_0, gs_q8_0>(row, index);
    }
}

/* Zeros follow the end of the row. */
template <> GS_DEVICE Floats decode(gs_type type, const uint8_t *row, int columns, int index) {
    Floats piece = {};
    GS_UNROLL
    for (int i = 0; i < Floats::VALUES; i++) {
        const int at = index * Floats::VALUES + i;
        if (at >= columns) continue;
        if (type == GS_F32) piece.values[i] = ((const float *)row)[at];
        else if (type == GS_F16) piece.values[i] = from_half(((const gs_half *)row)[at]);
        else piece.values[i] = gs_float_from_bits((uint32_t)((const uint16_t *)row)[at] << 16);
    }
    return piece;
}

} // namespace gpu
