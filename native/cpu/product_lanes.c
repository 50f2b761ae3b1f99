/* Quantized products for a few tokens, with a row in each lane. Codes go from the file's layout through registers to
 * all the tokens, and no sum across lanes is left. */
#include "cpu/product.h"

enum { SCOUT_BYTES = 16384 }; /* one line is fetched this much further on, so that its page is known in time */

/* For each token t and each side of a pair. `own` is the run's number in its block, and `run` that in the span. */
#define EACH_DOT(...)                                                                                                  \
    GS_UNROLL                                                                                                          \
    for (int i = 0; i < runs_per_pair(type) * tokens; i++) {                                                           \
        const int side = i / tokens, t = i % tokens, own = run_of(type, pair, side), run = first_run + own;            \
        (void)t, (void)run;                                                                                            \
        __VA_ARGS__;                                                                                                   \
    }

/* The dot products of a pair go forward together, so that none waits on its own last step. */
GS_INLINE void add_pair(gs_type type, lane_blocks b, const block_heads *heads, int pair, const activations *a,
                        int first_run, int tokens, wide_float *sums) {
    const int quads = QUADS / groups_per_run(type);
    wide_int dots[2 * FEW_TOKENS];
    wide_float scaled[2 * FEW_TOKENS];
    packed_quads packed;
    GS_UNROLL
    for (int q = 0; q < QUADS; q++) {
        if (q % 4 == 0) load_half(type, b, heads->high, pair, q / 4, &packed);
        if (q % quads == 0) {
            EACH_DOT(dots[i] = wide_splat(kernel_zero(type) ? a[t].start[q / quads][run] : 0))
        }
        EACH_DOT(const wide_bits four = (wide_bits)wide_splat(load_word(a[t].codes + run * RUN + 4 * q));
                 dots[i] = wide_add_dot4(dots[i], decode_quad(type, &packed, side, q), four, has_bytes(type));
                 WIDE_PIN(dots[i]))
        if ((q + 1) % quads) continue;
        EACH_DOT(const wide_float dot = wide_finish(dots[i], has_bytes(type)),
                 scale = heads->runs[own].scale[q / quads];
                 scaled[i] = q < quads ? dot * scale : wide_multiply_add(dot, scale, scaled[i]))
    }
    EACH_DOT(sums[t] = wide_multiply_add(scaled[i], a[t].scale[run] - (wide_float){0}, sums[t]))
}

GS_INLINE void add_bases(gs_type type, const run_scales *scales, int runs, const activations *a, int tokens,
                         wide_float *sums) {
    for (int run = 0; run < runs; run++) {
        GS_UNROLL
        for (int i = 0; i < groups_per_run(type) * tokens; i++) {
            const int g = i / tokens, t = i % tokens;
            sums[t] = wide_multiply_add(scales[run].base[g], a[t].total[g][run] - (wide_float){0}, sums[t]);
        }
    }
}

/* Memory likes one stream better than a stream for each lane, so the next rows are fetched front to back meanwhile. */
GS_INLINE void multiply_lanes(gs_type type, int tokens, const gs_matrix *matrix, int first, int count,
                              const activations *a, wide_float *sums) {
    const size_t row_bytes = gs_bytes_of(type, matrix->columns), block_bytes = gs_layout_of(type).bytes;
    const unsigned runs = (unsigned)matrix->columns / RUN, each = runs_per_block(type);
    const uint8_t *block = matrix->data + first * row_bytes;
    const int pair_bytes = WIDE_LANES * block_bytes / pairs_per_block(type);
    uintptr_t ahead = (uintptr_t)block + WIDE_LANES * row_bytes;
    uint8_t padded[WIDE_LANES * LARGEST_SPAN_BYTES];
    run_scales small_blocks[SPAN_RUNS]; /* their bases wait for the end of the span */
    for (unsigned run = 0; run < runs; run += each, block += block_bytes) {
        const lane_blocks b = blocks_at(block, row_bytes, count, block_bytes, padded);
        const activations *span = a + run / SPAN_RUNS * tokens;
        const unsigned in_span = each > 1 ? 0 : run % SPAN_RUNS;
        block_heads heads;
        decode_heads(type, b, &heads);
        GS_LOOP
        for (int pair = 0; pair < pairs_per_block(type); pair++, ahead += pair_bytes) {
            GS_UNROLL
            for (int i = 0; i < pair_bytes; i += CACHE_LINE) __builtin_prefetch((const void *)(ahead + i), 0, 2);
            __builtin_prefetch((const void *)(ahead + SCOUT_BYTES), 0, 2);
            add_pair(type, b, &heads, pair, span, in_span, tokens, sums);
        }
        if (!gs_layout_of(type).has_mins) continue;
        if (each == 1) *small_blocks[in_span].base = *heads.runs->base;
        if (in_span + each == SPAN_RUNS || run + each == runs)
            add_bases(type, each == 1 ? small_blocks : heads.runs, in_span + each, span, tokens, sums);
    }
}

GS_INLINE void multiply(gs_type type, int tokens, const gs_matrix *matrix, int first, int count, const operand *x,
                        float (*out)[PANEL_ROWS]) {
    for (int row = 0; row < count; row += WIDE_LANES) {
        wide_float sums[FEW_TOKENS] = {0};
        multiply_lanes(type, tokens, matrix, first + row, count - row, x->quantized, sums);
        for (int t = 0; t < tokens; t++) wide_store(out[t] + row, (wide_bits)sums[t]);
    }
}

#define CALL(type)                                                                                                     \
    x->tokens == 1 ? multiply(type, 1, matrix, first, count, x, sums)                                                  \
                   : multiply(type, FEW_TOKENS, matrix, first, count, x, sums)

void gs_multiply_lanes(const gs_matrix *matrix, int first, int count, const operand *x, float (*sums)[PANEL_ROWS]) {
    switch (matrix->type) {
        GS_EACH_QUANTIZED_TYPE(SPECIALIZE)
    default: break;
    }
}
