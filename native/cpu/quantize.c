/* Encodes floats as any type that we write, and has the searches of the scalar types. */
#include <float.h>

#include "cpu/quantize_lanes.h"
#include "format/codebooks.h"

/* Values that share a scale, and the range of their codes less the type's zero. */
typedef struct {
    const vfloat *x;
    int count, lowest, highest;
    bool has_min, has_table;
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

GS_INLINE vfloat farther_from_zero(vfloat a, vfloat b) { return pick(magnitude(b) > magnitude(a), b, a); }

/* Large weights, and outliers most of all, matter more to a model's answers than their squared error says, so they
 * count for more. The constant keeps that mild: with less of it, the plain squared error passes llama-quantize's. */
GS_INLINE void describe_group(group *g, gs_layout layout, const vfloat *x, const vfloat *importance) {
    g->has_table = layout.has_table;
    g->has_min = layout.has_mins;
    g->x = x;
    g->count = layout.group;
    g->lowest = -layout.zero;
    g->highest = (1 << layout.bits) - 1 - layout.zero;
    vfloat mean = splat(0);
    for (int i = 0; i < g->count; i++) mean += magnitude(x[i]) * (1.f / (float)layout.group);
    const vfloat inverse_mean = pick(mean > FLT_MIN, 1 / mean, splat(0));
    g->sum_w = g->sum_wx = splat(0);
    for (int i = 0; i < g->count; i++) {
        const vfloat size = x[i] * inverse_mean, square = size * size;
        const vfloat own = (g->has_table ? 3.f : 8.f) + square + square * square * 0.1f;
        g->w[i] = importance ? own * importance[i] : own;
        g->wx[i] = g->w[i] * x[i];
        g->sum_w += g->w[i];
        g->sum_wx += g->wx[i];
    }
}

/* How many of the table's midpoints a value lies above. With `as_level`, the level that those add up to. */
static __attribute__((noinline)) vfloat search_table(vfloat v, bool as_level) {
    vint steps = {0};
    GS_UNROLL
    for (int i = 1; i < 16; i++) {
        const int low = gs_table_level(i - 1), high = gs_table_level(i);
        steps += (v > (float)(low + high) / 2) & ((high - low) << 8 | 1);
    }
    return to_float(as_level ? (steps >> 8) + gs_table_level(0) : steps & 255);
}

GS_INLINE vfloat nearest_code(const group *g, int i, vfloat inverse_scale, vfloat min, bool as_level) {
    const vfloat v = (g->has_min ? g->x[i] + min : g->x[i]) * inverse_scale;
    return g->has_table ? search_table(v, as_level) : nearest(clamp(v, g->lowest, g->highest));
}

/* `raised` may be NULL. Else it has the values plus the grid's min, none of them negative, which saves two steps. */
GS_INLINE moments round_onto(const group *g, grid on, const vfloat *raised) {
    const vfloat inverse_scale = ratio(splat(1), on.scale);
    moments m = {0};
#pragma GCC unroll 4
    for (int i = 0; i < g->count; i++) {
        const vfloat code = raised ? nearest(smaller(raised[i] * inverse_scale, splat(g->highest)))
                                   : nearest_code(g, i, inverse_scale, on.min, true);
        const vfloat weighted = g->w[i] * code;
        m.c += weighted;
        m.cc += weighted * code;
        m.cx += g->wx[i] * code;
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
    vfloat scale = (g->sum_w * m.cx - g->sum_wx * m.c) / determinant;
    vfloat min = (m.c * m.cx - m.cc * g->sum_wx) / determinant;
    vint usable = (determinant > 0) & (min > 0) & (scale >= 0);
    return (grid){pick(usable, scale, through_zero.scale), pick(usable, min, through_zero.min)};
}

GS_INLINE void keep_better(grid *best, vfloat *least, grid candidate, vfloat error) {
    vint better = error < *least;
    *best = (grid){pick(better, candidate.scale, best->scale), pick(better, candidate.min, best->min)};
    *least = pick(better, error, *least);
}

enum { STRETCHES = 8, STRETCHED = 2 * STRETCHES + 1, REFITS = 2 };
#define STRETCH_IN_CODES 0.15f

/* Stretches the group's range over a little more or less than all the codes, and fits a grid to each rounding. A table
 * is not symmetric, so both of its ends are tried. With few codes, the best grid is then rounded onto and fitted again.
 *
 * Here and in search_multiples, making the grids, rounding onto them and comparing are three loops. Joined, they are
 * about a tenth slower. */
GS_INLINE grid search_grid(const group *g) {
    vfloat low = splat(0), high = splat(0);
    for (int i = 0; i < g->count; i++) {
        low = smaller(low, g->x[i]);
        high = larger(high, g->x[i]);
    }
    const vfloat range = g->has_min ? high - low : -farther_from_zero(low, high), min = g->has_min ? -low : splat(0);
    grid stretched[STRETCHED], best = {splat(0), splat(0)};
    moments of_stretched[STRETCHED];
    GS_LOOP
    for (int i = 0; i < STRETCHED; i++) {
        const float stretch = (float)(i - STRETCHES) * STRETCH_IN_CODES;
        const float steps = g->has_table ? (float)-gs_table_level(i % 2 * 15) * (1.04f + stretch / 6)
                                         : (float)(g->has_min ? g->highest : -g->lowest) + stretch;
        stretched[i] = (grid){range / steps, min};
    }
    vfloat raised[RUN];
    for (int i = 0; i < g->count; i++) raised[i] = g->x[i] + min;
    GS_LOOP
    for (int i = 0; i < STRETCHED; i++) of_stretched[i] = round_onto(g, stretched[i], g->has_min ? raised : NULL);
    const int tries = STRETCHED + (g->has_table || g->highest - g->lowest < 8 ? REFITS : 0);
    vfloat least = splat(INFINITY);
    GS_LOOP
    for (int i = 0; i < tries; i++) {
        const moments m = i < STRETCHED ? of_stretched[i] : round_onto(g, best, NULL);
        const grid fitted = best_grid(g, m);
        if (i == STRETCHES) /* equal values have no fit */
            keep_better(&best, &least, stretched[i], error_of(g, m, stretched[i]));
        keep_better(&best, &least, fitted, error_of(g, m, fitted));
    }
    return best;
}

/* A block of 256 stores each group's grid as small multiples of `unit`. Returns the best multiples near `wanted`. */
GS_INLINE grid search_multiples(const group *g, int farthest, grid wanted, grid unit) {
    const float lowest = GS_MIN(farthest, 0), highest = farthest < 0 ? -farthest - 1 : farthest;
    const grid near = {nearest(clamp(ratio(wanted.scale, unit.scale), lowest, highest)),
                       nearest(clamp(ratio(wanted.min, unit.min), 0, highest))};
    const int neighbours = g->has_min ? 9 : 3;
    grid multiples[9], on[9], best = near;
    moments m[9];
    GS_LOOP
    for (int i = 0; i < neighbours; i++) {
        multiples[i] = (grid){clamp(near.scale + (float)(i % 3 - 1), lowest, highest),
                              clamp(near.min + (float)(i / 3 - 1), 0, highest)};
        on[i] = (grid){multiples[i].scale * unit.scale, multiples[i].min * unit.min};
    }
    GS_LOOP
    for (int i = 0; i < neighbours; i++) m[i] = round_onto(g, on[i], NULL);
    vfloat least = splat(INFINITY);
    for (int i = 0; i < neighbours; i++) keep_better(&best, &least, multiples[i], error_of(g, m[i], on[i]));
    return best;
}

/* LANES blocks, in the terms of gs_block_fields. */
typedef struct {
    grid unit, multiples[SPAN / 16];
    vint exponent; /* MXFP4's, whose unit is left 0 */
    vint codes[SPAN];
} encoded;

GS_INLINE void search_block(gs_layout layout, const vfloat *x, const vfloat *importance, encoded *e) {
    const int groups = layout.values / layout.group;
    grid wanted[SPAN / 16], largest = {0};
    group g;
    for (int i = 0; i < groups; i++) {
        describe_group(&g, layout, x + i * layout.group, importance ? importance + i * layout.group : NULL);
        wanted[i] = search_grid(&g);
        largest = (grid){farther_from_zero(largest.scale, wanted[i].scale), larger(largest.min, wanted[i].min)};
    }
    const float top = layout.farthest_scale;
    e->unit = (grid){round_to_half(largest.scale / top), round_to_half(largest.min / top)};
    for (int i = 0; i < groups; i++) {
        describe_group(&g, layout, x + i * layout.group, importance ? importance + i * layout.group : NULL);
        const grid times =
            groups == 1 ? (grid){splat(1), splat(1)} : search_multiples(&g, layout.farthest_scale, wanted[i], e->unit);
        e->multiples[i] = times;
        const vfloat inverse_scale = ratio(splat(1), times.scale * e->unit.scale), min = times.min * e->unit.min;
        for (int k = 0; k < layout.group; k++)
            e->codes[i * layout.group + k] = nearest_int(nearest_code(&g, k, inverse_scale, min, false)) + layout.zero;
    }
}

/* Eight bits need no fit. The largest value lands on each of the highest codes in turn, and the luckiest is kept. */
static void round_q8_0(const vfloat *x, const vfloat *importance, encoded *e) {
    vfloat largest = splat(0), least = splat(INFINITY);
    for (int i = 0; i < RUN; i++) largest = larger(largest, magnitude(x[i]));
    e->unit = (grid){splat(INFINITY), splat(0)};
    for (int top = 127; top > 121; top--) {
        const vfloat scale = round_to_half(largest / (float)top), inverse_scale = ratio(splat(1), scale);
        vfloat error = splat(0);
        for (int i = 0; i < RUN; i++) {
            const vfloat off = x[i] - scale * nearest(clamp(x[i] * inverse_scale, -127, 127));
            error += importance ? off * off * importance[i] : off * off;
        }
        keep_better(&e->unit, &least, (grid){scale, splat(0)}, error);
    }
    e->multiples[0] = (grid){splat(1), splat(1)};
    const vfloat inverse_scale = ratio(splat(1), e->unit.scale);
    for (int i = 0; i < RUN; i++) e->codes[i] = nearest_int(clamp(x[i] * inverse_scale, -127, 127));
}

/* The levels 0, 1, 2, 3, 4, 6, 8 and 12 are floats with one bit of fraction. Adding 2^22 times a size's power of two
 * rounds off the other bits, with ties to even. */
GS_INLINE vfloat nearest_fp4(vfloat size) {
    const vfloat bounded = smaller(size, splat(GS_LARGEST_FP4_LEVEL));
    const vfloat rounder = (vfloat)((vint)larger(bounded, splat(2)) & 0x7f800000) * 0x1p22f;
    return bounded + rounder - rounder;
}

/* Levels lie 1 apart up to code 4, then 2 apart up to code 6, and then 4. */
GS_INLINE vint fp4_code(vfloat level, vint is_negative) {
    return nearest_int(smaller(level, smaller(level / 2 + 2, level / 4 + 4))) | (is_negative & GS_FP4_SIGN);
}

/* The inverse of gs_mxfp4_scale, for exponents from 2 to 254. */
GS_INLINE vfloat inverse_mxfp4_scale(vint exponent) { return (vfloat)shift_left(255 - exponent, 23); }

/* A scale is a power of two. The usual one puts the largest value between 8 and 16, where the levels end at 12, so
 * its two neighbours are tried too. Values that are MXFP4 already come back exactly. */
static void round_mxfp4(const vfloat *x, const vfloat *importance, encoded *e) {
    vfloat largest = splat(0), least = splat(INFINITY);
    for (int i = 0; i < RUN; i++) largest = larger(largest, magnitude(x[i]));
    const vint usual = shift_right((vint)larger(largest, splat(0x1p-122f)), 23) - 2; /* from 3 to 252 */
    e->exponent = usual;
    static const int SHIFTS[] = {0, 1, -1};
    for (int k = 0; k < GS_COUNT(SHIFTS); k++) {
        const vint exponent = usual + SHIFTS[k];
        const vfloat inverse_scale = inverse_mxfp4_scale(exponent);
        const vfloat in_usual_steps = inverse_mxfp4_scale(usual) / inverse_scale;
        vfloat error = splat(0);
        for (int i = 0; i < RUN; i++) {
            const vfloat size = magnitude(x[i]) * inverse_scale;
            const vfloat off = (size - nearest_fp4(size)) * in_usual_steps;
            error += importance ? off * off * importance[i] : off * off;
        }
        const vint better = (error < least) & (exponent < 253); /* from there on, a level may be past any float */
        e->exponent = pick_bits(better, exponent, e->exponent);
        least = pick(better, error, least);
    }
    e->unit = e->multiples[0] = (grid){splat(0), splat(0)};
    for (int i = 0; i < RUN; i++)
        e->codes[i] = fp4_code(nearest_fp4(magnitude(x[i]) * inverse_mxfp4_scale(e->exponent)), x[i] < 0);
}

/* Of a byte below GS_NVFP4_NAN. */
GS_INLINE vfloat nvfp4_scale(vint byte) {
    return pick(byte < 8, to_float(byte) * 0x1p-10f, (vfloat)(shift_left(byte, 20) + (119 << 23)));
}

/* A scale has eight steps to a power of two. Those are tried that put a group's largest value between 14 and 7. */
static void round_nvfp4(const vfloat *x, const vfloat *importance, encoded *e) {
    const float most = GS_LARGEST_FP4_LEVEL * gs_nvfp4_scale(GS_NVFP4_NAN - 1);
    e->unit = (grid){splat(0), splat(0)};
    for (int at = 0; at < 64; at += 16) {
        vfloat largest = splat(0), least = splat(INFINITY);
        for (int i = at; i < at + 16; i++) largest = larger(largest, magnitude(x[i]));
        e->unit.scale = pick(largest > most, splat(INFINITY), e->unit.scale);
        const vfloat wanted = largest / GS_LARGEST_FP4_LEVEL;
        const vfloat usual =
            pick(wanted < 0x1p-7f, wanted * 0x1p10f, to_float(shift_right((vint)wanted, 20) - 119 * 8));
        grid best = {splat(0), splat(0)};
        GS_LOOP
        for (int step = -1; step < 8; step++) {
            const vfloat byte = nearest(clamp(usual + (float)step, 0, GS_NVFP4_NAN - 1));
            const vfloat scale = nvfp4_scale(nearest_int(byte)), inverse_scale = ratio(splat(1), scale);
            vfloat error = splat(0);
            GS_LOOP
            for (int i = at; i < at + 16; i++) {
                const vfloat size = magnitude(x[i]), off = size - scale * nearest_fp4(size * inverse_scale);
                error += importance ? off * off * importance[i] : off * off;
            }
            keep_better(&best, &least, (grid){byte, splat(0)}, error);
        }
        e->multiples[at / 16] = best;
        const vfloat inverse_scale = ratio(splat(1), nvfp4_scale(nearest_int(best.scale)));
        GS_LOOP
        for (int i = at; i < at + 16; i++)
            e->codes[i] = fp4_code(nearest_fp4(magnitude(x[i]) * inverse_scale), x[i] < 0);
    }
}

/* Gives value i the code that comes nearest under the scales that have been chosen. Returns what it stands for. */
static vfloat round_again(gs_type type, gs_layout layout, encoded *e, int i, vfloat wanted) {
    const grid times = e->multiples[i / layout.group];
    if (type == GS_MXFP4 || type == GS_NVFP4) {
        const vfloat scale =
            type == GS_MXFP4 ? 1 / inverse_mxfp4_scale(e->exponent) : nvfp4_scale(nearest_int(times.scale));
        const vfloat level = nearest_fp4(ratio(magnitude(wanted), scale));
        e->codes[i] = fp4_code(level, wanted < 0);
        return level * pick(wanted < 0, -scale, scale);
    }
    const vfloat scale = times.scale * e->unit.scale, min = layout.has_mins ? times.min * e->unit.min : splat(0);
    const vfloat steps = ratio(wanted + min, scale);
    const int highest = type == GS_Q8_0 ? 127 : (1 << layout.bits) - 1 - layout.zero;
    const vfloat code = layout.has_table ? search_table(steps, false)
                                         : nearest(clamp(steps, type == GS_Q8_0 ? -127 : -layout.zero, highest));
    e->codes[i] = nearest_int(code) + layout.zero;
    return (layout.has_table ? search_table(steps, true) : code) * scale - min;
}

static void round_with_feedback(gs_type type, vfloat *x, gs_importance given, encoded *e) {
    const gs_layout layout = gs_layout_of(type);
    for (int turn = 0; turn < layout.values; turn++) {
        const int i = given.order[turn];
        const vfloat off = x[i] - round_again(type, layout, e, i, x[i]);
        const float *shares = given.feedback + i * layout.values;
        for (int later = turn + 1; later < layout.values; later++) {
            const int to = given.order[later];
            x[to] += off * shares[to];
        }
    }
}

static bool pack_lanes(gs_type type, const encoded *e, int blocks, uint8_t *target) {
    const gs_layout layout = gs_layout_of(type);
    gs_block_fields fields[LANES];
    for (int at = 0; at < layout.values; at += VECTOR_BYTES) {
        vint words[LANES];
        for (int i = 0; i < LANES; i++) {
            words[i] = (vint){0};
            if (at + 4 * i >= layout.values) continue; /* a block may have fewer values than a vector has bytes */
            for (int byte = 0; byte < 4; byte++) words[i] |= shift_left(e->codes[at + 4 * i + byte] & 255, 8 * byte);
        }
        transpose(words);
        for (int lane = 0; lane < LANES; lane++) store_bits(fields[lane].codes + at, words[lane]);
    }
    for (int lane = 0; lane < blocks; lane++) {
        if (!isfinite(e->unit.scale[lane]) || !isfinite(e->unit.min[lane])) return false;
        fields[lane].d = gs_half_from_float(e->unit.scale[lane]);
        fields[lane].dmin = gs_half_from_float(e->unit.min[lane]);
        if (type == GS_MXFP4) fields[lane].exponent = (uint8_t)e->exponent[lane];
        for (int i = 0; i < layout.values / layout.group; i++) {
            fields[lane].scales[i] = (int8_t)e->multiples[i].scale[lane];
            fields[lane].mins[i] = (int8_t)e->multiples[i].min[lane];
        }
        gs_pack_block(type, &fields[lane], target + lane * layout.bytes);
    }
    return true;
}

/* Puts a block in each lane, from value `first` on. The values repeat after `period`, which is whole blocks. */
static void into_lanes(const float *values, size_t first, size_t period, int size, int blocks, vfloat *x) {
    const float *starts[LANES];
    size_t start = first % period;
    for (int lane = 0; lane < LANES; lane++) {
        starts[lane] = values + start;
        if (lane + 1 < blocks) start = start + size < period ? start + size : 0;
    }
    for (int at = 0; at < size; at += LANES) {
        vint v[LANES];
        for (int lane = 0; lane < LANES; lane++) v[lane] = load_bits(starts[lane] + at);
        transpose(v);
        for (int i = 0; i < LANES; i++) x[at + i] = (vfloat)v[i];
    }
}

/* The same layout with its kind as constants, so that the search is compiled once for each kind. */
GS_INLINE gs_layout of_kind(gs_layout layout, bool has_table, bool has_mins) {
    layout.has_table = has_table;
    layout.has_mins = has_mins;
    return layout;
}

/* Each encoder takes up to LANES blocks, and returns whether the type could hold them. */

static bool encode_blocks(gs_type type, const float *values, int count, gs_importance importance, size_t at,
                          uint8_t *target) {
    const gs_layout layout = gs_layout_of(type);
    const int blocks = count / layout.values;
    vfloat x[SPAN], weights[SPAN];
    into_lanes(values, 0, count, layout.values, blocks, x);
    if (importance.values) into_lanes(importance.values, at, importance.count, layout.values, blocks, weights);
    const vfloat *w = importance.values ? weights : NULL;
    if (gs_has_codebook(type)) return gs_encode_with_codebook(type, x, w, importance.feedback, blocks, target);
    encoded e;
    if (type == GS_Q8_0) round_q8_0(x, w, &e);
    else if (type == GS_MXFP4) round_mxfp4(x, w, &e);
    else if (type == GS_NVFP4) round_nvfp4(x, w, &e);
    else if (layout.has_table) search_block(of_kind(layout, true, false), x, w, &e);
    else if (layout.has_mins) search_block(of_kind(layout, false, true), x, w, &e);
    else search_block(of_kind(layout, false, false), x, w, &e);
    if (importance.feedback) round_with_feedback(type, x, importance, &e);
    return pack_lanes(type, &e, blocks, target);
}

GS_INLINE uint16_t round_to_bf16(float value) { /* to nearest, ties to even */
    const uint32_t bits = gs_float_bits(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* For F16 and BF16. */
GS_INLINE bool encode_shorts(gs_type type, const float *values, int count, uint8_t *target) {
    uint16_t shorts[LANES * SPAN], infinite = 0;
    if (type == GS_F16) {
        for (int i = 0; i < count; i += LANES) store_halves(shorts + i, load(values + i));
    } else {
        for (int i = 0; i < count; i++) shorts[i] = round_to_bf16(values[i]);
    }
    const uint16_t exponent = type == GS_F16 ? 0x7c00 : 0x7f80;
    for (int i = 0; i < count; i++) infinite |= (shorts[i] & exponent) == exponent;
    memcpy(target, shorts, gs_bytes_of(type, count));
    return !infinite;
}

/* Returns whether all are finite. Zeros fill the last vector. */
GS_INLINE bool widen_as(gs_type type, const void *source, int count, float *values) {
    const int exponent = 0x7f800000, whole = count / LANES * LANES;
    for (int i = 0; i < whole; i += LANES) store(values + i, decode_floats(type, source, i));
    if (whole < count) store(values + whole, decode_some_floats(type, source, whole, count - whole));
    vint faults = {0};
    for (int i = 0; i < count; i += LANES) faults |= (load_bits(values + i) & exponent) == exponent;
    return sum_of_lanes(to_float(faults)) == 0;
}

static bool widen(gs_type type, const void *source, int count, float *values) {
    if (type == GS_F32) return widen_as(GS_F32, source, count, values);
    return type == GS_F16 ? widen_as(GS_F16, source, count, values) : widen_as(GS_BF16, source, count, values);
}

gs_encoding gs_encode(gs_type source_type, const void *source, size_t count, gs_type target_type, void *target,
                      gs_importance importance) {
    const size_t stride = LANES * (gs_is_float(target_type) ? SPAN : gs_layout_of(target_type).values);
    for (size_t at = 0; at < count; at += stride) {
        const int taken = (int)GS_MIN(stride, count - at);
        float values[LANES * SPAN];
        if (!widen(source_type, (const uint8_t *)source + gs_bytes_of(source_type, at), taken, values))
            return GS_NOT_FINITE;
        uint8_t *to = (uint8_t *)target + gs_bytes_of(target_type, at);
        bool fits = true;
        switch (target_type) {
        case GS_F32: memcpy(to, values, gs_bytes_of(GS_F32, taken)); break;
        case GS_F16: fits = encode_shorts(GS_F16, values, taken, to); break;
        case GS_BF16: fits = encode_shorts(GS_BF16, values, taken, to); break;
        default: fits = encode_blocks(target_type, values, taken, importance, at, to);
        }
        if (!fits) return GS_TOO_LARGE;
    }
    return GS_ENCODED;
}
