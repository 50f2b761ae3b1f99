#include "format/blocks.h"

enum { HALF_SIGN = 0x8000 };

static void unpack_32(const uint8_t *low, const uint8_t *high, int8_t *codes) {
    for (int i = 0; i < 32; i++)
        codes[i] = (low[i % 16] >> i / 16 * 4 & 15) | (high ? (high[i / 8] >> i % 8 & 1) << 4 : 0);
}

static void pack_32(const int8_t *codes, uint8_t *low, uint8_t *high) {
    for (int i = 0; i < 16; i++) low[i] = (codes[i] & 15) | codes[i + 16] << 4;
    for (int i = 0; high && i < 32; i++) high[i / 8] |= codes[i] >> 4 << i % 8;
}

static void unpack_8x32(const uint8_t *packed, const uint8_t (*low)[32], const uint8_t *high, gs_block_fields *fields) {
    for (int g = 0; g < 4; g++) {
        fields->scales[g] = packed[g] & 63;
        fields->mins[g] = packed[g + 4] & 63;
        fields->scales[g + 4] = (packed[g + 8] & 15) | packed[g] >> 6 << 4;
        fields->mins[g + 4] = packed[g + 8] >> 4 | packed[g + 4] >> 6 << 4;
    }
    for (int g = 0; g < 8; g++)
        for (int i = 0; i < 32; i++)
            fields->codes[g * 32 + i] = (low[g / 2][i] >> g % 2 * 4 & 15) | (high ? (high[i] >> g & 1) << 4 : 0);
}

static void pack_8x32(const gs_block_fields *fields, uint8_t *packed, uint8_t (*low)[32], uint8_t *high) {
    for (int g = 0; g < 4; g++) {
        packed[g] = fields->scales[g] | fields->scales[g + 4] >> 4 << 6;
        packed[g + 4] = fields->mins[g] | fields->mins[g + 4] >> 4 << 6;
        packed[g + 8] = (fields->scales[g + 4] & 15) | fields->mins[g + 4] << 4;
    }
    for (int g = 0; g < 8; g++) {
        for (int i = 0; i < 32; i++) low[g / 2][i] |= (fields->codes[g * 32 + i] & 15) << g % 2 * 4;
        for (int i = 0; high && i < 32; i++) high[i] |= fields->codes[g * 32 + i] >> 4 << g;
    }
}

static void unpack_q6_k(const gs_q6_k *block, gs_block_fields *fields) {
    memcpy(fields->scales, block->scales, sizeof block->scales);
    for (int run = 0; run < 8; run++)
        for (int i = 0, h = run / 4, q = run % 4; i < 32; i++)
            fields->codes[run * 32 + i] = (block->low[h][q % 2][i] >> q / 2 * 4 & 15) | (block->high[h][i] >> q * 2 & 3)
                                                                                            << 4;
}

static void pack_q6_k(const gs_block_fields *fields, gs_q6_k *block) {
    memcpy(block->scales, fields->scales, sizeof block->scales);
    for (int run = 0; run < 8; run++)
        for (int i = 0, h = run / 4, q = run % 4; i < 32; i++) {
            block->low[h][q % 2][i] |= (fields->codes[run * 32 + i] & 15) << q / 2 * 4;
            block->high[h][i] |= fields->codes[run * 32 + i] >> 4 << q * 2;
        }
}

static void unpack_pairs(const uint8_t (*low)[32], const uint8_t *high, int8_t *codes) {
    for (int run = 0; run < 8; run++)
        for (int i = 0; i < 32; i++)
            codes[run * 32 + i] = (low[run / 4][i] >> run % 4 * 2 & 3) | (high ? (high[i] >> run & 1) << 2 : 0);
}

static void pack_pairs(const int8_t *codes, uint8_t (*low)[32], uint8_t *high) {
    for (int run = 0; run < 8; run++) {
        for (int i = 0; i < 32; i++) low[run / 4][i] |= (codes[run * 32 + i] & 3) << run % 4 * 2;
        for (int i = 0; high && i < 32; i++) high[i] |= codes[run * 32 + i] >> 2 << run;
    }
}

static void unpack_q2_k(const gs_q2_k *block, gs_block_fields *fields) {
    for (int g = 0; g < 16; g++) fields->scales[g] = block->packed[g] & 15, fields->mins[g] = block->packed[g] >> 4;
    unpack_pairs(block->low, NULL, fields->codes);
}

