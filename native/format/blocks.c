#include "format/blocks.h"

#include "format/codebooks.h"

/* What several types share. Packing starts from a block of zeros. */

static gs_half negated(gs_half half) { return half ^ 0x8000; }

static void unpack_nibbles(const uint8_t low[16], int8_t codes[32]) {
    for (int i = 0; i < 16; i++) {
        codes[i] = low[i] & 15;
        codes[i + 16] = low[i] >> 4;
    }
}

static void pack_nibbles(const int8_t codes[32], uint8_t low[16]) {
    for (int i = 0; i < 16; i++) low[i] = (codes[i] & 15) | codes[i + 16] << 4;
}

static void unpack_five_bits(const uint8_t low[16], const uint8_t high[4], int8_t codes[32]) {
    unpack_nibbles(low, codes);
    for (int i = 0; i < 32; i++) codes[i] |= (high[i / 8] >> i % 8 & 1) << 4;
}

static void pack_five_bits(const int8_t codes[32], uint8_t low[16], uint8_t high[4]) {
    pack_nibbles(codes, low);
    for (int i = 0; i < 32; i++) high[i / 8] |= codes[i] >> 4 << i % 8;
}

/* Q4_K's and Q5_K's scales, mins and low four bits. */
static inline void unpack_8x32(const uint8_t packed[12], const uint8_t (*low)[32], gs_block_fields *fields) {
    for (int g = 0; g < 4; g++) {
        fields->scales[g] = packed[g] & 63;
        fields->mins[g] = packed[g + 4] & 63;
        fields->scales[g + 4] = (packed[g + 8] & 15) | packed[g] >> 6 << 4;
        fields->mins[g + 4] = packed[g + 8] >> 4 | packed[g + 4] >> 6 << 4;
    }
    for (int g = 0; g < 8; g++)
        for (int i = 0; i < 32; i++) fields->codes[g * 32 + i] = low[g / 2][i] >> g % 2 * 4 & 15;
}

static void pack_8x32(const gs_block_fields *fields, uint8_t packed[12], uint8_t (*low)[32]) {
    for (int g = 0; g < 4; g++) {
        packed[g] = fields->scales[g] | fields->scales[g + 4] >> 4 << 6;
        packed[g + 4] = fields->mins[g] | fields->mins[g + 4] >> 4 << 6;
        packed[g + 8] = (fields->scales[g + 4] & 15) | fields->mins[g + 4] << 4;
    }
    for (int pair = 0; pair < 4; pair++) {
        const int8_t *codes = fields->codes + pair * 64;
        for (int i = 0; i < 32; i++) low[pair][i] = (codes[i] & 15) | (codes[i + 32] & 15) << 4;
    }
}

/* Bit r of high[i] is bit `bit` of run r's value i. */
static void unpack_top_bits(const uint8_t high[32], int bit, int8_t codes[256]) {
    for (int run = 0; run < 8; run++)
        for (int i = 0; i < 32; i++) codes[run * 32 + i] |= (high[i] >> run & 1) << bit;
}

static void pack_top_bits(const int8_t codes[256], int bit, uint8_t high[32]) {
    /* With the loops in this order, gcc vectorizes them. */
    for (int i = 0; i < 32; i++)
        for (int run = 0; run < 8; run++) high[i] |= (codes[run * 32 + i] >> bit & 1) << run;
}

/* Bit pair r % 4 of pairs[r / 4][i] is two bits, from `bit` on, of run r's value i. */
static void unpack_bit_pairs(const uint8_t (*pairs)[32], int bit, int8_t codes[256]) {
    for (int run = 0; run < 8; run++)
        for (int i = 0; i < 32; i++) codes[run * 32 + i] |= (pairs[run / 4][i] >> run % 4 * 2 & 3) << bit;
}

