/* GGUF's tensor types and the layouts of their blocks.
 *
 * Every scalar type, in which each value has bits of its own, is one formula over groups of 16 or 32 values:
 *     value = d * scales[group] * (code - zero) - dmin * mins[group]
 * The IQ4 types have gs_table_level(code) in place of code - zero. MXFP4 has gs_fp4_level(code), and a power of two
 * for d. NVFP4 has those levels, and a small float for each scale. The ternary types are at the end of the layouts, and
 * the codebook types in codebooks.h. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/numbers.h"

/* The types that we run, by their numbers in GGUF. We write all but the ternary ones. */
typedef enum {
    GS_F32 = 0,
    GS_F16 = 1,
    GS_Q4_0 = 2,
    GS_Q4_1 = 3,
    GS_Q5_0 = 6,
    GS_Q5_1 = 7,
    GS_Q8_0 = 8,
    GS_Q2_K = 10,
    GS_Q3_K = 11,
    GS_Q4_K = 12,
    GS_Q5_K = 13,
    GS_Q6_K = 14,
    GS_IQ2_XXS = 16,
    GS_IQ2_XS = 17,
    GS_IQ3_XXS = 18,
    GS_IQ1_S = 19,
    GS_IQ4_NL = 20,
    GS_IQ3_S = 21,
    GS_IQ2_S = 22,
    GS_IQ4_XS = 23,
    GS_IQ1_M = 29,
    GS_BF16 = 30,
    GS_TQ1_0 = 34,
    GS_TQ2_0 = 35,
    GS_MXFP4 = 39,
    GS_NVFP4 = 40,
} gs_type;

#define GS_LAST_TYPE ((int)GS_NVFP4)

/* Kernels expand these into a switch, so that each type gets its own specialized copy. */
#define GS_EACH_FLOAT_TYPE(X) X(GS_F32) X(GS_F16) X(GS_BF16)
#define GS_EACH_SCALAR_TYPE(X)                                                                                         \
    X(GS_Q4_0)                                                                                                         \
    X(GS_Q4_1)                                                                                                         \
    X(GS_Q5_0)                                                                                                         \
    X(GS_Q5_1)                                                                                                         \
    X(GS_Q8_0) X(GS_Q2_K) X(GS_Q3_K) X(GS_Q4_K) X(GS_Q5_K) X(GS_Q6_K) X(GS_IQ4_NL) X(GS_IQ4_XS) X(GS_MXFP4) X(GS_NVFP4)
#define GS_EACH_CODEBOOK_TYPE(X)                                                                                       \
    X(GS_IQ1_S) X(GS_IQ1_M) X(GS_IQ2_XXS) X(GS_IQ2_XS) X(GS_IQ2_S) X(GS_IQ3_XXS) X(GS_IQ3_S)
#define GS_EACH_QUANTIZED_TYPE(X) GS_EACH_SCALAR_TYPE(X) GS_EACH_CODEBOOK_TYPE(X) X(GS_TQ1_0) X(GS_TQ2_0)

/* Blocks of 32. low[i] holds value i in its low nibble and value i + 16 in its high one. Bit i of `high` is value
 * i's fifth bit. `base` is the value of code 0. */
typedef struct {
    gs_half d;
    uint8_t low[16];
} gs_q4_0; /* also IQ4_NL */

typedef struct {
    gs_half d, base;
    uint8_t low[16];
} gs_q4_1;

typedef struct {
    gs_half d;
    uint8_t high[4], low[16];
} gs_q5_0;

typedef struct {
    gs_half d, base;
    uint8_t high[4], low[16];
} gs_q5_1;

typedef struct {
    gs_half d;
    int8_t codes[32];
} gs_q8_0;

/* Eight groups of 32. Groups 2c and 2c + 1 are the low and high nibbles of low[c]; bit g of high[i] is the fifth bit
 * of group g's value i. Scales and mins have 6 bits: those of groups 0-3 fill the bottom of packed[0-3] and [4-7].
 * Groups 4-7 put their low nibbles in packed[8-11], and their top bits above those of groups 0-3. */
typedef struct {
    gs_half d, dmin;
    uint8_t packed[12], low[4][32];
} gs_q4_k;

typedef struct {
    gs_half d, dmin;
    uint8_t packed[12], high[32], low[4][32];
} gs_q5_k;

/* Sixteen groups of 16. In half h of the block, the q-th run of 32 values has its low four bits in nibble q / 2 of
 * low[h][q % 2], and its top two in bit pair q of high[h]. */
