#include "format/blocks.h"

enum { HALF_SIGN = 0x8000 };

static void unpack_32(const uint8_t *low, const uint8_t *high, gs_block_fields *fields) {
    for (int i = 0; i < 32; i++)
        fields->codes[i] = (low[i % 16] >> i / 16 * 4 & 15) | (high ? (high[i / 8] >> i % 8 & 1) << 4 : 0);
}

static void pack_32(const gs_block_fields *fields, uint8_t *low, uint8_t *high) {
    for (int i = 0; i < 16; i++) low[i] = (fields->codes[i] & 15) | fields->codes[i + 16] << 4;
    for (int i = 0; high && i < 32; i++) high[i / 8] |= fields->codes[i] >> 4 << i % 8;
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

/* Every layout but Q6_K starts with d, and those with mins follow it with dmin, or with base = -dmin. */
typedef union {
    struct {
        gs_half d, second;
    };
    gs_q4_0 q4_0;
    gs_q4_1 q4_1;
    gs_q5_0 q5_0;
    gs_q5_1 q5_1;
    gs_q8_0 q8_0;
    gs_q4_k q4_k;
    gs_q5_k q5_k;
    gs_q6_k q6_k;
} any_block;

static gs_half flip_if_base(gs_layout layout, gs_half half) { return layout.values == 32 ? half ^ HALF_SIGN : half; }

static void unpack_block(gs_type type, const void *bytes, gs_block_fields *fields) {
    gs_layout layout = gs_layout_of(type);
    any_block copy = {0};
    const any_block *b = memcpy(&copy, bytes, layout.bytes);
    *fields = (gs_block_fields){.d = type == GS_Q6_K ? b->q6_k.d : b->d, .scales = {1}, .mins = {1}};
    if (layout.has_mins) fields->dmin = flip_if_base(layout, b->second);
    switch (type) {
    case GS_Q4_0: unpack_32(b->q4_0.low, NULL, fields); break;
    case GS_Q4_1: unpack_32(b->q4_1.low, NULL, fields); break;
    case GS_Q5_0: unpack_32(b->q5_0.low, b->q5_0.high, fields); break;
    case GS_Q5_1: unpack_32(b->q5_1.low, b->q5_1.high, fields); break;
    case GS_Q8_0: memcpy(fields->codes, b->q8_0.codes, 32); break;
    case GS_Q4_K: unpack_8x32(b->q4_k.packed, b->q4_k.low, NULL, fields); break;
    case GS_Q5_K: unpack_8x32(b->q5_k.packed, b->q5_k.low, b->q5_k.high, fields); break;
    case GS_Q6_K: unpack_q6_k(&b->q6_k, fields); break;
    default: break;
    }
}

void gs_pack_block(gs_type type, const gs_block_fields *fields, void *block) {
    gs_layout layout = gs_layout_of(type);
    any_block b;
    memset(&b, 0, sizeof b);
    *(type == GS_Q6_K ? &b.q6_k.d : &b.d) = fields->d;
    if (layout.has_mins) b.second = flip_if_base(layout, fields->dmin);
    switch (type) {
    case GS_Q4_0: pack_32(fields, b.q4_0.low, NULL); break;
    case GS_Q4_1: pack_32(fields, b.q4_1.low, NULL); break;
    case GS_Q5_0: pack_32(fields, b.q5_0.low, b.q5_0.high); break;
    case GS_Q5_1: pack_32(fields, b.q5_1.low, b.q5_1.high); break;
    case GS_Q8_0: memcpy(b.q8_0.codes, fields->codes, 32); break;
    case GS_Q4_K: pack_8x32(fields, b.q4_k.packed, b.q4_k.low, NULL); break;
    case GS_Q5_K: pack_8x32(fields, b.q5_k.packed, b.q5_k.low, b.q5_k.high); break;
    case GS_Q6_K: pack_q6_k(fields, &b.q6_k); break;
    default: break;
    }
    memcpy(block, &b, layout.bytes);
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
                values[at + i] = scale * (float)(fields.codes[i] - layout.zero) - min;
        }
    }
}