static void pack_bit_pairs(const int8_t codes[256], int bit, uint8_t (*pairs)[32]) {
    for (int run = 0; run < 8; run++)
        for (int i = 0; i < 32; i++) pairs[run / 4][i] |= (codes[run * 32 + i] >> bit & 3) << run % 4 * 2;
}

/* Each type. Unpacking starts from fields of zeros, but for a first scale and min of 1. */

static void unpack_q4_0(const gs_q4_0 *block, gs_block_fields *fields) {
    fields->d = block->d;
    unpack_nibbles(block->low, fields->codes);
}

static void pack_q4_0(const gs_block_fields *fields, gs_q4_0 *block) {
    block->d = fields->d;
    pack_nibbles(fields->codes, block->low);
}

static void unpack_q4_1(const gs_q4_1 *block, gs_block_fields *fields) {
    fields->d = block->d;
    fields->dmin = negated(block->base);
    unpack_nibbles(block->low, fields->codes);
}

static void pack_q4_1(const gs_block_fields *fields, gs_q4_1 *block) {
    block->d = fields->d;
    block->base = negated(fields->dmin);
    pack_nibbles(fields->codes, block->low);
}

static void unpack_q5_0(const gs_q5_0 *block, gs_block_fields *fields) {
    fields->d = block->d;
    unpack_five_bits(block->low, block->high, fields->codes);
}

static void pack_q5_0(const gs_block_fields *fields, gs_q5_0 *block) {
    block->d = fields->d;
    pack_five_bits(fields->codes, block->low, block->high);
}

static void unpack_q5_1(const gs_q5_1 *block, gs_block_fields *fields) {
    fields->d = block->d;
    fields->dmin = negated(block->base);
    unpack_five_bits(block->low, block->high, fields->codes);
}

static void pack_q5_1(const gs_block_fields *fields, gs_q5_1 *block) {
    block->d = fields->d;
    block->base = negated(fields->dmin);
    pack_five_bits(fields->codes, block->low, block->high);
}

static void unpack_q8_0(const gs_q8_0 *block, gs_block_fields *fields) {
    fields->d = block->d;
    memcpy(fields->codes, block->codes, sizeof block->codes);
}

static void pack_q8_0(const gs_block_fields *fields, gs_q8_0 *block) {
    block->d = fields->d;
    memcpy(block->codes, fields->codes, sizeof block->codes);
}

static void unpack_q2_k(const gs_q2_k *block, gs_block_fields *fields) {
    fields->d = block->d;
    fields->dmin = block->dmin;
    for (int g = 0; g < 16; g++) {
        fields->scales[g] = block->packed[g] & 15;
        fields->mins[g] = block->packed[g] >> 4;
    }
    unpack_bit_pairs(block->low, 0, fields->codes);
}

static void pack_q2_k(const gs_block_fields *fields, gs_q2_k *block) {
    block->d = fields->d;
    block->dmin = fields->dmin;
    for (int g = 0; g < 16; g++) block->packed[g] = fields->scales[g] | fields->mins[g] << 4;
    pack_bit_pairs(fields->codes, 0, block->low);
}

static void unpack_q3_k(const gs_q3_k *block, gs_block_fields *fields) {
    fields->d = block->d;
    for (int g = 0; g < 16; g++) fields->scales[g] = gs_q3_k_scale(block, g);
    unpack_bit_pairs(block->low, 0, fields->codes);
    unpack_top_bits(block->high, 2, fields->codes);
}

static void pack_q3_k(const gs_block_fields *fields, gs_q3_k *block) {
    block->d = fields->d;
    for (int g = 0; g < 16; g++) {
        block->packed[g % 8] |= ((fields->scales[g] + 32) & 15) << g / 8 * 4;
        block->packed[8 + g % 4] |= (fields->scales[g] + 32) >> 4 << g / 4 * 2;
    }
    pack_bit_pairs(fields->codes, 0, block->low);
    pack_top_bits(fields->codes, 2, block->high);
}

