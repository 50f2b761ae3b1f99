/* Products for many tokens. One span of up to 64 rows is unpacked into the L1 cache, transposed so that a lane is a
 * row. Activations are then broadcast against it, and no sum across lanes is left. */
#include <stdalign.h>

#include "cpu/float_tiles.h"
#include "cpu/product.h"

enum { QUADS = RUN / 4, TILE_VECTORS = TILE_ROWS / LANES, FLOAT_SPAN = 64, CACHE_LINE = 64 };

/* One run of TILE_ROWS rows. */
typedef struct {
    vint codes[QUADS][TILE_VECTORS]; /* a lane has four consecutive codes of its row */
    vfloat scale[2][TILE_VECTORS], base[TILE_VECTORS];
} tile_run;

/* Rows past `count` repeat the last one, and their sums are never used. */
GS_INLINE void find_rows(const gs_matrix *matrix, int first, int count, int from, size_t offset,
                         const uint8_t *rows[LANES]) {
    for (int i = 0; i < LANES; i++)
        rows[i] = matrix->data + (first + GS_MIN(from + i, count - 1)) * gs_row_bytes(matrix) + offset;
}

GS_INLINE void prefetch_next_span(const uint8_t *const rows[LANES], int span_bytes) {
    for (int i = 0; i < LANES; i++)
        for (int at = 0; at < span_bytes; at += CACHE_LINE)
            __builtin_prefetch((const void *)((uintptr_t)rows[i] + span_bytes + at), 0, 2);
}

GS_INLINE void unpack_codes(gs_type type, const uint8_t *const rows[LANES], int runs, tile_run *to, int side) {
    for (int run = 0; run < runs; run++)
        for (int piece = 0; piece < RUN_VECTORS; piece++) {
            vint v[LANES];
            GS_UNROLL
            for (int i = 0; i < LANES; i++) v[i] = decode_codes(type, rows[i], run, piece * VECTOR_BYTES);
            transpose(v);
            GS_UNROLL
            for (int i = 0; i < LANES; i++) to[run].codes[piece * LANES + i][side] = v[i];
        }
}

GS_INLINE void unpack_scales(gs_type type, const uint8_t *const rows[LANES], int runs, tile_run *to, int side) {
    for (int first = 0; first < runs; first += LANES) {
        vint scale[2][LANES], base[LANES];
        for (int i = 0; i < LANES; i++) {
            run_scales s = decode_scales(type, rows[i], first, runs);
            scale[0][i] = (vint)s.scale[0], scale[1][i] = (vint)s.scale[1], base[i] = (vint)s.base;
        }
        for (int g = 0; g < groups_per_run(type); g++) {
            transpose(scale[g]);
            for (int i = 0; i < LANES; i++) to[first + i].scale[g][side] = (vfloat)scale[g][i];
        }
        if (!gs_layout_of(type).has_mins) continue;
        transpose(base);
        for (int i = 0; i < LANES; i++) to[first + i].base[side] = (vfloat)base[i];
    }
}

/* The integer sums of one group of a run, for TILE_TOKENS tokens: eight registers. */
GS_INLINE void dot_group(gs_type type, const tile_run *w, const activations *a, int run, int group,
                         partial dots[TILE_TOKENS][TILE_VECTORS]) {
    const int quads = QUADS / groups_per_run(type), first = group * quads;
    GS_UNROLL
    for (int quad = first; quad < first + quads; quad++) {
        vint codes[TILE_VECTORS] = {w->codes[quad][0], w->codes[quad][1]};
        GS_UNROLL
        for (int t = 0; t < TILE_TOKENS; t++) {
            vint four = splat_word(a[t].codes + run * RUN + quad * 4);
            GS_UNROLL
            for (int v = 0; v < TILE_VECTORS; v++) {
                partial sum = dot4(codes[v], four, is_wide(type));
                if (quad > first) sum = add_partials(sum, dots[t][v], is_wide(type));
                else if (kernel_zero(type)) sum = add_partials(sum, splat_word(&a[t].start[group][run]), false);
                PIN(sum);
                dots[t][v] = sum;
            }
        }
    }
}

/* Every value of a run has the same base, so the bases are a small product of their own, with the runs' totals. */
GS_INLINE void add_bases(const tile_run *w, int runs, const activations *a, float *sums) {
    vfloat held[TILE_TOKENS * TILE_VECTORS];
    GS_UNROLL
    for (int i = 0; i < GS_COUNT(held); i++)
        held[i] = load(sums + i / TILE_VECTORS * PANEL_ROWS + i % TILE_VECTORS * LANES);
    for (int run = 0; run < runs; run++) {
        GS_UNROLL
        for (int i = 0; i < GS_COUNT(held); i++)
            held[i] = multiply_add(w[run].base[i % TILE_VECTORS], splat(a[i / TILE_VECTORS].total[run]), held[i]);
    }
    GS_UNROLL
    for (int i = 0; i < GS_COUNT(held); i++)
        store(sums + i / TILE_VECTORS * PANEL_ROWS + i % TILE_VECTORS * LANES, held[i]);
}

