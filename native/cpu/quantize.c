/* Encodes floats as any type that we run.
 *
 * A lane holds a whole block, so the search reads like scalar code and never mixes lanes. With no fused multiply-add
 * and no fast math either, every variant rounds alike and writes the same bytes. */
#include "cpu/decode.h"
#include "cpu/steps.h"

/* Values that share a scale, and the range of their codes less the type's zero. */
typedef struct {
    const vfloat *x;
    int count, lowest, highest;
    bool has_min;
    vfloat w[RUN], wx[RUN]; /* how much each value's error counts, and that times the value */
    vfloat sum_w, sum_wx;
} group;

/* value = scale * code - min */
typedef struct {
    vfloat scale, min;
} grid;

/* Weighted sums over a group of code, code^2 and code * value. */
typedef struct {
    vfloat c, cc, cx;
} moments;

GS_INLINE vfloat nearest(vfloat v) { return v + ROUNDER - ROUNDER; }
GS_INLINE vfloat ratio(vfloat a, vfloat b) { return pick(b != 0, a / b, splat(0)); }
GS_INLINE vfloat farther_from_zero(vfloat a, vfloat b) { return pick(magnitude(b) > magnitude(a), b, a); }

GS_INLINE vfloat round_to_half(vfloat v) {
    gs_half halves[LANES];
    store_halves(halves, v);
    return load_halves(halves);
}

/* Large weights matter more to a model's answers than their squared error says, so they count for more. The mean
 * keeps that mild: with less of it, the plain squared error rises above llama-quantize's. */
GS_INLINE void describe_group(group *g, gs_type type, const vfloat *x) {
    const gs_layout layout = gs_layout_of(type);
    g->x = x, g->count = layout.group, g->has_min = layout.has_mins;
    g->lowest = -layout.zero, g->highest = (1 << layout.bits) - 1 - layout.zero;
    vfloat mean = splat(0);
    for (int i = 0; i < g->count; i++) mean += magnitude(x[i]) * (1.f / layout.group);
    g->sum_w = g->sum_wx = splat(0);
    for (int i = 0; i < g->count; i++) {
        g->sum_w += g->w[i] = 2 * mean + magnitude(x[i]);
        g->sum_wx += g->wx[i] = g->w[i] * x[i];
    }
}

GS_INLINE vfloat nearest_code(const group *g, int i, vfloat inverse_scale, vfloat min) {
    return nearest(clamp((g->has_min ? g->x[i] + min : g->x[i]) * inverse_scale, g->lowest, g->highest));
}

GS_INLINE moments round_onto(const group *g, grid on) {
    const vfloat inverse_scale = ratio(splat(1), on.scale);
    moments m = {0};
    for (int i = 0; i < g->count; i++) {
        vfloat code = nearest_code(g, i, inverse_scale, on.min), weighted = g->w[i] * code;
        m.c += weighted, m.cc += weighted * code, m.cx += g->wx[i] * code;
    }
    return m;
}

/* The weighted squared error of these codes on this grid, less a constant of the group. */
GS_INLINE vfloat error_of(const group *g, moments m, grid on) {
    vfloat error = on.scale * (on.scale * m.cc - 2 * m.cx);
    return g->has_min ? error + on.min * (on.min * g->sum_w + 2 * (g->sum_wx - on.scale * m.c)) : error;
}

/* The least-squares grid for these codes. Formats cannot hold a negative min. */
GS_INLINE grid best_grid(const group *g, moments m) {
    grid through_zero = {ratio(m.cx, m.cc), splat(0)};
    if (!g->has_min) return through_zero;
    vfloat determinant = g->sum_w * m.cc - m.c * m.c;
    vfloat scale = (g->sum_w * m.cx - g->sum_wx * m.c) / determinant,
           min = (m.c * m.cx - m.cc * g->sum_wx) / determinant;
    vint usable = (determinant > 0) & (min > 0) & (scale >= 0);
    return (grid){pick(usable, scale, through_zero.scale), pick(usable, min, through_zero.min)};
}

GS_INLINE void keep_better(grid *best, vfloat *least, grid candidate, vfloat error) {
    vint better = error < *least;
    *best = (grid){pick(better, candidate.scale, best->scale), pick(better, candidate.min, best->min)};
    *least = pick(better, error, *least);
}