static void pack_q2_k(const gs_block_fields *fields, gs_q2_k *block) {
    for (int g = 0; g < 16; g++) block->packed[g] = fields->scales[g] | fields->mins[g] << 4;
    pack_pairs(fields->codes, block->low, NULL);
}

static void unpack_q3_k(const gs_q3_k *block, gs_block_fields *fields) {
    for (int g = 0; g < 16; g++) fields->scales[g] = gs_q3_k_scale(block, g);
    unpack_pairs(block->low, block->high, fields->codes);
}

static void pack_q3_k(const gs_block_fields *fields, gs_q3_k *block) {
    for (int g = 0; g < 16; g++) {
        block->packed[g % 8] |= ((fields->scales[g] + 32) & 15) << g / 8 * 4;
        block->packed[8 + g % 4] |= (fields->scales[g] + 32) >> 4 << g / 4 * 2;
    }
    pack_pairs(fields->codes, block->low, block->high);
}

static void unpack_iq4_xs(const gs_iq4_xs *block, gs_block_fields *fields) {
    for (int g = 0; g < 8; g++) {
        fields->scales[g] = gs_iq4_xs_scale(block, g);
        unpack_32(block->low[g], NULL, fields->codes + 32 * g);
    }
}

static void pack_iq4_xs(const gs_block_fields *fields, gs_iq4_xs *block) {
    for (int g = 0; g < 8; g++) {
        block->nibbles[g / 2] |= ((fields->scales[g] + 32) & 15) << g % 2 * 4;
        block->pairs[g / 4] |= (fields->scales[g] + 32) >> 4 << g % 4 * 2;
        pack_32(fields->codes + 32 * g, block->low[g], NULL);
    }
}

typedef union {
    gs_half halves[sizeof(gs_q6_k) / sizeof(gs_half)];
    gs_q4_0 q4_0;
    gs_q4_1 q4_1;
    gs_q5_0 q5_0;
    gs_q5_1 q5_1;
    gs_q8_0 q8_0;
    gs_q2_k q2_k;
    gs_q3_k q3_k;
    gs_q4_k q4_k;
    gs_q5_k q5_k;
    gs_q6_k q6_k;
    gs_iq4_xs iq4_xs;
} any_block;

/* With groups of 16, d comes at a block's end, and else at its start. It is followed by dmin, or by base = -dmin. */
static int place_of_d(gs_layout layout) { return layout.group == 16 ? layout.bytes / 2 - 1 - layout.has_mins : 0; }

static gs_half flip_if_base(gs_layout layout, gs_half half) { return layout.values == 32 ? half ^ HALF_SIGN : half; }

static void unpack_block(gs_type type, const void *bytes, gs_block_fields *fields) {
    gs_layout layout = gs_layout_of(type);
    any_block copy = {0};
    const any_block *b = memcpy(&copy, bytes, layout.bytes);
    *fields = (gs_block_fields){.d = b->halves[place_of_d(layout)], .scales = {1}, .mins = {1}};
    if (layout.has_mins) fields->dmin = flip_if_base(layout, b->halves[place_of_d(layout) + 1]);
    switch (type) {
    case GS_IQ4_NL:
    case GS_Q4_0: unpack_32(b->q4_0.low, NULL, fields->codes); break;
    case GS_Q4_1: unpack_32(b->q4_1.low, NULL, fields->codes); break;
    case GS_Q5_0: unpack_32(b->q5_0.low, b->q5_0.high, fields->codes); break;
    case GS_Q5_1: unpack_32(b->q5_1.low, b->q5_1.high, fields->codes); break;
    case GS_Q8_0: memcpy(fields->codes, b->q8_0.codes, 32); break;
    case GS_Q2_K: unpack_q2_k(&b->q2_k, fields); break;
    case GS_Q3_K: unpack_q3_k(&b->q3_k, fields); break;
    case GS_Q4_K: unpack_8x32(b->q4_k.packed, b->q4_k.low, NULL, fields); break;
    case GS_Q5_K: unpack_8x32(b->q5_k.packed, b->q5_k.low, b->q5_k.high, fields); break;
    case GS_Q6_K: unpack_q6_k(&b->q6_k, fields); break;
    case GS_IQ4_XS: unpack_iq4_xs(&b->iq4_xs, fields); break;
    default: break;
    }
}

