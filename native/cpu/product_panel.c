/* Products for many tokens. One span of up to 64 rows is unpacked into the L1 cache, transposed so that a lane is a
 * row. Activations are then broadcast against it, and no sum across lanes is left. */
#include <stdalign.h>

#include "cpu/dense.h"
#include "cpu/product.h"

enum { FLOAT_SPAN = 64 };

/* One run of TILE_ROWS rows. */
typedef struct {
    tile_quad codes[QUADS];
    float scale[2][TILE_ROWS], base[2][TILE_ROWS];
} tile_run;

/* Rows past `count` repeat the last one, and their sums are never used. */
GS_INLINE void find_rows(const gs_matrix *matrix, int first, int count, int from, size_t offset,
                         const uint8_t *rows[LANES]) {
    for (int i = 0; i < LANES; i++)
        rows[i] = matrix->data + (first + GS_MIN(from + i, count - 1)) * gs_row_bytes(matrix) + offset;
}

GS_INLINE void prefetch_next_span(const uint8_t *span, int span_bytes) {
    GS_LOOP
    for (int at = 0; at < span_bytes; at += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)span + span_bytes + at), 0, 2);
}

GS_INLINE void unpack_block(gs_type type, lane_blocks b, tile_run *to, int row) {
    block_heads heads;
    wide_bits quads[4];
    packed_quads packed;
    decode_heads(type, b, &heads);
    GS_UNROLL
    for (int run = 0; run < runs_per_block(type); run++) {
        for (int g = 0; g < groups_per_run(type); g++) {
            wide_store(to[run].scale[g] + row, (wide_bits)heads.runs[run].scale[g]);
            if (gs_layout_of(type).has_mins) wide_store(to[run].base[g] + row, (wide_bits)heads.runs[run].base[g]);
        }
    }
    GS_LOOP
    for (int pair = 0; pair < pairs_per_block(type); pair++) {
        GS_UNROLL
        for (int i = 0; i < 2 * runs_per_pair(type); i++) {
            const int half = i / runs_per_pair(type), side = i % runs_per_pair(type);
            if (!side) load_half(type, b, heads.high, pair, half, &packed);
            for (int q = 0; q < 4; q++) quads[q] = decode_quad(type, &packed, side, 4 * half + q);
            arrange_quads(quads);
            for (int q = 0; q < 4; q++) wide_store(to[run_of(type, pair, side)].codes[4 * half + q] + row, quads[q]);
        }
    }
}

#define CALL(type)                                                                                                     \
    for (int run = 0; run < runs; run += runs_per_block(type), b.first += gs_layout_of(type).bytes)                    \
    unpack_block(type, b, to + run, row)

static __attribute__((noinline)) void unpack_span(gs_type type, lane_blocks b, int runs, tile_run *to, int row) {
    switch (type) {
        GS_EACH_QUANTIZED_TYPE(SPECIALIZE)
    default: break;
    }
}

#undef CALL

/* Runs its statement for each token t and each vector v of a tile. */
#define EACH_IN_TILE(...)                                                                                              \
    GS_UNROLL                                                                                                          \
    for (int i = 0; i < TILE_TOKENS * TILE_VECTORS; i++) {                                                             \
        const int t = i / TILE_VECTORS, v = i % TILE_VECTORS;                                                          \
        __VA_ARGS__;                                                                                                   \
    }

typedef tile_float tile_sums[TILE_TOKENS][TILE_VECTORS];

/* Adds one run: in integers first, and then by the scales of both sides. */
GS_INLINE void add_run(gs_type type, const tile_run *w, const activations *a, int run, tile_sums sums) {
    const int quads = QUADS / groups_per_run(type);
    tile_sums scaled;
    GS_UNROLL
    for (int group = 0; group < groups_per_run(type); group++) {
        const int8_t *tokens[TILE_TOKENS];
        tile_partial dots[TILE_TOKENS][TILE_VECTORS];
        EACH_IN_TILE(tokens[t] = a[t].codes + run * RUN + group * quads * 4;
                     dots[t][v] = tile_splat_partial(kernel_zero(type) ? a[t].start[group][run] : 0))
        tile_add_dots(dots, w->codes + group * quads, quads, tokens, has_bytes(type));
        EACH_IN_TILE(const tile_float dot = tile_finish(dots[t][v], has_bytes(type)),
                     scale = tile_load(w->scale[group] + v * TILE_LANES);
                     scaled[t][v] = group ? tile_multiply_add(dot, scale, scaled[t][v]) : dot * scale)
    }
    EACH_IN_TILE(sums[t][v] = tile_multiply_add(scaled[t][v], tile_splat(a[t].scale[run]), sums[t][v]))
}

