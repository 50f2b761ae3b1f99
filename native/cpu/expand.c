/* Turns blocks of the codebook and the ternary types into codes, with a row in each lane. */
#include "cpu/decoders/expanded.h"

GS_INLINE void expand_codebook(gs_type type, lane_blocks blocks, block_header *header) {
    const decoder *shared = shared_decoder_of(type);
    block_header own;
    read_codebook_header(shared, type, blocks, &own);
    GS_LOOP
    for (int run = 0; run < SPAN_RUNS; run++) {
        for (int g = 0; g < shared->groups; g++) header->runs[run].scale[g] = own.runs[run].scale[g];
        GS_UNROLL
        for (int half = 0; half < 2; half++)
            decode_half_run(shared, type, &own, run, half, header->shared + run * QUADS + half * HALF_QUADS);
    }
}

/* The ternary types */

GS_INLINE wide_bits codes_of_digits(wide_bits digits) { return digits + (EXPANDED_DECODER.zero - 1) * 0x01010101; }

/* Digit k of word i goes to quad k * count + i. The even and the odd bytes are tripled apart, for room to carry. */
static void expand_fractions(const wide_bits *words, int count, int digits, wide_bits *quads) {
    GS_LOOP
    for (int i = 0; i < count; i++) {
        wide_bits even = words[i], odd = words[i] >> 8;
        GS_LOOP
        for (int k = 0; k < digits; k++) {
            even = (even & 0x00ff00ff) * 3;
            odd = (odd & 0x00ff00ff) * 3;
            quads[k * count + i] = codes_of_digits((even >> 8 & 0x00030003) | (odd & 0x03000300));
        }
    }
}

static void expand_ternary(gs_type type, lane_blocks blocks, block_header *header) {
    const int bytes = gs_layout_of(type).bytes;
    wide_bits words[sizeof(gs_tq2_0) / 4];
    load_all_words(blocks, 0, bytes - sizeof(gs_half), words);
    excerpt end;
    load_excerpt(blocks, bytes - 16, &end);
    for (int run = 0; run < SPAN_RUNS; run++) header->runs[run].scale[0] = wide_low_halves(end.words[3] >> 16);
    if (type == GS_TQ1_0) {
        expand_fractions(words, 8, 5, header->shared);
        expand_fractions(words + 8, 4, 5, header->shared + 40);
        expand_fractions(words + 12, 1, 4, header->shared + 60);
        return;
    }
    GS_LOOP
    for (int run = 0; run < SPAN_RUNS; run++)
        for (int i = 0; i < QUADS; i++)
            header->shared[run * QUADS + i] = codes_of_digits(words[run / 4 * QUADS + i] >> run % 4 * 2 & 0x03030303);
}

void gs_expand(gs_type type, lane_blocks blocks, block_header *header) {
    switch (type) {
#define CASE(T)                                                                                                        \
    case T: expand_codebook(T, blocks, header); break;
        GS_EACH_CODEBOOK_TYPE(CASE)
#undef CASE
    default: expand_ternary(type, blocks, header);
    }
}
