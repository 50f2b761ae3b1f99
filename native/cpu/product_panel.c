/* Products for many tokens. One span of up to 64 rows is unpacked into the L1 cache, transposed so that a lane is a
 * row. Activations are then broadcast against it, and no sum across lanes is left. */
#include <stdalign.h>

#include "cpu/dense.h"
#include "cpu/product.h"

GS_INLINE void prefetch_next_span(const uint8_t *span, int span_bytes) {
    prefetch_range((uintptr_t)span + span_bytes, span_bytes);
}

/* Unpacking quantized weights */

/* One run of TILE_ROWS rows. */
typedef struct {
    tile_quad codes[QUADS];
    float scale[2][TILE_ROWS], base[2][TILE_ROWS];
} tile_run;

GS_INLINE void unpack_block(const decoder *d, gs_type type, lane_blocks blocks, tile_run *to, int row) {
    block_header header;
    read_header(d, type, blocks, &header);
    GS_UNROLL
    for (int run = 0; run < d->runs; run++) {
        for (int g = 0; g < d->groups; g++) {
            wide_store(to[run].scale[g] + row, (wide_bits)header.runs[run].scale[g]);
            if (d->has_bases) wide_store(to[run].base[g] + row, (wide_bits)header.runs[run].base[g]);
        }
    }
    GS_LOOP
    for (int pair = 0; pair < pairs_per_block(d); pair++) {
        packed_quads packed;
        GS_UNROLL
        for (int half = 0; half < 2; half++) {
            load_packed(d, (half_pair){blocks, &header, pair, half}, &packed);
            GS_UNROLL
            for (int side = 0; side < sides_per_pair(d); side++) {
                tile_quad *codes = to[run_of(d, pair, side)].codes + half * HALF_QUADS;
                wide_bits quads[HALF_QUADS];
                for (int q = 0; q < HALF_QUADS; q++) quads[q] = decode_quad(d, &packed, (quad_place){side, half, q});
                arrange_quads(quads);
                for (int q = 0; q < HALF_QUADS; q++) wide_store(codes[q] + row, quads[q]);
            }
        }
    }
}

/* Unpacks `runs` runs of WIDE_LANES rows, which start at `row` of their tile. */
typedef void span_unpacker(gs_type type, lane_blocks blocks, int runs, tile_run *to, int row);

GS_INLINE void unpack_span(const decoder *d, gs_type type, lane_blocks blocks, int runs, tile_run *to, int row) {
    for (int run = 0; run < runs; run += d->runs) {
        unpack_block(d, type, blocks, to + run, row);
        blocks.first += d->block_bytes;
    }
}

/* Multiplying what was unpacked. Loops over a tile take each token t and each vector v of rows. */

enum { TILE_SUMS = TILE_TOKENS * TILE_VECTORS };
typedef tile_float tile_sums[TILE_TOKENS][TILE_VECTORS];

/* Adds one group's dots, times the weights' scales, to `scaled`. The first group sets it. */
GS_INLINE void add_group(const decoder *d, const tile_run *w, const activations *a, int run, int group,
                         tile_sums scaled) {
    const int quads = QUADS / d->groups;
    const int8_t *tokens[TILE_TOKENS];
    tile_partial dots[TILE_TOKENS][TILE_VECTORS];
    GS_UNROLL
    for (int i = 0; i < TILE_SUMS; i++) {
        const int t = i / TILE_VECTORS, v = i % TILE_VECTORS;
        tokens[t] = a[t].codes + run * RUN + group * quads * 4;
        dots[t][v] = tile_splat_partial(d->zero ? a[t].start[group][run] : 0);
    }
    tile_add_dots(dots, w->codes + group * quads, quads, tokens, d->whole_bytes);
    GS_UNROLL
    for (int i = 0; i < TILE_SUMS; i++) {
        const int t = i / TILE_VECTORS, v = i % TILE_VECTORS;
        const tile_float dot = tile_finish(dots[t][v], d->whole_bytes);
        const tile_float scale = tile_load(w->scale[group] + v * TILE_LANES);
        scaled[t][v] = group == 0 ? dot * scale : tile_multiply_add(dot, scale, scaled[t][v]);
    }
}

