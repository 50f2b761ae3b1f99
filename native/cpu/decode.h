/* Reads weights from their blocks into vectors: all that the kernels know about a type. With a constant type, each
 * function folds to a few instructions.
 *
 * Rows are taken a span at a time: 256 values, or fewer at the end of a row, in runs of 32. */
#pragma once

#include "cpu/simd/simd.h"
#include "format/blocks.h"

enum { RUN = 32, SPAN_RUNS = 8, SPAN = RUN * SPAN_RUNS, RUN_VECTORS = RUN / VECTOR_BYTES };

/* For switch statements: `GS_EACH_QUANTIZED_TYPE(SPECIALIZE)` runs the file's CALL(type) with a constant type. */
#define SPECIALIZE(type)                                                                                               \
    case type: CALL(type); break;

GS_INLINE bool is_wide(gs_type type) { return gs_layout_of(type).bits == 8; }
GS_INLINE int groups_per_run(gs_type type) { return RUN / gs_layout_of(type).group; }

/* What the kernels take off every code. Five-bit codes need that to fit 16 products in int16 (16 * 16 * 127 < 32768),
 * so the types that have no zero of their own get one, and their mins make up for it. VNNI needs wide codes unsigned.
 */
GS_INLINE int kernel_zero(gs_type type) {
    return HAS_VNNI && is_wide(type) ? 128 : gs_layout_of(type).bits == 5 ? 16 : gs_layout_of(type).zero;
}

/* `count` bits from bit `from` of each byte, moved to bit `to`. */
GS_INLINE vint bit_field(const uint8_t *bytes, int from, int count, int to) {
    vint v = load_bits(bytes);
    return (from > to ? shift_right(v, from - to) : shift_left(v, to - from)) & (((1 << count) - 1) << to) * 0x01010101;
}

/* The codes of one run of the span, from its value `at` on, one to a byte. */
GS_INLINE vint decode_codes(gs_type type, const uint8_t *span, int run, int at) {
    const union {
        const void *any;
        const gs_q4_0 *q4_0;
        const gs_q4_1 *q4_1;
        const gs_q5_0 *q5_0;
        const gs_q5_1 *q5_1;
        const gs_q8_0 *q8_0;
        const gs_q4_k *q4_k;
        const gs_q5_k *q5_k;
        const gs_q6_k *q6_k;
    } b = {span};
    switch (type) {
    case GS_Q4_0: return low_nibbles(b.q4_0[run].low, at);
    case GS_Q4_1: return low_nibbles(b.q4_1[run].low, at);
    case GS_Q5_0: return low_nibbles(b.q5_0[run].low, at) | fifth_bits(b.q5_0[run].high, at);
    case GS_Q5_1: return low_nibbles(b.q5_1[run].low, at) | fifth_bits(b.q5_1[run].high, at);
    case GS_Q4_K: return bit_field(b.q4_k->low[run / 2] + at, run % 2 * 4, 4, 0);
    case GS_Q5_K:
        return bit_field(b.q5_k->low[run / 2] + at, run % 2 * 4, 4, 0) | bit_field(b.q5_k->high + at, run, 1, 4);
    case GS_Q6_K:
        return bit_field(b.q6_k->low[run / 4][run % 2] + at, run % 4 / 2 * 4, 4, 0) |
               bit_field(b.q6_k->high[run / 4] + at, run % 4 * 2, 2, 4);
    default: return load_bits(b.q8_0[run].codes + at) ^ splat_byte(kernel_zero(type));
    }
}

/* One run to a lane: value = scale[group] * (code - kernel_zero) + base. */
typedef struct {
    vfloat scale[2], base;
} run_scales;

GS_INLINE run_scales decode_six_bit_scales(const uint8_t *block, int first) {
    const vint both = six_bit_pairs(block, first);
    const vfloat units = load_halves(block) * (vfloat){1.f / 16, -1.f / 16}; /* d and dmin; other lanes mean nothing */
    return (run_scales){.scale = {to_float(both & 0xffff) * units[0]}, .base = to_float(both >> 16) * units[1]};
}

/* The scales of LANES runs from `first` on. Those past the span's `runs` are 0. */
GS_INLINE run_scales decode_scales(gs_type type, const uint8_t *span, int first, int runs) {
    const gs_layout layout = gs_layout_of(type);
    run_scales s = {0};
    if (type == GS_Q6_K) {
        const gs_q6_k *block = (const void *)span;
        vint pairs = widen_shorts(block->scales + 2 * first);
        s.scale[0] = to_float(shift_left(pairs, 24) >> 24) * splat_half(block->d);
        s.scale[1] = to_float(shift_left(pairs, 16) >> 24) * splat_half(block->d);
    } else if (layout.values == SPAN) {
        s = decode_six_bit_scales(span, first);
    } else if (first < runs) {
        s.scale[0] = gather_halves(span + first * layout.bytes, layout.bytes, runs - first);
        if (layout.has_mins)
            s.base = gather_halves(span + first * layout.bytes + sizeof(gs_half), layout.bytes, runs - first);
    }
    if (layout.has_mins && kernel_zero(type)) s.base = multiply_add(s.scale[0], splat(kernel_zero(type)), s.base);
    return s;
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