enum { STRETCHES = 8 };
#define STRETCH_IN_CODES 0.15f

/* Stretches the group's range over a little more or less than all the codes, and fits a grid to each rounding. */
GS_INLINE grid search_grid(const group *g) {
    vfloat low = splat(0), high = splat(0);
    for (int i = 0; i < g->count; i++) low = smaller(low, g->x[i]), high = larger(high, g->x[i]);
    const vfloat range = g->has_min ? high - low : -farther_from_zero(low, high), min = g->has_min ? -low : splat(0);
    const float steps = g->has_min ? g->highest : -g->lowest;
    grid best = {range / steps, min};
    vfloat least = error_of(g, round_onto(g, best), best);
    for (int i = -STRETCHES; i <= STRETCHES; i++) {
        moments m = round_onto(g, (grid){range / (steps + (float)i * STRETCH_IN_CODES), min});
        grid fitted = best_grid(g, m);
        keep_better(&best, &least, fitted, error_of(g, m, fitted));
    }
    return best;
}

/* A block of 256 stores each group's grid as small multiples of `unit`. Returns the best multiples near `wanted`. */
GS_INLINE grid search_multiples(const group *g, grid wanted, grid unit) {
    const float lowest = g->has_min ? 0 : -128, highest = g->has_min ? 63 : 127;
    const grid near = {nearest(clamp(ratio(wanted.scale, unit.scale), lowest, highest)),
                       nearest(clamp(ratio(wanted.min, unit.min), 0, 63))};
    grid best = near;
    vfloat least = splat(INFINITY);
    for (int i = -1; i <= 1; i++)
        for (int j = -g->has_min; j <= g->has_min; j++) {
            grid multiples = {clamp(near.scale + (float)i, lowest, highest), clamp(near.min + (float)j, 0, 63)};
            grid on = {multiples.scale * unit.scale, multiples.min * unit.min};
            keep_better(&best, &least, multiples, error_of(g, round_onto(g, on), on));
        }
    return best;
}

/* LANES blocks, in the terms of gs_block_fields. */
typedef struct {
    grid unit, multiples[SPAN / 16];
    vint codes[SPAN];
} encoded;

GS_INLINE void search_block(gs_type type, const vfloat *x, encoded *e) {
    const gs_layout layout = gs_layout_of(type);
    const int groups = layout.values / layout.group;
    grid wanted[SPAN / 16], largest = {0};
    group g;
    for (int i = 0; i < groups; i++) {
        describe_group(&g, type, x + i * layout.group);
        wanted[i] = search_grid(&g);
        largest = (grid){farther_from_zero(largest.scale, wanted[i].scale), larger(largest.min, wanted[i].min)};
    }
    const float top = groups == 1 ? 1 : layout.has_mins ? 63 : -128;
    e->unit = (grid){round_to_half(largest.scale / top), round_to_half(largest.min / top)};
    for (int i = 0; i < groups; i++) {
        describe_group(&g, type, x + i * layout.group);
        const grid times = e->multiples[i] =
            groups == 1 ? (grid){splat(1), splat(1)} : search_multiples(&g, wanted[i], e->unit);
        const vfloat inverse_scale = ratio(splat(1), times.scale * e->unit.scale), min = times.min * e->unit.min;
        for (int k = 0; k < layout.group; k++)
            e->codes[i * layout.group + k] = nearest_int(nearest_code(&g, k, inverse_scale, min)) + layout.zero;
    }
}

/* At eight bits a search gains nothing that a model shows. */
static void round_q8_0(const vfloat *x, encoded *e) {
    vfloat largest = splat(0);
    for (int i = 0; i < RUN; i++) largest = larger(largest, magnitude(x[i]));
    e->unit = (grid){round_to_half(largest / 127), splat(0)};
    e->multiples[0] = (grid){splat(1), splat(1)};
    const vfloat inverse_scale = ratio(splat(1), e->unit.scale);
    for (int i = 0; i < RUN; i++) e->codes[i] = nearest_int(clamp(x[i] * inverse_scale, -127, 127));
}