static void unpack_q4_k(const gs_q4_k *block, gs_block_fields *fields) {
    fields->d = block->d;
    fields->dmin = block->dmin;
    unpack_8x32(block->packed, block->low, fields);
}

static void pack_q4_k(const gs_block_fields *fields, gs_q4_k *block) {
    block->d = fields->d;
    block->dmin = fields->dmin;
    pack_8x32(fields, block->packed, block->low);
}

static void unpack_q5_k(const gs_q5_k *block, gs_block_fields *fields) {
    fields->d = block->d;
    fields->dmin = block->dmin;
    unpack_8x32(block->packed, block->low, fields);
    unpack_top_bits(block->high, 4, fields->codes);
}

static void pack_q5_k(const gs_block_fields *fields, gs_q5_k *block) {
    block->d = fields->d;
    block->dmin = fields->dmin;
    pack_8x32(fields, block->packed, block->low);
    pack_top_bits(fields->codes, 4, block->high);
}

static void unpack_q6_k(const gs_q6_k *block, gs_block_fields *fields) {
    fields->d = block->d;
    memcpy(fields->scales, block->scales, sizeof block->scales);
    for (int run = 0; run < 8; run++)
        for (int i = 0; i < 32; i++)
            fields->codes[run * 32 + i] = block->low[run / 4][run % 2][i] >> run % 4 / 2 * 4 & 15;
    unpack_bit_pairs(block->high, 4, fields->codes);
}

static void pack_q6_k(const gs_block_fields *fields, gs_q6_k *block) {
    block->d = fields->d;
    memcpy(block->scales, fields->scales, sizeof block->scales);
    for (int run = 0; run < 8; run++)
        for (int i = 0; i < 32; i++)
            block->low[run / 4][run % 2][i] |= (fields->codes[run * 32 + i] & 15) << run % 4 / 2 * 4;
    pack_bit_pairs(fields->codes, 4, block->high);
}

static void unpack_iq4_xs(const gs_iq4_xs *block, gs_block_fields *fields) {
    fields->d = block->d;
    for (int g = 0; g < 8; g++) {
        fields->scales[g] = gs_iq4_xs_scale(block, g);
        unpack_nibbles(block->low[g], fields->codes + 32 * g);
    }
}

static void pack_iq4_xs(const gs_block_fields *fields, gs_iq4_xs *block) {
    block->d = fields->d;
    for (int g = 0; g < 8; g++) {
        block->nibbles[g / 2] |= ((fields->scales[g] + 32) & 15) << g % 2 * 4;
        block->pairs[g / 4] |= (fields->scales[g] + 32) >> 4 << g % 4 * 2;
        pack_nibbles(fields->codes + 32 * g, block->low[g]);
    }
}

static void unpack_mxfp4(const gs_mxfp4 *block, gs_block_fields *fields) {
    fields->exponent = block->exponent;
    unpack_nibbles(block->low, fields->codes);
}

static void pack_mxfp4(const gs_block_fields *fields, gs_mxfp4 *restrict block) {
    block->exponent = fields->exponent;
    pack_nibbles(fields->codes, block->low);
}

static void unpack_nvfp4(const gs_nvfp4 *block, gs_block_fields *fields) {
    memcpy(fields->scales, block->scales, sizeof block->scales);
    for (int i = 0; i < 64; i++) fields->codes[i] = block->low[i / 16][i % 8] >> i / 8 % 2 * 4 & 15;
}

static void pack_nvfp4(const gs_block_fields *fields, gs_nvfp4 *restrict block) {
    memcpy(block->scales, fields->scales, sizeof block->scales);
    for (int g = 0; g < 4; g++)
        for (int i = 0; i < 8; i++) block->low[g][i] = fields->codes[16 * g + i] | fields->codes[16 * g + 8 + i] << 4;
}

/* Blocks are copied, since a caller's bytes may not be aligned. Each type has its own copy: one whose size is not a
 * constant takes longer than the rest of a small block's work. */
