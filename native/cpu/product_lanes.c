/* Quantized products for a few tokens, with a row in each lane. Codes go from the file's layout through registers to
 * all the tokens, and no sum across lanes is left. */
#include "cpu/product.h"

enum { SCOUT_BYTES = 16384 }; /* one line is fetched this much further on, so that its page is known in time */

/* The tokens' activations for the span that a block lies in. */
typedef struct {
    const activations *of_token;
    int tokens;
    int first_run; /* the block's, in the span */
} block_input;

/* For each side of a pair and each token. They go forward together, so that none waits on its own last step. */
typedef wide_int pair_dots[2][FEW_TOKENS];
typedef wide_float pair_sums[2][FEW_TOKENS];

GS_INLINE void start_dots(const decoder *d, block_input x, int pair, int group, pair_dots dots) {
    GS_UNROLL
    for (int side = 0; side < sides_per_pair(d); side++) {
        const int run = x.first_run + run_of(d, pair, side);
        GS_UNROLL
        for (int t = 0; t < x.tokens; t++) dots[side][t] = wide_splat(d->zero ? x.of_token[t].start[group][run] : 0);
    }
}

GS_INLINE void add_dots(const decoder *d, block_input x, half_pair at, const packed_quads *packed, pair_dots dots) {
    GS_UNROLL
    for (int quad = 0; quad < HALF_QUADS; quad++) {
        GS_UNROLL
        for (int side = 0; side < sides_per_pair(d); side++) {
            const wide_bits codes = decode_quad(d, packed, (quad_place){side, at.half, quad});
            const int run = x.first_run + run_of(d, at.pair, side);
            GS_UNROLL
            for (int t = 0; t < x.tokens; t++) {
                const int32_t four = load_word(x.of_token[t].codes + run * RUN + 4 * (at.half * HALF_QUADS + quad));
                wide_int dot = wide_add_dot4(dots[side][t], codes, (wide_bits)wide_splat(four), d->whole_bytes);
                WIDE_PIN(dot);
                dots[side][t] = dot;
            }
        }
    }
}

GS_INLINE void scale_dots(const decoder *d, int tokens, half_pair at, int group, pair_dots dots, pair_sums scaled) {
    GS_UNROLL
    for (int side = 0; side < sides_per_pair(d); side++) {
        const wide_float scale = at.header->runs[run_of(d, at.pair, side)].scale[group];
        GS_UNROLL
        for (int t = 0; t < tokens; t++) {
            const wide_float dot = wide_finish(dots[side][t], d->whole_bytes);
            scaled[side][t] = group == 0 ? dot * scale : wide_multiply_add(dot, scale, scaled[side][t]);
        }
    }
}

GS_INLINE void add_pair(const decoder *d, lane_blocks blocks, const block_header *header, int pair, block_input x,
                        wide_float *sums) {
    const bool half_is_group = d->groups == 2;
    packed_quads packed;
    pair_dots dots;
    pair_sums scaled;
    GS_UNROLL
    for (int half = 0; half < 2; half++) {
        const half_pair at = {blocks, header, pair, half};
        const int group = half_is_group ? half : 0;
        load_packed(d, at, &packed);
        if (half_is_group || half == 0) start_dots(d, x, pair, group, dots);
        add_dots(d, x, at, &packed, dots);
        if (half_is_group || half == 1) scale_dots(d, x.tokens, at, group, dots, scaled);
    }
    GS_UNROLL
    for (int side = 0; side < sides_per_pair(d); side++) {
        const int run = x.first_run + run_of(d, pair, side);
        GS_UNROLL
        for (int t = 0; t < x.tokens; t++)
            sums[t] = wide_multiply_add(scaled[side][t], wide_broadcast(x.of_token[t].scale[run]), sums[t]);
    }
}

GS_INLINE void add_bases(const decoder *d, const run_scales *scales, int runs, block_input x, wide_float *sums) {
    for (int run = 0; run < runs; run++) {
        GS_UNROLL
        for (int g = 0; g < d->groups; g++) {
            GS_UNROLL
            for (int t = 0; t < x.tokens; t++)
                sums[t] = wide_multiply_add(scales[run].base[g], wide_broadcast(x.of_token[t].total[g][run]), sums[t]);
        }
    }
}

GS_INLINE void prefetch_rows(const operand *input, uintptr_t ahead, int bytes) {
    if (input->reads_across_pages) {
        prefetch_across_pages(PAGE_GROUP, ahead, bytes);
    } else {
        prefetch_lines(ahead, bytes);
        prefetch_lines(ahead + SCOUT_BYTES, 1);
    }
}