typedef struct {
    uint8_t low[2][2][32], high[2][32];
    int8_t scales[16];
    gs_half d;
} gs_q6_k;

/* Their codes' low two bits lie as Q6_K's top two. A byte of `packed` is a scale, with its min in the high nibble. */
typedef struct {
    uint8_t packed[16], low[2][32];
    gs_half d, dmin;
} gs_q2_k;

/* Bit r of high[i] is the third bit of run r's value i. */
typedef struct {
    uint8_t high[32], low[2][32], packed[12];
    gs_half d;
} gs_q3_k;

GS_ANYWHERE int gs_q3_k_scale(const gs_q3_k *block, int g) {
    return ((block->packed[g % 8] >> g / 8 * 4 & 15) | (block->packed[8 + g % 4] >> g / 4 * 2 & 3) << 4) - 32;
}

/* Eight groups, laid out as blocks of 32. */
typedef struct {
    gs_half d;
    uint8_t pairs[2], nibbles[4], low[8][16];
} gs_iq4_xs;

GS_ANYWHERE int gs_iq4_xs_scale(const gs_iq4_xs *block, int g) {
    return ((block->nibbles[g / 2] >> g % 2 * 4 & 15) | (block->pairs[g / 4] >> g % 4 * 2 & 3) << 4) - 32;
}

/* Sixteen signed bytes, from -127 to 113, in two words. */
#define GS_LOW_LEVELS UINT64_C(0xf6eaddcfbfad9881)
#define GS_HIGH_LEVELS UINT64_C(0x7159453526190d01)

GS_ANYWHERE int gs_table_level(int code) {
    return (int8_t)((code < 8 ? GS_LOW_LEVELS : GS_HIGH_LEVELS) >> code % 8 * 8);
}

/* The nibbles lie as Q4_0's. Each is a float with a sign, two bits of exponent and one of mantissa. */
typedef struct {
    uint8_t exponent, low[16];
} gs_mxfp4;

/* Twice the values of codes 0 to 7, which makes them whole: 0, 1, 2, 3, 4, 6, 8 and 12, a byte each. */
#define GS_FP4_SIZES UINT64_C(0x0c08060403020100)
#define GS_NEGATED_FP4_SIZES UINT64_C(0xf4f8fafcfdfeff00)
enum { GS_FP4_SIGN = 8, GS_LARGEST_FP4_LEVEL = 12 };

GS_ANYWHERE int gs_fp4_level(int code) {
    const int size = (uint8_t)(GS_FP4_SIZES >> code % GS_FP4_SIGN * 8);
    return code & GS_FP4_SIGN ? -size : size;
}

/* 2^(exponent - 127), and halved for the doubled levels. The two smallest are subnormal. */
GS_ANYWHERE float gs_mxfp4_scale(uint32_t exponent) {
    return gs_float_from_bits(exponent < 2 ? 1u << (21 + exponent) : (exponent - 1) << 23);
}

/* Four groups of 16. low[g][i] holds value i in its low nibble and value i + 8 in its high one. */
typedef struct {
    uint8_t scales[4], low[4][8];
} gs_nvfp4;

enum { GS_NVFP4_NAN = 0x7f }; /* which counts as 0 */

/* A float with four bits of exponent and three of mantissa, and halved for the doubled levels. */
GS_ANYWHERE float gs_nvfp4_scale(uint8_t byte) {
    const uint32_t size = byte == GS_NVFP4_NAN ? 0 : byte & 127;
    return size < 8 ? (float)size * 0x1p-10f : gs_float_from_bits((size << 20) + (119u << 23));
}

/* The ternary types have 256 values of d * (digit - 1). TQ2_0's digits lie as Q2_K's codes. */
typedef struct {
    uint8_t low[2][32];
    gs_half d;
} gs_tq2_0;

/* A byte is a fraction of 256, whose first five or four digits in base 3 count. Digit k of byte i, in a list of n
 * bytes, is that list's value k * n + i. */
typedef struct {
    uint8_t first[32], second[16], last[4];
    gs_half d;
} gs_tq1_0;

GS_ANYWHERE bool gs_is_ternary(gs_type type) { return type == GS_TQ1_0 || type == GS_TQ2_0; }

GS_ANYWHERE int gs_ternary_level(gs_type type, const uint8_t *block, int i) {
    if (type == GS_TQ2_0) return (block[i / 128 * 32 + i % 32] >> i / 32 % 4 * 2 & 3) - 1;
    const int byte = i < 160 ? i % 32 : i < 240 ? 32 + i % 16 : 48 + i % 4;
    const int digit = i < 160 ? i / 32 : i < 240 ? (i - 160) / 16 : (i - 240) / 4;
    const uint8_t power = (uint8_t)(UINT64_C(0x511b090301) >> 8 * digit); /* of 3 */
    return ((uint8_t)(block[byte] * power) * 3 >> 8) - 1;
}