#define UNPACK(name, bytes, fields)                                                                                    \
    do {                                                                                                               \
        gs_##name packed;                                                                                              \
        memcpy(&packed, bytes, sizeof packed);                                                                         \
        unpack_##name(&packed, fields);                                                                                \
    } while (0)

static void unpack_block(gs_type type, const void *bytes, gs_block_fields *fields) {
    *fields = (gs_block_fields){.scales = {1}, .mins = {1}};
    switch (type) {
    case GS_IQ4_NL:
    case GS_Q4_0: UNPACK(q4_0, bytes, fields); break;
    case GS_Q4_1: UNPACK(q4_1, bytes, fields); break;
    case GS_Q5_0: UNPACK(q5_0, bytes, fields); break;
    case GS_Q5_1: UNPACK(q5_1, bytes, fields); break;
    case GS_Q8_0: UNPACK(q8_0, bytes, fields); break;
    case GS_Q2_K: UNPACK(q2_k, bytes, fields); break;
    case GS_Q3_K: UNPACK(q3_k, bytes, fields); break;
    case GS_Q4_K: UNPACK(q4_k, bytes, fields); break;
    case GS_Q5_K: UNPACK(q5_k, bytes, fields); break;
    case GS_Q6_K: UNPACK(q6_k, bytes, fields); break;
    case GS_IQ4_XS: UNPACK(iq4_xs, bytes, fields); break;
    case GS_MXFP4: UNPACK(mxfp4, bytes, fields); break;
    case GS_NVFP4: UNPACK(nvfp4, bytes, fields); break;
    default: break;
    }
}

#define PACK(name, fields, bytes)                                                                                      \
    do {                                                                                                               \
        gs_##name packed = {0};                                                                                        \
        pack_##name(fields, &packed);                                                                                  \
        memcpy(bytes, &packed, sizeof packed);                                                                         \
    } while (0)

void gs_pack_block(gs_type type, const gs_block_fields *fields, void *block) {
    switch (type) {
    case GS_IQ4_NL:
    case GS_Q4_0: PACK(q4_0, fields, block); break;
    case GS_Q4_1: PACK(q4_1, fields, block); break;
    case GS_Q5_0: PACK(q5_0, fields, block); break;
    case GS_Q5_1: PACK(q5_1, fields, block); break;
    case GS_Q8_0: PACK(q8_0, fields, block); break;
    case GS_Q2_K: PACK(q2_k, fields, block); break;
    case GS_Q3_K: PACK(q3_k, fields, block); break;
    case GS_Q4_K: PACK(q4_k, fields, block); break;
    case GS_Q5_K: PACK(q5_k, fields, block); break;
    case GS_Q6_K: PACK(q6_k, fields, block); break;
    case GS_IQ4_XS: PACK(iq4_xs, fields, block); break;
    case GS_MXFP4: pack_mxfp4(fields, block); break; /* these two are all bytes, so any address suits them */
    case GS_NVFP4: pack_nvfp4(fields, block); break;
    default: break;
    }
}

static float scale_of(gs_type type, const gs_block_fields *fields, int group) {
    if (type == GS_NVFP4) return gs_nvfp4_scale(fields->scales[group]);
    return type == GS_MXFP4 ? gs_mxfp4_scale(fields->exponent) : gs_half_to_float(fields->d) * fields->scales[group];
}

static bool is_fp4(gs_type type) { return type == GS_MXFP4 || type == GS_NVFP4; }

static float level_of(gs_type type, int code) {
    const gs_layout layout = gs_layout_of(type);
    if (is_fp4(type)) return (float)gs_fp4_level(code);
    return (float)(layout.has_table ? gs_table_level(code) : code - layout.zero);
}

