/* Turns blocks of the codebook and the ternary types into codes, with a row in each lane. */
#include "cpu/decoders/expanded.h"
#include "cpu/decoders/small_blocks.h"
#include "format/codebooks.h"

/* Loads the words from byte `first` to byte `end`. The last load goes back over the one before, to stay inside. */
GS_INLINE void load_all_words(lane_blocks blocks, int first, int end, wide_bits *words) {
    GS_LOOP
    for (int at = 0; at < end - first; at += 16) {
        const int inside = GS_MIN(at, end - first - 16);
        load_16_bytes(blocks, first + inside, words + inside / 4);
    }
}

/* The codebook types */

/* All that follows a leading d. No number lies across two of these words. */
typedef struct {
    unsigned first_bit;
    wide_bits words[LARGEST_EXPANDED_BYTES / 4];
} block_body;

/* The bits from number `start` + i of a field on. `start` is a run's first, so only one shift is not a constant. */
GS_INLINE wide_bits bits_from(const block_body *body, gs_field field, unsigned start, int i) {
    const unsigned at = gs_place_in(field, start) - body->first_bit, further = gs_place_in(field, i) - field.first;
    return body->words[at / 32 + further / 32] >> at % 32 >> further % 32;
}

GS_INLINE wide_bits field_at(const block_body *body, gs_field field, unsigned start, int i) {
    return field.bits ? bits_from(body, field, start, i) & ((1u << field.bits) - 1) : (wide_bits){0};
}

GS_INLINE wide_float d_of(const gs_codebook *book, lane_blocks blocks, const block_body *body) {
    if (body->first_bit) {
        excerpt start;
        load_excerpt(blocks, 0, &start);
        return f16_at(&start, 0);
    }
    wide_bits d = {0};
    GS_UNROLL
    for (int i = 0; i < 4; i++) d |= field_at(body, book->d, 0, i) << 4 * i;
    return wide_low_halves(d);
}

/* Bit i is the sign of the run's value i. */
GS_INLINE wide_bits signs_of_run(gs_field field, const block_body *body, unsigned run) {
    if (field.bits == 8) return bits_from(body, field, 4 * run, 0);
    wide_bits signs = {0};
    GS_UNROLL
    for (int i = 0; i < 4; i++) signs |= field_at(body, field, 4 * run, i) << 8 * i;
    if (field.bits == 1) return (signs << 8) - signs;
    wide_bits parities = signs ^ signs << 4;
    parities ^= parities << 2;
    return signs | ((parities ^ parities << 1) & 0x80808080);
}

/* The number of each entry, for each lane. */
typedef uint32_t entry_numbers[SPAN / 4][WIDE_LANES];

GS_INLINE void read_numbers(const gs_codebook *book, const block_body *body, entry_numbers numbers) {
    const int in_run = RUN / book->width;
    const unsigned count = SPAN / book->width;
    GS_LOOP
    for (unsigned start = 0; start < count; start += in_run) {
        GS_UNROLL
        for (int i = 0; i < in_run; i++)
            wide_store(numbers[start + i], field_at(body, book->low, start, i) | field_at(body, book->high, start, i)
                                                                                     << 8);
    }
}

/* Plain loads, of numbers that were stored well before, beat AVX2's gather. */
GS_INLINE wide_bits entries_at(const gs_codebook *book, const uint32_t numbers[WIDE_LANES]) {
    wide_bits found = {0};
    GS_UNROLL
    for (int lane = 0; lane < WIDE_LANES; lane++) found[lane] = gs_codebooks[book->first + (size_t)numbers[lane]];
    return found;
}

GS_INLINE wide_bits octet_without_signs(const gs_codebook *book, entry_numbers numbers, unsigned index) {
    if (book->width == GS_OCTET) return entries_at(book, numbers[index]);
    return entries_at(book, numbers[2 * index]) | entries_at(book, numbers[2 * index + 1]) << 4;
}

/* Adds to each of eight signed bytes, with no carry between them. */
GS_INLINE uint64_t with_zero(uint64_t levels, int zero) {
    const uint64_t tops = UINT64_C(0x8080808080808080), zeros = zero * UINT64_C(0x0101010101010101);
    return ((levels & ~tops) + (zeros & ~tops)) ^ ((levels ^ zeros) & tops);
}

GS_INLINE void expand_codebook(gs_type type, lane_blocks blocks, block_header *header) {
    const gs_codebook book = gs_codebook_of(type);
    const decoder *shared = shared_decoder_of(type);
    const uint64_t low = with_zero(book.levels[0], shared->zero), high = with_zero(book.levels[1], shared->zero);
    const int bytes = gs_layout_of(type).bytes;
    block_body body;
    body.first_bit = bytes % 4 * 8;
    load_all_words(blocks, bytes % 4, bytes, body.words);
    entry_numbers numbers;
    read_numbers(&book, &body, numbers);
    const wide_float unit = d_of(&book, blocks, &body) * book.unit;
    GS_LOOP
    for (unsigned run = 0; run < SPAN_RUNS; run++) {
        GS_UNROLL
        for (int g = 0; g < shared->groups; g++) {
            const wide_bits multiple = field_at(&body, book.multiples, run * shared->groups, g);
            header->runs[run].scale[g] = unit * wide_to_float((wide_int)(2 * multiple + 1));
        }
        const wide_bits signs = spread_by_quad(signs_of_run(book.signs, &body, run));
        GS_UNROLL
        for (int i = 0; i < RUN / GS_OCTET; i++) {
            const wide_bits octet = octet_without_signs(&book, numbers, 4 * run + i) | (signs << (3 - i) & 0x88888888);
            header->shared[run * QUADS + 2 * i] = wide_look_up(low, high, nibbles(octet, 0));
            header->shared[run * QUADS + 2 * i + 1] = wide_look_up(low, high, nibbles(octet, 1));
        }
    }
}

/* The ternary types */

GS_INLINE wide_bits codes_of_digits(wide_bits digits) {
    return digits + (EXPANDED_NARROW_DECODER.zero - 1) * 0x01010101;
}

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