typedef struct {
    int values, bytes; /* per block; 0 for a type that we do not run */
    int bits, group, zero;
    bool has_mins;
    int farthest_scale; /* from 0, of scales[]. A negative one means that they are signed */
    bool has_table;
} gs_layout;

GS_ANYWHERE gs_layout gs_layout_of(gs_type type) {
    switch (type) {
    case GS_F32: return (gs_layout){1, 4, 32, 0, 0, false, 0, false};
    case GS_F16:
    case GS_BF16: return (gs_layout){1, 2, 16, 0, 0, false, 0, false};
    case GS_Q4_0: return (gs_layout){32, sizeof(gs_q4_0), 4, 32, 8, false, 1, false};
    case GS_Q4_1: return (gs_layout){32, sizeof(gs_q4_1), 4, 32, 0, true, 1, false};
    case GS_Q5_0: return (gs_layout){32, sizeof(gs_q5_0), 5, 32, 16, false, 1, false};
    case GS_Q5_1: return (gs_layout){32, sizeof(gs_q5_1), 5, 32, 0, true, 1, false};
    case GS_Q8_0: return (gs_layout){32, sizeof(gs_q8_0), 8, 32, 0, false, 1, false};
    case GS_Q2_K: return (gs_layout){256, sizeof(gs_q2_k), 2, 16, 0, true, 15, false};
    case GS_Q3_K: return (gs_layout){256, sizeof(gs_q3_k), 3, 16, 4, false, -32, false};
    case GS_Q4_K: return (gs_layout){256, sizeof(gs_q4_k), 4, 32, 0, true, 63, false};
    case GS_Q5_K: return (gs_layout){256, sizeof(gs_q5_k), 5, 32, 0, true, 63, false};
    case GS_Q6_K: return (gs_layout){256, sizeof(gs_q6_k), 6, 16, 32, false, -128, false};
    case GS_IQ4_NL: return (gs_layout){32, sizeof(gs_q4_0), 4, 32, 0, false, 1, true};
    case GS_IQ4_XS: return (gs_layout){256, sizeof(gs_iq4_xs), 4, 32, 0, false, -32, true};
    case GS_MXFP4: return (gs_layout){32, sizeof(gs_mxfp4), 4, 32, 0, false, 1, false};
    case GS_NVFP4: return (gs_layout){64, sizeof(gs_nvfp4), 4, 16, 0, false, 1, false};
    case GS_TQ1_0: return (gs_layout){256, sizeof(gs_tq1_0), 2, 256};
    case GS_TQ2_0: return (gs_layout){256, sizeof(gs_tq2_0), 2, 256};
    case GS_IQ1_S: return (gs_layout){256, 50, 1, 32};
    case GS_IQ1_M: return (gs_layout){256, 56, 1, 16};
    case GS_IQ2_XXS: return (gs_layout){256, 66, 2, 32};
    case GS_IQ2_XS: return (gs_layout){256, 74, 2, 16};
    case GS_IQ2_S: return (gs_layout){256, 82, 2, 16};
    case GS_IQ3_XXS: return (gs_layout){256, 98, 3, 32};
    case GS_IQ3_S: return (gs_layout){256, 110, 3, 32};
    }
    return (gs_layout){0};
}

GS_ANYWHERE bool gs_is_float(gs_type type) { return gs_layout_of(type).values == 1; }

/* The bytes of `count` values, a whole number of blocks. */
GS_ANYWHERE size_t gs_bytes_of(gs_type type, size_t count) {
    return count / gs_layout_of(type).values * gs_layout_of(type).bytes;
}

/* A block of any scalar type, as the terms of the formula. Blocks of 32 have one group, with scale and min 1. */
typedef struct {
    gs_half d, dmin;
    uint8_t exponent; /* MXFP4's, in place of d */
    int8_t scales[16], mins[16], codes[256];
} gs_block_fields;

void gs_pack_block(gs_type type, const gs_block_fields *fields, void *block);

/* Plain code for any type that we run: the reference for the kernels' decoders. */
void gs_dequantize(gs_type type, const void *blocks, size_t count, float *values);

/* Keeps the scales and mins of a scalar type's blocks, and gives each value the code that comes nearest to it. */
void gs_round_onto_blocks(gs_type type, const float *values, size_t count, void *blocks);
