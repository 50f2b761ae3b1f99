/* The codebook types, IQ1_S to IQ3_S. A block has 256 values:
 *     value = d * unit * (2 * multiple + 1) * level(code)
 * A code has four bits. The low three of 8 or 4 neighbours come together, as an entry of the type's codebook, and the
 * fourth is a sign. An octet is eight codes in a word: byte i has code i in its low nibble, and code i + 4 above it.
 *
 * The types differ only in the numbers of gs_codebook_of, which all the decoders and the quantizer read. */
#pragma once

#include "format/blocks.h"

enum { GS_CODEBOOK_BLOCK = 256, GS_OCTET = 8, GS_SIGN_BIT = 3, GS_LARGEST_CODEBOOK = 2048 };

/* A list of small numbers in a block. Number i starts at bit first + i / 4 * step_of_four + i % 4 * step. */
typedef struct {
    int bits, first, step, step_of_four;
} gs_field;

typedef struct {
    int first, count; /* of its entries in gs_codebooks; none for any other type */
    int width;        /* an entry's codes: a whole octet, or only the low nibbles of one */
    int sizes;        /* the codes in entries are below this */
    /* Signed bytes, for the codes without the sign bit and with it. In the IQ1 types that bit does not negate: it moves
     * the levels -8, 0 and 8 down by one, in place of up. */
    uint64_t levels[2];
    float unit;
    gs_field d;         /* its four nibbles */
    gs_field low, high; /* the two parts of each entry's number */
    gs_field signs;     /* of each octet: 8 bits, or 7 of an even number, or 1 for all its codes */
    gs_field multiples; /* of each group */
} gs_codebook;

GS_ANYWHERE gs_field gs_even_field(int bits, int first, int step) { return (gs_field){bits, first, step, 4 * step}; }

GS_ANYWHERE gs_codebook gs_codebook_of(gs_type type) {
    const uint64_t ones[2] = {0x0901f9, 0x07fff7};                     /* -7, 1, 9 and -9, -1, 7 */
    const uint64_t twos[2] = {0x2b1908, 0xd5e7f8};                     /* 8, 25, 43 */
    const uint64_t wide[2] = {0x1f1a16120e0a0602, 0xe1e6eaeef2f6fafe}; /* 2, 6, ... 26, 31 */
    const uint64_t odd[2] = {0x0f0d0b0907050301, 0xf1f3f5f7f9fbfdff};  /* 1, 3, ... 15 */
    const gs_field d = gs_even_field(4, 0, 4), bytes = gs_even_field(8, 16, 8), none = {0};
    /* clang-format off */
    switch (type) {
    case GS_IQ1_S: return (gs_codebook){0, 2048, 8, 3, {ones[0], ones[1]}, 0.125f, d,
        bytes, {3, 34 * 8, 3, 16}, {1, 34 * 8 + 15, 0, 16}, gs_even_field(3, 34 * 8 + 12, 16)};
    case GS_IQ1_M: return (gs_codebook){0, 2048, 8, 3, {ones[0], ones[1]}, 0.125f, gs_even_field(4, 48 * 8 + 12, 16),
        gs_even_field(8, 0, 8), gs_even_field(3, 32 * 8, 4), gs_even_field(1, 32 * 8 + 3, 4), {3, 48 * 8, 3, 16}};
    case GS_IQ2_XXS: return (gs_codebook){2048, 256, 8, 3, {twos[0], twos[1]}, 0.125f, d,
        {8, 16, 8, 64}, none, {7, 6 * 8, 7, 64}, gs_even_field(4, 6 * 8 + 28, 64)};
    case GS_IQ2_XS: return (gs_codebook){2304, 512, 8, 3, {twos[0], twos[1]}, 0.125f, d,
        gs_even_field(9, 16, 16), none, gs_even_field(7, 16 + 9, 16), gs_even_field(4, 66 * 8, 4)};
    case GS_IQ2_S: return (gs_codebook){2816, 1024, 8, 3, {twos[0], twos[1]}, 0.125f, d,
        bytes, gs_even_field(2, 66 * 8, 2), gs_even_field(8, 34 * 8, 8), gs_even_field(4, 74 * 8, 4)};
    case GS_IQ3_XXS: return (gs_codebook){3840, 256, 4, 8, {wide[0], wide[1]}, 0.5f, d,
        bytes, none, {7, 66 * 8, 7, 32}, gs_even_field(4, 66 * 8 + 28, 32)};
    case GS_IQ3_S: return (gs_codebook){4096, 512, 4, 8, {odd[0], odd[1]}, 1, d,
        bytes, gs_even_field(1, 66 * 8, 1), gs_even_field(8, 74 * 8, 8), gs_even_field(4, 106 * 8, 4)};
    default: return (gs_codebook){0};
    }
    /* clang-format on */
}