static void dequantize_ternary_block(gs_type type, const uint8_t *block, float *values) {
    const gs_layout layout = gs_layout_of(type);
    gs_half d;
    memcpy(&d, block + layout.bytes - sizeof d, sizeof d);
    for (int i = 0; i < layout.values; i++) values[i] = gs_half_to_float(d) * (float)gs_ternary_level(type, block, i);
}

static void dequantize_scalar_block(gs_type type, const uint8_t *block, float *values) {
    const gs_layout layout = gs_layout_of(type);
    gs_block_fields fields;
    unpack_block(type, block, &fields);
    for (int g = 0; g < layout.values / layout.group; g++) {
        float scale = scale_of(type, &fields, g);
        float min = gs_half_to_float(fields.dmin) * fields.mins[g];
        for (int i = g * layout.group; i < (g + 1) * layout.group; i++)
            values[i] = scale * level_of(type, fields.codes[i]) - min;
    }
}

static void dequantize_blocks(gs_type type, const void *blocks, size_t count, float *values) {
    for (size_t at = 0; at < count; at += gs_layout_of(type).values) {
        const uint8_t *block = (const uint8_t *)blocks + gs_bytes_of(type, at);
        if (gs_has_codebook(type)) gs_dequantize_codebook_block(type, block, values + at);
        else if (gs_is_ternary(type)) dequantize_ternary_block(type, block, values + at);
        else dequantize_scalar_block(type, block, values + at);
    }
}

void gs_dequantize(gs_type type, const void *blocks, size_t count, float *values) {
    const uint16_t *shorts = blocks;
    if (type == GS_F32) {
        memcpy(values, blocks, count * sizeof *values);
    } else if (type == GS_F16) {
        for (size_t i = 0; i < count; i++) values[i] = gs_half_to_float(shorts[i]);
    } else if (type == GS_BF16) {
        for (size_t i = 0; i < count; i++) values[i] = gs_float_from_bits((uint32_t)shorts[i] << 16);
    } else {
        dequantize_blocks(type, blocks, count, values);
    }
}

/* Among the codes from 0 to `highest`, whose levels rise. */
static int midpoints_below(gs_type type, int highest, float level) {
    int count = 0;
    for (int i = 1; i <= highest; i++) count += 2 * level > level_of(type, i - 1) + level_of(type, i);
    return count;
}

/* Q8_0 stops at -127, since some of llama.cpp's kernels negate its codes. A NaN gets the lowest. */
static int code_near(gs_type type, float level) {
    const gs_layout layout = gs_layout_of(type);
    const int lowest = layout.bits == 8 ? -127 : 0, highest = layout.bits == 8 ? 127 : (1 << layout.bits) - 1;
    if (layout.has_table) return midpoints_below(type, highest, level);
    if (is_fp4(type))
        return level < 0 ? GS_FP4_SIGN + midpoints_below(type, GS_FP4_SIGN - 1, -level)
                         : midpoints_below(type, GS_FP4_SIGN - 1, level);
    const float above_lowest = GS_MIN(GS_MAX(level + (float)(layout.zero - lowest), 0), (float)(highest - lowest));
    return lowest + (int)(above_lowest + 0.5f);
}

void gs_round_onto_blocks(gs_type type, const float *values, size_t count, void *blocks) {
    const gs_layout layout = gs_layout_of(type);
    for (size_t at = 0; at < count; at += layout.values) {
        uint8_t *block = (uint8_t *)blocks + gs_bytes_of(type, at);
        gs_block_fields fields;
        unpack_block(type, block, &fields);
        for (int g = 0; g < layout.values / layout.group; g++) {
            const float scale = scale_of(type, &fields, g), inverse = scale ? 1 / scale : 0;
            const float min = gs_half_to_float(fields.dmin) * fields.mins[g];
            for (int i = g * layout.group; i < (g + 1) * layout.group; i++)
                fields.codes[i] = (int8_t)code_near(type, (values[at + i] + min) * inverse);
        }
        gs_pack_block(type, &fields, block);
    }
}