/* Memory is slow to feed a stream for each lane, so the next rows are fetched meanwhile, as one run. */
GS_INLINE void multiply_lanes(const decoder *d, int tokens, const gs_matrix *matrix, int first, int count,
                              const operand *input, wide_float *sums) {
    const unsigned runs = (unsigned)matrix->columns / RUN;
    const size_t block_bytes = is_shared(d) ? gs_layout_of(matrix->type).bytes : d->block_bytes;
    const size_t row_bytes = runs / d->runs * block_bytes;
    const bool is_small = d->runs < SPAN_RUNS;
    const uint8_t *block = matrix->data + first * row_bytes;
    const int most_pair_bytes = WIDE_LANES * d->block_bytes / pairs_per_block(d);
    uintptr_t ahead = (uintptr_t)block + WIDE_LANES * row_bytes;
    uint8_t padded[WIDE_LANES * LARGEST_SPAN_BYTES];
    run_scales small_blocks[SPAN_RUNS]; /* their bases wait for the end of the span */
    for (unsigned run = 0; run < runs; run += d->runs) {
        const lane_blocks blocks = blocks_at(block, row_bytes, count, block_bytes, padded);
        const block_input x = {input->quantized + run / SPAN_RUNS * tokens, tokens, is_small ? run % SPAN_RUNS : 0};
        block_header header;
        read_header(d, matrix->type, blocks, &header);
        GS_LOOP
        for (int pair = 0; pair < pairs_per_block(d); pair++) {
            prefetch_rows(input, ahead, most_pair_bytes);
            add_pair(d, blocks, &header, pair, x, sums);
            ahead += WIDE_LANES * block_bytes / pairs_per_block(d);
        }
        if (d->has_bases) {
            const int runs_so_far = x.first_run + d->runs;
            if (is_small) {
                for (int g = 0; g < d->groups; g++) small_blocks[x.first_run].base[g] = header.runs[0].base[g];
            }
            if (runs_so_far == SPAN_RUNS || run + d->runs == runs)
                add_bases(d, is_small ? small_blocks : header.runs, runs_so_far, x, sums);
        }
        block += block_bytes;
    }
}

GS_INLINE void multiply(const decoder *d, int tokens, const gs_matrix *matrix, int first, int count, const operand *x,
                        float (*out)[PANEL_ROWS]) {
    for (int row = 0; row < count; row += WIDE_LANES) {
        wide_float sums[FEW_TOKENS] = {0};
        multiply_lanes(d, tokens, matrix, first + row, count - row, x, sums);
        for (int t = 0; t < tokens; t++) wide_store(out[t] + row, (wide_bits)sums[t]);
    }
}

/* Each copy is a function of its own, since the compiler's time grows faster than a function's length. */
#define DEFINE_PRODUCT(name, T, tokens)                                                                                \
    static void name(const gs_matrix *matrix, int first, int count, const operand *x, float (*sums)[PANEL_ROWS]) {     \
        multiply(&T##_DECODER, tokens, matrix, first, count, x, sums);                                                 \
    }
#define DEFINE_PRODUCTS(T) DEFINE_PRODUCT(times_one_##T, T, 1) DEFINE_PRODUCT(times_few_##T, T, FEW_TOKENS)
EACH_DECODER(DEFINE_PRODUCTS)

#define DEFINE_CODEBOOK_PRODUCT(T)                                                                                     \
    static void times_one_##T(const gs_matrix *matrix, int first, int count, const operand *x,                         \
                              float (*sums)[PANEL_ROWS]) {                                                             \
        decoder own = *shared_decoder_of(T);                                                                           \
        own.looks_up = T;                                                                                              \
        multiply(&own, 1, matrix, first, count, x, sums);                                                              \
    }
GS_EACH_CODEBOOK_TYPE(DEFINE_CODEBOOK_PRODUCT)

#define ROW(T) [T] = {times_one_##T, times_few_##T},
#define CODEBOOK_ROW(T) [T] = {times_one_##T},
static const struct {
    product *one_token, *few_tokens;
} PRODUCTS[] = {EACH_DECODER(ROW) GS_EACH_CODEBOOK_TYPE(CODEBOOK_ROW)};

void gs_multiply_lanes(const gs_matrix *matrix, int first, int count, const operand *x, float (*sums)[PANEL_ROWS]) {
    const int id = x->tokens == 1 && gs_has_codebook(matrix->type) ? (int)matrix->type : decoder_of(matrix->type)->id;
    product *const chosen = x->tokens == 1 ? PRODUCTS[id].one_token : PRODUCTS[id].few_tokens;
    chosen(matrix, first, count, x, sums);
}