/* Adds one run: in integers first, and then by the scales of both sides. */
GS_INLINE void add_run(const decoder *d, const tile_run *w, const activations *a, int run, tile_sums sums) {
    tile_sums scaled;
    GS_UNROLL
    for (int group = 0; group < d->groups; group++) add_group(d, w, a, run, group, scaled);
    GS_UNROLL
    for (int i = 0; i < TILE_SUMS; i++) {
        const int t = i / TILE_VECTORS, v = i % TILE_VECTORS;
        sums[t][v] = tile_multiply_add(scaled[t][v], tile_splat(a[t].scale[run]), sums[t][v]);
    }
}

/* A group's values have one base, so the bases are a small product of their own, with the groups' totals. */
GS_INLINE void add_bases(const decoder *d, const tile_run *w, int runs, const activations *a, tile_sums sums) {
    for (int at = 0; at < runs * d->groups; at++) {
        const int run = at / d->groups, group = at % d->groups;
        GS_UNROLL
        for (int i = 0; i < TILE_SUMS; i++) {
            const int t = i / TILE_VECTORS, v = i % TILE_VECTORS;
            const tile_float base = tile_load(w[run].base[group] + v * TILE_LANES);
            sums[t][v] = tile_multiply_add(base, tile_splat(a[t].total[group][run]), sums[t][v]);
        }
    }
}

GS_INLINE void add_tile(const decoder *d, const tile_run *w, int runs, const activations *a, float *out) {
    tile_sums sums;
    GS_UNROLL
    for (int i = 0; i < TILE_SUMS; i++) {
        const int t = i / TILE_VECTORS, v = i % TILE_VECTORS;
        sums[t][v] = tile_load(out + t * PANEL_ROWS + v * TILE_LANES);
    }
    for (int turn = 0; turn < runs; turn++) {
        const int run = run_in_turn(d, turn);
        add_run(d, w + run, a, run, sums);
    }
    if (d->has_bases) add_bases(d, w, runs, a, sums);
    GS_UNROLL
    for (int i = 0; i < TILE_SUMS; i++) {
        const int t = i / TILE_VECTORS, v = i % TILE_VECTORS;
        tile_store(out + t * PANEL_ROWS + v * TILE_LANES, sums[t][v]);
    }
}

/* Adds the first `runs` runs of `tiles` tiles, times each token, to its sums. */
typedef void span_multiplier(tile_run (*panel)[SPAN_RUNS], int tiles, int runs, const activations *a, int tokens,
                             float (*sums)[PANEL_ROWS]);

GS_INLINE void multiply_span(const decoder *d, tile_run (*panel)[SPAN_RUNS], int tiles, int runs, const activations *a,
                             int tokens, float (*sums)[PANEL_ROWS]) {
    for (int t = 0; t < tokens; t += TILE_TOKENS)
        for (int tile = 0; tile < tiles; tile++) add_tile(d, panel[tile], runs, a + t, sums[t] + tile * TILE_ROWS);
}

/* All that multiply_span asks of a decoder. */
GS_INLINE bool unpack_alike(const decoder *a, const decoder *b) {
    return a->groups == b->groups && a->whole_bytes == b->whole_bytes && (a->zero != 0) == (b->zero != 0) &&
           a->has_bases == b->has_bases && a->pairs_skip_a_run == b->pairs_skip_a_run;
}

/* Each decoder's copy of the two */