GS_INLINE void add_tile(gs_type type, bool has_mins, const tile_run *w, int runs, const activations *a, float *out) {
    tile_sums sums;
    EACH_IN_TILE(sums[t][v] = tile_load(out + t * PANEL_ROWS + v * TILE_LANES))
    for (int turn = 0; turn < runs; turn++)
        add_run(type, w + run_in_turn(type, turn), a, run_in_turn(type, turn), sums);
    /* A group's values have one base, so the bases are a small product of their own, with the groups' totals. */
    for (int at = 0; has_mins && at < runs * groups_per_run(type); at++) {
        const int run = at / groups_per_run(type), g = at % groups_per_run(type);
        EACH_IN_TILE(sums[t][v] = tile_multiply_add(tile_load(w[run].base[g] + v * TILE_LANES),
                                                    tile_splat(a[t].total[g][run]), sums[t][v]))
    }
    EACH_IN_TILE(tile_store(out + t * PANEL_ROWS + v * TILE_LANES, sums[t][v]))
}

GS_INLINE void add_tiles(gs_type type, bool has_mins, tile_run (*panel)[SPAN_RUNS], int tiles, int runs,
                         const activations *a, int tokens, float (*sums)[PANEL_ROWS]) {
    for (int t = 0; t < tokens; t += TILE_TOKENS)
        for (int tile = 0; tile < tiles; tile++)
            add_tile(type, has_mins, panel[tile], runs, a + t, sums[t] + tile * TILE_ROWS);
}

static __attribute__((noinline)) void quantized_panel(gs_type type, const gs_matrix *matrix, int first, int count,
                                                      const operand *x, float (*sums)[PANEL_ROWS]) {
    alignas(CACHE_LINE) tile_run panel[PANEL_ROWS / TILE_ROWS][SPAN_RUNS];
    const int tokens = padded_tokens(x->tokens), tiles = GS_CEIL_DIV(count, TILE_ROWS);
    const size_t stride = gs_row_bytes(matrix), span_bytes = gs_bytes_of(type, SPAN);
    const activations *a = x->quantized;
    for (int at = 0; at < matrix->columns; at += SPAN, a += tokens) {
        const int runs = GS_MIN(SPAN, matrix->columns - at) / RUN;
        for (int row = 0; row < tiles * TILE_ROWS; row += WIDE_LANES) {
            uint8_t padded[WIDE_LANES * LARGEST_SPAN_BYTES];
            const uint8_t *span = matrix->data + (first + GS_MIN(row, count - 1)) * stride + at / SPAN * span_bytes;
            for (int i = 0; i < WIDE_LANES; i++)
                prefetch_next_span((const uint8_t *)((uintptr_t)span + i * stride), span_bytes);
            unpack_span(type, blocks_at(span, stride, count - row, runs * span_bytes / SPAN_RUNS, padded), runs,
                        panel[row / TILE_ROWS], row % TILE_ROWS);
        }
        /* Once unpacked, the types differ in little, so five stand for them all. */
        if (has_bytes(type)) add_tiles(GS_Q8_0, false, panel, tiles, runs, a, tokens, sums);
        else if (type == GS_Q2_K) add_tiles(GS_Q2_K, true, panel, tiles, runs, a, tokens, sums);
        else if (groups_per_run(type) == 2) add_tiles(GS_Q6_K, false, panel, tiles, runs, a, tokens, sums);
        else if (!kernel_zero(type)) add_tiles(GS_Q4_K, true, panel, tiles, runs, a, tokens, sums);
        else add_tiles(GS_Q5_K, gs_layout_of(type).has_mins, panel, tiles, runs, a, tokens, sums);
    }
}

GS_INLINE void float_panel(gs_type type, const gs_matrix *matrix, int first, int count, const operand *x,
                           float (*sums)[PANEL_ROWS]) {
    alignas(CACHE_LINE) float panel[FLOAT_SPAN][PANEL_ROWS];
    const int padded = GS_ROUND_UP(count, DENSE_COLUMNS);
    for (int at = 0; at < matrix->columns; at += FLOAT_SPAN) {
        const int depth = GS_MIN(FLOAT_SPAN, matrix->columns - at);
        for (int from = 0; from < padded; from += LANES) {
            const uint8_t *rows[LANES];
            find_rows(matrix, first, count, from, gs_bytes_of(type, at), rows);
            for (int i = 0; i < LANES; i++) prefetch_next_span(rows[i], gs_bytes_of(type, FLOAT_SPAN));
            for (int k = 0; k < depth; k += LANES) {
                vint v[LANES];
                for (int i = 0; i < LANES; i++) v[i] = (vint)decode_some_floats(type, rows[i], k, depth - k);
                transpose(v);
                for (int i = 0; i < LANES; i++) store_bits(&panel[k + i][from], v[i]);
            }
        }
        dense_product dense = {*sums, x->values + at, panel, PANEL_ROWS, x->stride, PANEL_ROWS, depth};
        gs_multiply_dense(GS_F32, &dense, x->tokens, padded);
    }
}

#define CALL(type) float_panel(type, matrix, first, count, x, sums)

void gs_multiply_panel(const gs_matrix *matrix, int first, int count, const operand *x, float (*sums)[PANEL_ROWS]) {
    memset(sums, 0, padded_tokens(x->tokens) * sizeof *sums);
    switch (matrix->type) {
        GS_EACH_FLOAT_TYPE(SPECIALIZE)
    default: quantized_panel(matrix->type, matrix, first, count, x, sums);
    }
}
