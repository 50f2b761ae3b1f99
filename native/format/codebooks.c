#include "format/codebooks.h"

const uint32_t gs_codebooks[] = {
#include "format/codebooks.inc"
};

void gs_dequantize_codebook_block(gs_type type, const uint8_t *block, float values[GS_CODEBOOK_BLOCK]) {
    const gs_codebook book = gs_codebook_of(type);
    const float d = gs_half_to_float(gs_read_d(&book, block));
    for (int at = 0; at < GS_CODEBOOK_BLOCK; at += GS_OCTET) {
        const float scale = d * gs_read_scale(&book, block, at / gs_layout_of(type).group);
        const uint32_t octet = gs_read_octet(&book, gs_codebooks, block, at / GS_OCTET);
        for (int i = 0; i < GS_OCTET; i++)
            values[at + i] = scale * (float)gs_codebook_level(&book, octet >> gs_code_shift(i));
    }
}

/* Keeps the number's low bits. Packing starts from a block of zeros. */
static inline void write_field(uint8_t *block, gs_field field, int i, uint32_t number) {
    const unsigned at = gs_place_in(field, i), moved = (number & ((1u << field.bits) - 1)) << at % 8;
    block[at / 8] |= moved;
    if (at % 8 + field.bits > 8) block[at / 8 + 1] |= moved >> 8;
}

/* An entry with its last codes in the highest bits, as the codebooks are sorted. */
static uint64_t sorting_key(uint32_t entry) { return (uint64_t)(entry & 0xf0f0f0f0) << 32 | (entry & 0x0f0f0f0f); }

/* A binary search, in a count that is a power of two. */
static uint32_t number_of(const gs_codebook *book, uint32_t entry) {
    const uint32_t *entries = gs_codebooks + book->first;
    uint32_t number = 0;
    for (uint32_t step = book->count / 2; step; step /= 2)
        number += step * (sorting_key(entries[number + step]) <= sorting_key(entry));
    return number;
}

void gs_pack_codebook_block(gs_type type, const gs_codebook_fields *fields, uint8_t *block) {
    const gs_codebook book = gs_codebook_of(type);
    const gs_layout layout = gs_layout_of(type);
    const int parts = GS_OCTET / book.width;
    memset(block, 0, layout.bytes);
    for (int i = 0; i < 4; i++) write_field(block, book.d, i, fields->d >> 4 * i);
    for (int g = 0; g < layout.values / layout.group; g++) write_field(block, book.multiples, g, fields->multiples[g]);
    for (int index = 0; index < GS_COUNT(fields->octets); index++) {
        const uint32_t octet = fields->octets[index];
        for (int part = 0; part < parts; part++) {
            const uint32_t number = number_of(&book, octet >> 4 * part & (parts == 1 ? 0x77777777 : 0x07070707));
            write_field(block, book.low, index * parts + part, number);
            write_field(block, book.high, index * parts + part, number >> 8);
        }
        uint32_t signs = 0;
        for (int i = 0; i < GS_OCTET; i++) signs |= (octet >> (gs_code_shift(i) + GS_SIGN_BIT) & 1) << i;
        write_field(block, book.signs, index, signs);
    }
}