GS_INLINE void add_tile(gs_type type, const tile_run *w, int runs, const activations *a, float *sums) {
    if (gs_layout_of(type).has_mins) add_bases(w, runs, a, sums);
    for (int run = 0; run < runs; run++, w++) {
        GS_UNROLL
        for (int group = 0; group < groups_per_run(type); group++) {
            partial dots[TILE_TOKENS][TILE_VECTORS];
            dot_group(type, w, a, run, group, dots);
            const vfloat scales[TILE_VECTORS] = {w->scale[group][0], w->scale[group][1]};
            GS_UNROLL
            for (int t = 0; t < TILE_TOKENS; t++) {
                const vfloat token_scale = splat(a[t].scale[run]);
                GS_UNROLL
                for (int v = 0; v < TILE_VECTORS; v++) {
                    float *to = sums + t * PANEL_ROWS + v * LANES;
                    store(to,
                          multiply_add(finish_partial(dots[t][v], is_wide(type)), scales[v] * token_scale, load(to)));
                }
            }
        }
    }
}

GS_INLINE void quantized_panel(gs_type type, const gs_matrix *matrix, int first, int count, const operand *x,
                               float (*sums)[PANEL_ROWS]) {
    alignas(CACHE_LINE) tile_run panel[PANEL_ROWS / TILE_ROWS][SPAN_RUNS];
    const int tokens = padded_tokens(x->tokens), tiles = GS_CEIL_DIV(count, TILE_ROWS);
    const activations *a = x->quantized;
    for (int at = 0; at < matrix->columns; at += SPAN, a += tokens) {
        const int runs = GS_MIN(SPAN, matrix->columns - at) / RUN;
        for (int i = 0; i < tiles * TILE_VECTORS; i++) {
            const uint8_t *rows[LANES];
            find_rows(matrix, first, count, i * LANES, gs_bytes_of(type, at), rows);
            prefetch_next_span(rows, gs_bytes_of(type, SPAN));
            unpack_codes(type, rows, runs, panel[i / TILE_VECTORS], i % TILE_VECTORS);
            unpack_scales(type, rows, runs, panel[i / TILE_VECTORS], i % TILE_VECTORS);
        }
        for (int t = 0; t < tokens; t += TILE_TOKENS)
            for (int tile = 0; tile < tiles; tile++)
                add_tile(type, panel[tile], runs, a + t, sums[t] + tile * TILE_ROWS);
    }
}

GS_INLINE void float_panel(gs_type type, const gs_matrix *matrix, int first, int count, const operand *x,
                           float (*sums)[PANEL_ROWS]) {
    alignas(CACHE_LINE) float panel[FLOAT_SPAN][PANEL_ROWS];
    const int padded = GS_ROUND_UP(count, FLOAT_TILE_COLUMNS);
    for (int at = 0; at < matrix->columns; at += FLOAT_SPAN) {
        const int depth = GS_MIN(FLOAT_SPAN, matrix->columns - at);
        for (int from = 0; from < padded; from += LANES) {
            const uint8_t *rows[LANES];
            find_rows(matrix, first, count, from, gs_bytes_of(type, at), rows);
            prefetch_next_span(rows, gs_bytes_of(type, FLOAT_SPAN));
            for (int k = 0; k < depth; k += LANES) {
                vint v[LANES];
                for (int i = 0; i < LANES; i++) v[i] = (vint)decode_some_floats(type, rows[i], k, depth - k);
                transpose(v);
                for (int i = 0; i < LANES; i++) store_bits(&panel[k + i][from], v[i]);
            }
        }
        dense_product dense = {*sums, x->values + at, panel, PANEL_ROWS, matrix->columns, PANEL_ROWS, depth};
        multiply_dense(GS_F32, dense, x->tokens, padded);
    }
}

#define CALL(type)                                                                                                     \
    gs_is_float(type) ? float_panel(type, matrix, first, count, x, sums)                                               \
                      : quantized_panel(type, matrix, first, count, x, sums)

void gs_multiply_panel(const gs_matrix *matrix, int first, int count, const operand *x, float (*sums)[PANEL_ROWS]) {
    memset(sums, 0, padded_tokens(x->tokens) * sizeof *sums);
    switch (matrix->type) {
        GS_EACH_FLOAT_TYPE(SPECIALIZE)
        GS_EACH_QUANTIZED_TYPE(SPECIALIZE)
    }
}
