/* Decodes the codebook types. The header's own words are each run's signs, spread by quad, and then the numbers of the
 * entries. Numbers that are whole bytes stay four to a word. */
#pragma once

#include "cpu/decoders/small_blocks.h"
#include "format/codebooks.h"

enum { LARGEST_CODEBOOK_BYTES = 110 }; /* IQ3_S's block */

/* All that follows a leading d. No number lies across two of these words. */
typedef struct {
    unsigned first_bit;
    wide_bits words[LARGEST_CODEBOOK_BYTES / 4];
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
    if (field.step == 7) { /* four in a row, which move apart by halves */
        const wide_bits four = bits_from(body, field, 4 * run, 0), twos = (four & 0x3fff) | (four << 2 & 0x3fff0000);
        signs = twos + (twos & 0x3f803f80);
    } else {
        GS_UNROLL
        for (int i = 0; i < 4; i++) signs |= field_at(body, field, 4 * run, i) << 8 * i;
    }
    if (field.bits == 1) return (signs << 8) - signs;
    wide_bits parities = signs ^ signs << 4;
    parities ^= parities << 2;
    return signs | ((parities ^ parities << 1) & 0x80808080);
}

GS_INLINE int numbers_in_word(const gs_codebook *book) { return book->count == 256 ? 4 : 1; }

GS_INLINE void read_codebook_header(const decoder *d, gs_type type, lane_blocks blocks, block_header *header) {
    const gs_codebook book = gs_codebook_of(type);
    const int bytes = gs_layout_of(type).bytes, own_groups = RUN / gs_layout_of(type).group;
    const int in_run = RUN / book.width, in_word = numbers_in_word(&book);
    block_body body;
    body.first_bit = bytes % 4 * 8;
    load_all_words(blocks, bytes % 4, bytes, body.words);
    const wide_float unit = d_of(&book, blocks, &body) * book.unit;
    GS_UNROLL
    for (unsigned run = 0; run < SPAN_RUNS; run++) {
        GS_UNROLL
        for (int i = 0; i < in_run; i += in_word)
            header->shared[SPAN_RUNS + (run * in_run + i) / in_word] =
                in_word > 1
                    ? bits_from(&body, book.low, run * in_run, i)
                    : field_at(&body, book.low, run * in_run, i) | field_at(&body, book.high, run * in_run, i) << 8;
        GS_UNROLL
        for (int g = 0; g < d->groups; g++) {
            const wide_bits multiple = field_at(&body, book.multiples, run * own_groups, g % own_groups);
            header->runs[run].scale[g] = unit * wide_to_float((wide_int)(2 * multiple + 1));
        }
        header->shared[run] = spread_by_quad(signs_of_run(book.signs, &body, run));
    }
}

/* Those of half a run: two or four. Plain loads, of numbers that were stored well before, beat AVX2's gather. */
GS_INLINE void look_up_entries(const gs_codebook *book, const block_header *header, size_t run, int half,
                               wide_bits entries[HALF_QUADS]) {
    const int count = RUN / 2 / book->width, in_word = numbers_in_word(book);
    const wide_bits *numbers = header->shared + SPAN_RUNS + run * (2 * count / in_word) + half * count / in_word;
    if (in_word == 4) {
        wide_int four[4];
        wide_look_up_words(gs_codebooks + book->first, (const uint8_t *)numbers, four);
        GS_UNROLL
        for (int i = 0; i < count; i++) entries[i] = (wide_bits)four[half * count % 4 + i];
        return;
    }
    GS_UNROLL
    for (int i = 0; i < count; i++) {
        wide_bits found = {0};
        GS_UNROLL
        for (int lane = 0; lane < WIDE_LANES; lane++)
            found[lane] = gs_codebooks[book->first + (size_t)load_word((const uint32_t *)(numbers + i) + lane)];
        entries[i] = found;
    }
}

/* Adds to each of eight signed bytes, with no carry between them. */
GS_INLINE uint64_t with_zero(uint64_t levels, int zero) {
    const uint64_t tops = UINT64_C(0x8080808080808080), zeros = zero * UINT64_C(0x0101010101010101);
    return ((levels & ~tops) + (zeros & ~tops)) ^ ((levels ^ zeros) & tops);
}

GS_INLINE void decode_half_run(const decoder *d, gs_type type, const block_header *header, int run, int half,
                               wide_bits quads[HALF_QUADS]) {
    const gs_codebook book = gs_codebook_of(type);
    const uint64_t low = with_zero(book.levels[0], d->zero), high = with_zero(book.levels[1], d->zero);
    const wide_bits signs = header->shared[run];
    wide_bits entries[HALF_QUADS] = {0};
    look_up_entries(&book, header, run, half, entries);
    GS_UNROLL
    for (int quad = 0; quad < HALF_QUADS; quad++) {
        const int octet = 2 * half + quad / 2, side = quad % 2;
        const wide_bits codes = book.width == GS_OCTET
                                    ? nibbles(entries[quad / 2] | (signs << (3 - octet) & 0x88888888), side)
                                    : entries[quad] | bit_field(signs, octet + 4 * side, 1, GS_SIGN_BIT);
        quads[quad] = wide_look_up(low, high, codes);
    }
}