void gs_pack_block(gs_type type, const gs_block_fields *fields, void *block) {
    gs_layout layout = gs_layout_of(type);
    any_block b;
    memset(&b, 0, sizeof b);
    b.halves[place_of_d(layout)] = fields->d;
    if (layout.has_mins) b.halves[place_of_d(layout) + 1] = flip_if_base(layout, fields->dmin);
    switch (type) {
    case GS_IQ4_NL:
    case GS_Q4_0: pack_32(fields->codes, b.q4_0.low, NULL); break;
    case GS_Q4_1: pack_32(fields->codes, b.q4_1.low, NULL); break;
    case GS_Q5_0: pack_32(fields->codes, b.q5_0.low, b.q5_0.high); break;
    case GS_Q5_1: pack_32(fields->codes, b.q5_1.low, b.q5_1.high); break;
    case GS_Q8_0: memcpy(b.q8_0.codes, fields->codes, 32); break;
    case GS_Q2_K: pack_q2_k(fields, &b.q2_k); break;
    case GS_Q3_K: pack_q3_k(fields, &b.q3_k); break;
    case GS_Q4_K: pack_8x32(fields, b.q4_k.packed, b.q4_k.low, NULL); break;
    case GS_Q5_K: pack_8x32(fields, b.q5_k.packed, b.q5_k.low, b.q5_k.high); break;
    case GS_Q6_K: pack_q6_k(fields, &b.q6_k); break;
    case GS_IQ4_XS: pack_iq4_xs(fields, &b.iq4_xs); break;
    default: break;
    }
    memcpy(block, &b, layout.bytes);
}

static float level_of(gs_layout layout, int code) {
    return (float)(layout.has_table ? gs_table_level(code) : code - layout.zero);
}

void gs_dequantize(gs_type type, const void *blocks, size_t count, float *values) {
    const gs_layout layout = gs_layout_of(type);
    const uint16_t *shorts = blocks;
    if (type == GS_F32) memcpy(values, blocks, count * sizeof *values);
    for (size_t i = 0; type == GS_F16 && i < count; i++) values[i] = gs_half_to_float(shorts[i]);
    for (size_t i = 0; type == GS_BF16 && i < count; i++) values[i] = gs_float_from_bits((uint32_t)shorts[i] << 16);
    for (size_t at = 0; !gs_is_float(type) && at < count; at += layout.values) {
        gs_block_fields fields;
        unpack_block(type, (const uint8_t *)blocks + gs_bytes_of(type, at), &fields);
        for (int g = 0; g < layout.values / layout.group; g++) {
            float scale = gs_half_to_float(fields.d) * fields.scales[g];
            float min = gs_half_to_float(fields.dmin) * fields.mins[g];
            for (int i = g * layout.group; i < (g + 1) * layout.group; i++)
                values[at + i] = scale * level_of(layout, fields.codes[i]) - min;
        }
    }
}

/* Q8_0 stops at -127, since some of llama.cpp's kernels negate its codes. A NaN gets the lowest. */
static int code_near(gs_layout layout, float level) {
    const int lowest = layout.bits == 8 ? -127 : 0, highest = layout.bits == 8 ? 127 : (1 << layout.bits) - 1;
    int code = 0;
    for (int i = 1; layout.has_table && i <= highest; i++)
        code += 2 * level > level_of(layout, i - 1) + level_of(layout, i);
    const float above_lowest = GS_MIN(GS_MAX(level + (float)(layout.zero - lowest), 0), (float)(highest - lowest));
    return layout.has_table ? code : lowest + (int)(above_lowest + 0.5f);
}

void gs_round_onto_blocks(gs_type type, const float *values, size_t count, void *blocks) {
    const gs_layout layout = gs_layout_of(type);
    for (size_t at = 0; at < count; at += layout.values) {
        uint8_t *block = (uint8_t *)blocks + gs_bytes_of(type, at);
        gs_block_fields fields;
        unpack_block(type, block, &fields);
        for (int g = 0; g < layout.values / layout.group; g++) {
            const float scale = gs_half_to_float(fields.d) * fields.scales[g], inverse = scale ? 1 / scale : 0;
            const float min = gs_half_to_float(fields.dmin) * fields.mins[g];
            for (int i = g * layout.group; i < (g + 1) * layout.group; i++)
                fields.codes[i] = (int8_t)code_near(layout, (values[at + i] + min) * inverse);
        }
        gs_pack_block(type, &fields, block);
    }
}
