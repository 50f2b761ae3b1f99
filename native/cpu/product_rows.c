/* Products that go along each row: one or two tokens with the commonest quantized types. */
#include <stdalign.h>

#include "cpu/product.h"

/* The file is mapped in small pages, and the CPU's own prefetcher stops at the end of each. */
enum { PREFETCH_BYTES = 8192, RUN_VECTORS = RUN / VECTOR_BYTES };
enum { MOST_SPANS = 64 }; /* of a row at a time */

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

/* LANES runs of a span, one to a lane, as far as the weights' own scales go. */
GS_INLINE void weigh_runs(gs_type type, const uint8_t *span, int first, int runs, const activations *a, float *terms) {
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
    store(terms + first, scaled);
    if (gs_layout_of(type).has_mins) store(terms + SPAN_RUNS + first, scales.base);
}

GS_INLINE int terms_per_span(gs_type type) { return SPAN_RUNS << gs_layout_of(type).has_mins; }

GS_INLINE void weigh_span(gs_type type, const uint8_t *span, int runs, const activations *a, float *terms) {
    prefetch_ahead(span, gs_bytes_of(type, SPAN));
    GS_UNROLL
    for (int first = 0; first < SPAN_RUNS; first += LANES) weigh_runs(type, span, first, runs, a, terms);
}

GS_INLINE void weigh_row(gs_type type, const uint8_t *row, int columns, const activations *a, int step, float *terms) {
    for (; columns >= SPAN; columns -= SPAN, row += gs_bytes_of(type, SPAN), a += step, terms += terms_per_span(type))
        weigh_span(type, row, SPAN_RUNS, a, terms);
    if (gs_layout_of(type).values < SPAN && columns) weigh_span(type, row, columns / RUN, a, terms);
}

/* The terms turn to a row in each lane, to be added in the order that the other kernels have. */
GS_INLINE wide_float add_terms(gs_type type, const float *terms, int spans, const activations *a, int step,
                               wide_float sum) {
    const int each = terms_per_span(type);
    for (int span = 0; span < spans; span++, a += step) {
        GS_UNROLL
        for (int first = 0; first < each; first += 4) {
            wide_bits four[4];
            load_words((const uint8_t *)(terms + span * each + first), spans * each * sizeof *terms, four);
            GS_UNROLL
            for (int i = 0; i < 4; i++) {
                const int run = run_in_turn(type, (first + i) % SPAN_RUNS);
                const float factor = first < SPAN_RUNS ? a->scale[run] : a->total[run];
                sum = wide_multiply_add((wide_float)four[run % 4], factor - (wide_float){0}, sum);
            }
        }
    }
    return sum;
}

GS_INLINE void multiply(gs_type type, const gs_matrix *matrix, int first, int count, const operand *x,
                        float (*out)[PANEL_ROWS], float *terms) {
    const size_t row_bytes = gs_bytes_of(type, matrix->columns);
    const int step = padded_tokens(x->tokens);
    for (int row = 0; goes_along_rows(type) && row < count; row += WIDE_LANES)
        for (int t = 0; t < x->tokens; t++) {
            wide_float sum = {0};
            for (int at = 0; at < matrix->columns; at += MOST_SPANS * SPAN) {
                const int columns = GS_MIN(matrix->columns - at, MOST_SPANS * SPAN), spans = GS_CEIL_DIV(columns, SPAN);
                const activations *a = x->quantized + at / SPAN * step + t;
                for (int i = 0; i < WIDE_LANES; i++) /* rows past `count` repeat the last one */
                    weigh_row(type,
                              matrix->data + (first + GS_MIN(row + i, count - 1)) * row_bytes + gs_bytes_of(type, at),
                              columns, a, step, terms + i * spans * terms_per_span(type));
                sum = add_terms(type, terms, spans, a, step, sum);
            }
            wide_store(out[t] + row, (wide_bits)sum);
        }
}

#define CALL(type) multiply(type, matrix, first, count, x, sums, terms)

void gs_multiply_rows(const gs_matrix *matrix, int first, int count, const operand *x, float (*sums)[PANEL_ROWS]) {
    alignas(CACHE_LINE) float terms[16 * MOST_SPANS * SPAN_RUNS]; /* 16 rows, or 8 with bases */
    switch (matrix->type) {
        GS_EACH_QUANTIZED_TYPE(SPECIALIZE)
    default: break;
    }
}