GS_ANYWHERE bool gs_has_codebook(gs_type type) { return gs_codebook_of(type).count; }

/* Each codebook is sorted, by its entries' last codes first. */
extern const uint32_t gs_codebooks[];

GS_ANYWHERE unsigned gs_place_in(gs_field field, unsigned i) {
    return field.first + i / 4 * field.step_of_four + i % 4 * field.step;
}

/* No number lies in more than two bytes. */
GS_ANYWHERE uint32_t gs_read_field(const uint8_t *block, gs_field field, int i) {
    const unsigned at = gs_place_in(field, i), last = at + GS_MAX(field.bits, 1) - 1;
    return (block[at / 8] | (uint32_t)block[last / 8] << 8) >> at % 8 & ((1u << field.bits) - 1);
}

GS_ANYWHERE gs_half gs_read_d(const gs_codebook *book, const uint8_t *block) {
    uint32_t d = 0;
    for (int i = 0; i < 4; i++) d |= gs_read_field(block, book->d, i) << 4 * i;
    return (gs_half)d;
}

/* What d is multiplied by. */
GS_ANYWHERE float gs_read_scale(const gs_codebook *book, const uint8_t *block, int group) {
    return book->unit * (float)(2 * gs_read_field(block, book->multiples, group) + 1);
}

/* Where an octet has its code i. */
GS_ANYWHERE int gs_code_shift(int i) { return i % 4 * 8 + i / 4 * 4; }

/* `entries` is gs_codebooks, or a device's copy. */
GS_ANYWHERE uint32_t gs_read_octet(const gs_codebook *book, const uint32_t *entries, const uint8_t *block, int index) {
    const int parts = GS_OCTET / book->width;
    uint32_t octet = 0, signs = gs_read_field(block, book->signs, index);
    for (int part = 0; part < parts; part++) {
        const int i = index * parts + part;
        const uint32_t number = gs_read_field(block, book->low, i) | gs_read_field(block, book->high, i) << 8;
        octet |= entries[book->first + number] << 4 * part;
    }
    if (book->signs.bits == 1) signs *= 255;
    if (book->signs.bits == 7) signs |= (0x6996u >> ((signs ^ signs >> 4) & 15) & 1) << 7; /* each nibble's parity */
    for (int i = 0; i < GS_OCTET; i++) octet |= (signs >> i & 1) << (gs_code_shift(i) + GS_SIGN_BIT);
    return octet;
}

/* Of the code in the low four bits. */
GS_ANYWHERE int gs_codebook_level(const gs_codebook *book, uint32_t code) {
    return (int8_t)((code >> GS_SIGN_BIT & 1 ? book->levels[1] : book->levels[0]) >> code % 8 * 8);
}

/* A block as the terms of the formula. */
typedef struct {
    gs_half d;
    uint8_t multiples[GS_CODEBOOK_BLOCK / 16];
    uint32_t octets[GS_CODEBOOK_BLOCK / GS_OCTET]; /* of the codebook's entries, with signs that the type can hold */
} gs_codebook_fields;

void gs_pack_codebook_block(gs_type type, const gs_codebook_fields *fields, uint8_t *block);
void gs_dequantize_codebook_block(gs_type type, const uint8_t *block, float values[GS_CODEBOOK_BLOCK]);