GS_INLINE bool pack_lanes(gs_type type, const encoded *e, int blocks, uint8_t *target) {
    const gs_layout layout = gs_layout_of(type);
    gs_block_fields fields[LANES];
    for (int at = 0; at < layout.values; at += VECTOR_BYTES) {
        vint words[LANES];
        for (int i = 0; i < LANES; i++) {
            words[i] = (vint){0};
            for (int byte = 0; byte < 4; byte++) words[i] |= shift_left(e->codes[at + 4 * i + byte] & 255, 8 * byte);
        }
        transpose(words);
        for (int lane = 0; lane < LANES; lane++) store_bits(fields[lane].codes + at, words[lane]);
    }
    for (int lane = 0; lane < blocks; lane++) {
        if (!isfinite(e->unit.scale[lane]) || !isfinite(e->unit.min[lane])) return false;
        fields[lane].d = gs_half_from_float(e->unit.scale[lane]);
        fields[lane].dmin = gs_half_from_float(e->unit.min[lane]);
        for (int i = 0; i < layout.values / layout.group; i++) {
            fields[lane].scales[i] = (int8_t)e->multiples[i].scale[lane];
            fields[lane].mins[i] = (int8_t)e->multiples[i].min[lane];
        }
        gs_pack_block(type, &fields[lane], target + lane * layout.bytes);
    }
    return true;
}

/* Each encoder takes up to LANES blocks, and returns whether the type could hold them. */

GS_INLINE bool encode_blocks(gs_type type, const float *values, int count, uint8_t *target) {
    const int size = gs_layout_of(type).values, blocks = count / size;
    vfloat x[SPAN];
    for (int at = 0; at < size; at += LANES) {
        vint v[LANES];
        for (int lane = 0; lane < LANES; lane++) v[lane] = load_bits(values + GS_MIN(lane, blocks - 1) * size + at);
        transpose(v);
        for (int i = 0; i < LANES; i++) x[at + i] = (vfloat)v[i];
    }
    encoded e;
    if (type == GS_Q8_0) round_q8_0(x, &e);
    else search_block(type, x, &e);
    return pack_lanes(type, &e, blocks, target);
}

GS_INLINE bool encode_floats(gs_type type, const float *values, int count, uint8_t *target) {
    uint16_t shorts[LANES * SPAN], infinite = 0;
    const uint16_t exponent = type == GS_F16 ? 0x7c00 : 0x7f80;
    for (int i = 0; type == GS_F16 && i < count; i += LANES) store_halves(shorts + i, load(values + i));
    for (int i = 0; type == GS_BF16 && i < count; i++) /* to nearest, ties to even */
        shorts[i] = (gs_float_bits(values[i]) + 0x7fff + (gs_float_bits(values[i]) >> 16 & 1)) >> 16;
    for (int i = 0; type != GS_F32 && i < count; i++) infinite |= (shorts[i] & exponent) == exponent;
    memcpy(target, type == GS_F32 ? (const void *)values : shorts, gs_bytes_of(type, count));
    return !infinite;
}

#define CALL(type)                                                                                                     \
    fits = (gs_is_float(type) ? encode_floats(type, values, taken, to) : encode_blocks(type, values, taken, to))

gs_encoding gs_encode(gs_type source_type, const void *source, size_t count, gs_type target_type, void *target) {
    const size_t stride = LANES * (gs_is_float(target_type) ? SPAN : gs_layout_of(target_type).values);
    for (size_t at = 0; at < count; at += stride) {
        const int taken = (int)GS_MIN(stride, count - at);
        float values[LANES * SPAN];
        vfloat poison = splat(0); /* 0 * x is 0 only for a finite x */
        for (int i = 0; i < taken; i += LANES) {
            store(values + i, decode_some_floats(source_type, source, at + i, taken - i));
            poison += load(values + i) * 0;
        }
        if (sum_of_lanes(poison) != 0) return GS_NOT_FINITE;
        uint8_t *to = (uint8_t *)target + gs_bytes_of(target_type, at);
        bool fits = false;
        switch (target_type) {
            GS_EACH_FLOAT_TYPE(SPECIALIZE)
            GS_EACH_QUANTIZED_TYPE(SPECIALIZE)
        }
        if (!fits) return GS_TOO_LARGE;
    }
    return GS_ENCODED;
}
