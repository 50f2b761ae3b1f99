/* Products for a few tokens, straight from the file's layout. */
#include "cpu/product.h"

/* The file is mapped in small pages, and the CPU's own prefetcher stops at the end of each. */
enum { PREFETCH_BYTES = 8192, CACHE_LINE = 64 };

GS_INLINE void prefetch_ahead(const uint8_t *at, int bytes) {
    GS_UNROLL
    for (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch((const void *)((uintptr_t)at + PREFETCH_BYTES + i));
}

/* Adds LANES runs of a span, one to a lane, to each token's sum. */
GS_INLINE void add_runs(gs_type type, const uint8_t *span, int first, int runs, const activations *a, int tokens,
                        vfloat *sums) {
    const bool wide = is_wide(type);
    const run_scales scales = decode_scales(type, span, first, runs);
    vint codes[8];
    GS_UNROLL
    for (int i = 0; i < 8; i++) {
        int run = first + i / RUN_VECTORS;
        codes[i] = run < runs ? decode_codes(type, span, run, i % RUN_VECTORS * VECTOR_BYTES) : (vint){0};
    }
    for (int t = 0; t < tokens; t++, a++) {
        partial pieces[8], halves[2];
        GS_UNROLL
        for (int i = 0; i < 8; i++)
            pieces[i] = dot4(codes[i], load_bits(a->codes + first * RUN + i * VECTOR_BYTES), wide);
        sum_halves(pieces, wide, halves);
        if (groups_per_run(type) == 1) halves[0] = add_partials(halves[0], halves[1], wide);
        vfloat scaled = {0};
        GS_UNROLL
        for (int g = 0; g < groups_per_run(type); g++) {
            if (kernel_zero(type)) halves[g] = add_partials(halves[g], load_bits(a->start[g] + first), wide);
            vfloat dot = to_float(finish_partial(halves[g], wide));
            scaled = g ? multiply_add(dot, scales.scale[g], scaled) : dot * scales.scale[g];
        }
        sums[t] = multiply_add(scaled, load(a->scale + first), sums[t]);
        if (gs_layout_of(type).has_mins) sums[t] = multiply_add(scales.base, load(a->total + first), sums[t]);
    }
}

GS_INLINE void add_span(gs_type type, const uint8_t *span, int runs, const activations *a, int tokens, vfloat *sums) {
    prefetch_ahead(span, gs_bytes_of(type, SPAN));
    GS_UNROLL
    for (int first = 0; first < SPAN_RUNS; first += LANES) add_runs(type, span, first, runs, a, tokens, sums);
}

GS_INLINE void quantized_row(gs_type type, const uint8_t *row, int columns, const operand *x, int tokens,
                             vfloat *sums) {
    const activations *a = x->quantized;
    for (; columns >= SPAN; columns -= SPAN, row += gs_bytes_of(type, SPAN), a += tokens)
        add_span(type, row, SPAN_RUNS, a, tokens, sums);
    if (gs_layout_of(type).values < SPAN && columns) add_span(type, row, columns / RUN, a, tokens, sums);
}

GS_INLINE void float_row(gs_type type, const uint8_t *row, int columns, const operand *x, int tokens, vfloat *sums) {
    enum { CHAINS = 4 }; /* independent sums, to cover the latency of an addition */
    for (int t = 0; t < tokens; t++) {
        const float *values = x->values + (size_t)t * columns;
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
            chains[0] = multiply_add(decode_some_floats(type, row, at, columns - at),
                                     load_some(values + at, columns - at), chains[0]);
        sums[t] = (chains[0] + chains[1]) + (chains[2] + chains[3]);
    }
}

GS_INLINE void multiply(gs_type type, int tokens, const gs_matrix *matrix, int first, int count, const operand *x,
                        float (*out)[PANEL_ROWS]) {
    const size_t row_bytes = gs_bytes_of(type, matrix->columns);
    for (int i = 0; i < count; i++) {
        const uint8_t *row = matrix->data + (first + i) * row_bytes;
        vfloat sums[FEW_TOKENS] = {0};
        if (gs_is_float(type)) float_row(type, row, matrix->columns, x, tokens, sums);
        else quantized_row(type, row, matrix->columns, x, tokens, sums);
        for (int t = 0; t < tokens; t++) out[t][i] = sum_of_lanes(sums[t]);
    }
}

/* With one token known at compile time, its sum stays in a register. */
#define CALL(type)                                                                                                     \
    x->tokens == 1 ? multiply(type, 1, matrix, first, count, x, sums)                                                  \
                   : multiply(type, x->tokens, matrix, first, count, x, sums)

void gs_multiply_rows(const gs_matrix *matrix, int first, int count, const operand *x, float (*sums)[PANEL_ROWS]) {
    switch (matrix->type) {
        GS_EACH_FLOAT_TYPE(SPECIALIZE)
        GS_EACH_QUANTIZED_TYPE(SPECIALIZE)
    }
}