#define DEFINE_KERNELS(T)                                                                                              \
    static void unpack_span_##T(gs_type type, lane_blocks blocks, int runs, tile_run *to, int row) {                   \
        unpack_span(&T##_DECODER, type, blocks, runs, to, row);                                                        \
    }                                                                                                                  \
    static void multiply_span_##T(tile_run(*panel)[SPAN_RUNS], int tiles, int runs, const activations *a, int tokens,  \
                                  float (*sums)[PANEL_ROWS]) {                                                         \
        multiply_span(&T##_DECODER, panel, tiles, runs, a, tokens, sums);                                              \
    }
EACH_DECODER(DEFINE_KERNELS)

typedef struct {
    span_unpacker *unpack;
    span_multiplier *multiply;
} span_kernels;

/* Types that unpack alike share the first one's copy. The decoder is a constant, so the others' are never compiled. */
GS_INLINE span_multiplier *shared_multiplier(const decoder *d) {
#define TRY(T)                                                                                                         \
    if (unpack_alike(d, &T##_DECODER)) return multiply_span_##T;
    EACH_DECODER(TRY)
#undef TRY
    __builtin_unreachable();
}

static span_kernels kernels_of(gs_type type) {
    switch (decoder_of(type)->id) {
#define CASE(T)                                                                                                        \
    case T: return (span_kernels){unpack_span_##T, shared_multiplier(&T##_DECODER)};
        EACH_DECODER(CASE)
#undef CASE
    default: __builtin_unreachable();
    }
}

static __attribute__((noinline)) void quantized_panel(const gs_matrix *matrix, int first, int count, const operand *x,
                                                      float (*sums)[PANEL_ROWS]) {
    alignas(CACHE_LINE) tile_run panel[PANEL_ROWS / TILE_ROWS][SPAN_RUNS];
    const span_kernels kernels = kernels_of(matrix->type);
    const int tokens = padded_tokens(x->tokens), tiles = GS_CEIL_DIV(count, TILE_ROWS);
    const size_t stride = gs_row_bytes(matrix), span_bytes = gs_bytes_of(matrix->type, SPAN);
    const activations *a = x->quantized;
    for (int at = 0; at < matrix->columns; at += SPAN) {
        const int runs = GS_MIN(SPAN, matrix->columns - at) / RUN;
        for (int row = 0; row < tiles * TILE_ROWS; row += WIDE_LANES) {
            uint8_t padded[WIDE_LANES * LARGEST_SPAN_BYTES];
            const uint8_t *span = matrix->data + (first + GS_MIN(row, count - 1)) * stride + at / SPAN * span_bytes;
            for (int i = 0; i < WIDE_LANES; i++)
                prefetch_next_span((const uint8_t *)((uintptr_t)span + i * stride), span_bytes);
            const lane_blocks blocks = blocks_at(span, stride, count - row, runs * span_bytes / SPAN_RUNS, padded);
            kernels.unpack(matrix->type, blocks, runs, panel[row / TILE_ROWS], row % TILE_ROWS);
        }
        kernels.multiply(panel, tiles, runs, a, tokens, sums);
        a += tokens + x->others;
    }
}

/* Float weights */

enum { FLOAT_SPAN = 64 };

/* Rows past `count` repeat the last one, and their sums are never used. */
GS_INLINE void find_rows(const gs_matrix *matrix, int first, int count, int from, size_t offset,
                         const uint8_t *rows[LANES]) {
    for (int i = 0; i < LANES; i++)
        rows[i] = matrix->data + (first + GS_MIN(from + i, count - 1)) * gs_row_bytes(matrix) + offset;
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

void gs_multiply_panel(const gs_matrix *matrix, int first, int count, const operand *x, float (*sums)[PANEL_ROWS]) {
    memset(sums, 0, padded_tokens(x->tokens) * sizeof *sums);
    switch (matrix->type) {
    case GS_F32: float_panel(GS_F32, matrix, first, count, x, sums); break;
    case GS_F16: float_panel(GS_F16, matrix, first, count, x, sums); break;
    case GS_BF16: float_panel(GS_BF16, matrix, first, count, x, sums); break;
    default: quantized_panel(matrix, first, count, x, sums);
    }
}
