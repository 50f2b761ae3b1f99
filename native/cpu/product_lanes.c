/* Quantized products for a few tokens, with a row in each lane. Codes go from the file's layout through registers to
 * all the tokens, and no sum across lanes is left. */
#include "cpu/product.h"

/* For each token t and each side of a pair. `own` is the run's number in its block, and `run` that in the span. */
#define EACH_DOT(...)                                                                                                  \
    GS_UNROLL                                                                                                          \
    for (int i = 0; i < runs_per_pair(type) * tokens; i++) {                                                           \
        const int side = i / tokens, t = i % tokens, own = run_of(type, pair, side), run = first_run + own;            \
        __VA_ARGS__;                                                                                                   \
    }

/* The dot products of a pair go forward together, so that none waits on its own last step. */
GS_INLINE void add_pair(gs_type type, lane_blocks b, const block_heads *heads, int pair, const activations *a,
                        int first_run, int tokens, wide_float *sums) {
    const int quads = QUADS / groups_per_run(type);
    wide_int dots[2 * FEW_TOKENS];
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
        EACH_DOT(const wide_float scale = heads->runs[own].scale[q / quads] * a[t].scale[run];
                 sums[t] = wide_multiply_add(wide_finish(dots[i], has_bytes(type)), scale, sums[t]))
    }
    if (!gs_layout_of(type).has_mins) return;
    EACH_DOT(sums[t] = wide_multiply_add(heads->runs[own].base, a[t].total[run] - (wide_float){0}, sums[t]))
}

/* Memory likes one stream better than a stream for each lane, so the next rows are fetched front to back meanwhile. */
GS_INLINE void multiply_lanes(gs_type type, int tokens, const gs_matrix *matrix, int first, int count,
                              const activations *a, wide_float *sums) {
    const size_t row_bytes = gs_bytes_of(type, matrix->columns), block_bytes = gs_layout_of(type).bytes;
    const int pair_bytes = WIDE_LANES * block_bytes / pairs_per_block(type);
    const uint8_t *block = matrix->data + first * row_bytes;
    uintptr_t ahead = (uintptr_t)block + WIDE_LANES * row_bytes;
    uint8_t padded[WIDE_LANES * LARGEST_SPAN_BYTES];
    for (unsigned run = 0; run < (unsigned)matrix->columns / RUN; run += runs_per_block(type), block += block_bytes) {
        const lane_blocks b = blocks_at(block, row_bytes, count, block_bytes, padded);
        block_heads heads;
        decode_heads(type, b, &heads);
        GS_LOOP
        for (int pair = 0; pair < pairs_per_block(type); pair++, ahead += pair_bytes) {
            GS_UNROLL
            for (int i = 0; i < pair_bytes; i += CACHE_LINE) __builtin_prefetch((const void *)(ahead + i), 0, 2);
            add_pair(type, b, &heads, pair, a + run / SPAN_RUNS * tokens,
                     runs_per_block(type) > 1 ? 0 : run % SPAN_RUNS, tokens, sums);
        }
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
    x->tokens == 1 && !goes_along_rows(type) ? multiply(type, 1, matrix, first, count, x, sums)                        \
                                             : multiply(type, FEW_TOKENS, matrix, first, count, x, sums)

void gs_multiply_lanes(const gs_matrix *matrix, int first, int count, const operand *x, float (*sums)[PANEL_ROWS]) {
    switch (matrix->type) {
        GS_EACH_QUANTIZED_TYPE(SPECIALIZE)
    default: break;
    }
}
