/* The primitives in portable C, on 16-byte vectors. Included by simd.h. */
#pragma once

typedef int16_t vshort __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vushort __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t vbyte __attribute__((vector_size(VECTOR_BYTES)));

/* Keeps a value in a register, which stops the compiler from reordering sums until they spill. */
#define PIN(vector) (void)(vector)

/* Floats */

GS_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return a * b + c; }

/* Both give b when either is NaN. */
GS_INLINE vfloat larger(vfloat a, vfloat b) { return pick(a > b, a, b); }
GS_INLINE vfloat smaller(vfloat a, vfloat b) { return pick(a < b, a, b); }

GS_INLINE float sum_of_lanes(vfloat v) { return (v[0] + v[2]) + (v[1] + v[3]); }

GS_INLINE float largest_lane(vfloat v) {
    v = larger(v, (vfloat)SHUFFLE((vint)v, (vint)v, 2, 3, 0, 1));
    return GS_MAX(v[0], v[1]);
}

/* Changing widths */

/* LANES 16-bit values, one to a lane without sign. */
GS_INLINE vint widen_shorts(const void *from) {
    uint64_t __attribute__((vector_size(VECTOR_BYTES))) shorts = {0};
    uint64_t four;
    memcpy(&four, from, sizeof four);
    shorts[0] = four;
    return (vint)SHUFFLE((vushort)shorts, (vushort){0}, 0, 8, 1, 9, 2, 10, 3, 11);
}

GS_INLINE vfloat splat_half(gs_half half) { return splat(gs_half_to_float(half)); }

GS_INLINE vfloat load_halves(const void *from) {
    vint halves = widen_shorts(from), size = halves & 0x7fff;
    vint normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & 112 << 23);
    return (vfloat)(pick_bits(size < 0x400, (vint)(to_float(size) * 0x1p-24f), normal) |
                    shift_left(halves & 0x8000, 16));
}

/* One half every `stride` bytes for the first `count` lanes, then zeros. */
GS_INLINE vfloat gather_halves(const uint8_t *from, int stride, int count) {
    gs_half halves[LANES] = {0};
    for (int i = 0; i < GS_MIN(count, LANES); i++) memcpy(&halves[i], from + i * stride, sizeof(gs_half));
    return load_halves(halves);
}

GS_INLINE void store_halves(gs_half *to, vfloat v) {
    for (int i = 0; i < LANES; i++) to[i] = gs_half_from_float(v[i]);
}

/* Four vectors of values within int8 as one vector of bytes, in order. */
GS_INLINE vint narrow_to_bytes(const vint v[4]) {
    vbyte bytes;
    for (int i = 0; i < VECTOR_BYTES; i++) bytes[i] = (uint8_t)v[i / LANES][i % LANES];
    return (vint)bytes;
}

/* Lane j of v[i] trades places with lane i of v[j]. */
GS_INLINE void transpose(vint v[LANES]) {
    vint a = SHUFFLE(v[0], v[1], 0, 4, 1, 5), b = SHUFFLE(v[0], v[1], 2, 6, 3, 7);
    vint c = SHUFFLE(v[2], v[3], 0, 4, 1, 5), d = SHUFFLE(v[2], v[3], 2, 6, 3, 7);
    v[0] = SHUFFLE(a, c, 0, 1, 4, 5);
    v[1] = SHUFFLE(a, c, 2, 3, 6, 7);
    v[2] = SHUFFLE(b, d, 0, 1, 4, 5);
    v[3] = SHUFFLE(b, d, 2, 3, 6, 7);
}

/* Codes of a block of 32, one to a byte, from value `at` on */

GS_INLINE vint low_nibbles(const uint8_t low[16], int at) { return shift_right(load_bits(low), at / 4) & 0x0f0f0f0f; }

/* 16 where the value's bit is set. */
GS_INLINE vint fifth_bits(const uint8_t high[4], int at) {
    const uint8_t *two = high + at / 8;
    const vbyte bits = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    vbyte spread =
        (vbyte)(vuint){two[0] * 0x01010101u, two[0] * 0x01010101u, two[1] * 0x01010101u, two[1] * 0x01010101u};
    return (vint)((spread & bits) == bits) & 0x10101010;
}

/* Scales of a block of 256 */

GS_INLINE vint widen_bytes(const uint8_t *from) { return (vint){from[0], from[1], from[2], from[3]}; }

/* From the start of a Q4_K or Q5_K block: for each group from `first` on, 16 * its scale | 16 * its min << 16. */
GS_INLINE vint six_bit_pairs(const uint8_t header[16], int first) {
    const vint early = widen_bytes(header + 4) | widen_bytes(header + 8) << 16, nibbles = widen_bytes(header + 12);
    return (first ? ((nibbles | nibbles << 12) & 0x000f000f) | (early >> 2 & 0x00300030) : early & 0x003f003f) << 4;
}

/* Dot products of bytes
 *
 * A lane of a `partial` is a running sum of products, four at a time. For narrow codes, unsigned and of up to 6 bits,
 * it is two int16 that may wrap around as long as they end in range. For wide codes, signed bytes, it is one int32. */
typedef vint partial;

GS_INLINE vint add_pairs(vint v) { return (shift_left(v, 16) >> 16) + (v >> 16); }

GS_INLINE partial dot4(vint codes, vint activations, bool wide) {
    vushort c = (vushort)codes, a = (vushort)activations;
    vushort even = wide ? (vushort)((vshort)(c << 8) >> 8) : c & 255, odd = wide ? (vushort)((vshort)c >> 8) : c >> 8;
    vint pairs = (vint)(even * (vushort)((vshort)(a << 8) >> 8) + odd * (vushort)((vshort)a >> 8));
    return wide ? add_pairs(pairs) : pairs;
}

GS_INLINE partial add_partials(partial a, partial b, bool wide) {
    return wide ? a + b : (vint)((vushort)a + (vushort)b);
}
GS_INLINE partial subtract_narrow(partial a, partial b) { return (vint)((vushort)a - (vushort)b); }
GS_INLINE vfloat finish_partial(partial sum, bool wide) { return to_float(wide ? sum : add_pairs(sum)); }

/* `pieces` covers LANES runs of 32 values. Lane j of halves[h] becomes the sum of half h of run j. */
GS_INLINE void sum_halves(const partial pieces[8], bool wide, partial halves[2]) {
    GS_UNROLL
    for (int h = 0; h < 2; h++) {
        partial v[LANES] = {pieces[h], pieces[2 + h], pieces[4 + h], pieces[6 + h]};
        transpose(v);
        halves[h] = add_partials(add_partials(v[0], v[1], wide), add_partials(v[2], v[3], wide), wide);
    }
}
