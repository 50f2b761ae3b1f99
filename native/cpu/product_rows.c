/* Products that go along each row: one or two tokens with the commonest quantized types, or a few with floats. */
#include "cpu/product.h"

/* The file is mapped in small pages, and the CPU's own prefetcher stops at the end of each. */
enum { PREFETCH_BYTES = 8192, RUN_VECTORS = RUN / VECTOR_BYTES };

GS_INLINE void prefetch_ahead(const uint8_t *at, int bytes) {
    GS_UNROLL
    for (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch((const void *)((uintptr_t)at + PREFETCH_BYTES + i));
}

GS_INLINE vint bits_at(const uint8_t *bytes, int from, int count, int to) {
    return (vint)BIT_FIELD((vuint)load_bits(bytes), from, count, to);
}

/* The codes of one run of the span, from its value `at` on, one to a byte. */
GS_INLINE vint codes_of(gs_type type, const void *span, int run, int at) {
    const gs_q6_k *six = span;
    switch (type) {
    case GS_Q4_0: return low_nibbles(((const gs_q4_0 *)span)[run].low, at);
    case GS_Q4_K: return bits_at(((const gs_q4_k *)span)->low[run / 2] + at, run % 2 * 4, 4, 0);
    case GS_Q6_K:
        return bits_at(six->low[run / 4][run % 2] + at, run % 4 / 2 * 4, 4, 0) |
               bits_at(six->high[run / 4] + at, run % 4 * 2, 2, 4);
    default: return load_bits(((const gs_q8_0 *)span)[run].codes + at) ^ splat_byte(kernel_zero(type));
    }
}

/* As decode.h's run_scales, but with a run to a lane. */
typedef struct {
    vfloat scale[2], base;
} span_scales;

/* Those of LANES runs from `first` on. Any past the span's `runs` are 0. */
GS_INLINE span_scales scales_of(gs_type type, const uint8_t *span, int first, int runs) {
    const int block_bytes = gs_layout_of(type).bytes;
    if (type == GS_Q6_K) {
        const vint pairs = widen_shorts(span + offsetof(gs_q6_k, scales) + 2 * first);
        const float d = load_halves(span + block_bytes - LANES * sizeof(gs_half))[LANES - 1];
        return (span_scales){{to_float(shift_left(pairs, 24) >> 24) * d, to_float(shift_left(pairs, 16) >> 24) * d}};
    }
    if (type == GS_Q4_K) {
        const vint both = six_bit_pairs(span, first);
        const vfloat units =
            load_halves(span) * (vfloat){1.f / 16, -1.f / 16}; /* d and dmin; other lanes mean nothing */
        return (span_scales){{to_float(both & 0xffff) * units[0]}, to_float(both >> 16) * units[1]};
    }
    return (span_scales){
        {first < runs ? gather_halves(span + first * block_bytes, block_bytes, runs - first) : splat(0)}};
}

/* Adds LANES runs of a span, one to a lane. */
GS_INLINE vfloat add_runs(gs_type type, const uint8_t *span, int first, int runs, const activations *a, vfloat sum) {
    const bool bytes = has_bytes(type);
    const span_scales scales = scales_of(type, span, first, runs);
    partial pieces[8], halves[2];
    GS_UNROLL
    for (int i = 0; i < 8; i++) {
        const int run = first + i / RUN_VECTORS;
        const vint codes = run < runs ? codes_of(type, span, run, i % RUN_VECTORS * VECTOR_BYTES) : (vint){0};
        pieces[i] = dot4(codes, load_bits(a->codes + first * RUN + i * VECTOR_BYTES), bytes);
    }
    sum_halves(pieces, bytes, halves);
    if (groups_per_run(type) == 1) halves[0] = add_partials(halves[0], halves[1], bytes);
    vfloat scaled = {0};
    GS_UNROLL
    for (int g = 0; g < groups_per_run(type); g++) {
        if (kernel_zero(type)) halves[g] = add_partials(halves[g], load_bits(a->start[g] + first), bytes);
        const vfloat dot = to_float(finish_partial(halves[g], bytes));
        scaled = g ? multiply_add(dot, scales.scale[g], scaled) : dot * scales.scale[g];
    }
    sum = multiply_add(scaled, load(a->scale + first), sum);
    return gs_layout_of(type).has_mins ? multiply_add(scales.base, load(a->total + first), sum) : sum;
}

GS_INLINE vfloat add_span(gs_type type, const uint8_t *span, int runs, const activations *a, vfloat sum) {
    prefetch_ahead(span, gs_bytes_of(type, SPAN));
    GS_UNROLL
    for (int first = 0; first < SPAN_RUNS; first += LANES) sum = add_runs(type, span, first, runs, a, sum);
    return sum;
}

GS_INLINE vfloat quantized_row(gs_type type, const uint8_t *row, int columns, const activations *a, int step) {
    vfloat sum = {0};
    for (; columns >= SPAN; columns -= SPAN, row += gs_bytes_of(type, SPAN), a += step)
        sum = add_span(type, row, SPAN_RUNS, a, sum);
    return gs_layout_of(type).values < SPAN && columns ? add_span(type, row, columns / RUN, a, sum) : sum;
}

GS_INLINE vfloat float_row(gs_type type, const uint8_t *row, int columns, const float *values) {
    enum { CHAINS = 4 }; /* independent sums, to cover the latency of an addition */
    vfloat chains[CHAINS] = {0};
    int at = 0;
    for (; at + CHAINS * LANES <= columns; at += CHAINS * LANES) {
        prefetch_ahead(row + gs_bytes_of(type, at), gs_bytes_of(type, CHAINS * LANES));
        GS_UNROLL
        for (int i = 0; i < CHAINS; i++)
            chains[i] =
                multiply_add(decode_floats(type, row, at + i * LANES), load(values + at + i * LANES), chains[i]);
    }
    for (; at < columns; at += LANES)
        chains[0] = multiply_add(decode_some_floats(type, row, at, columns - at), load_some(values + at, columns - at),
                                 chains[0]);
    return (chains[0] + chains[1]) + (chains[2] + chains[3]);
}

GS_INLINE void multiply(gs_type type, const gs_matrix *matrix, int first, int count, const operand *x,
                        float (*out)[PANEL_ROWS]) {
    const int columns = matrix->columns;
    for (int i = 0; goes_along_rows(type) && i < count; i++) {
        const uint8_t *row = matrix->data + (first + i) * gs_bytes_of(type, columns);
        for (int t = 0; t < x->tokens; t++)
            out[t][i] = sum_of_lanes(
                gs_is_float(type) ? float_row(type, row, columns, x->values + (size_t)t * columns)
                                  : quantized_row(type, row, columns, x->quantized + t, padded_tokens(x->tokens)));
    }
}

#define CALL(type) multiply(type, matrix, first, count, x, sums)

void gs_multiply_rows(const gs_matrix *matrix, int first, int count, const operand *x, float (*sums)[PANEL_ROWS]) {
    switch (matrix->type) {
        GS_EACH_FLOAT_TYPE(SPECIALIZE)
        GS_EACH_QUANTIZED_TYPE(SPECIALIZE)
    }
}
