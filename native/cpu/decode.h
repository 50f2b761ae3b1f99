/* Reads weights into vectors. Each quantized type has a decoder, which is selected here; decoders/decoder.h
 * says what one is. With a constant decoder or type, each function folds to a few instructions. */
#pragma once

#include "cpu/decoders/expanded.h"
#include "cpu/decoders/fp4.h"
#include "cpu/decoders/iq4.h"
#include "cpu/decoders/k_quants.h"
#include "cpu/decoders/small_blocks.h"
#include "cpu/floats.h"
#include "cpu/prefetch.h"

enum { LARGEST_SPAN_BYTES = SPAN_RUNS * sizeof(gs_q8_0) };

#define EACH_DECODER(X) GS_EACH_SCALAR_TYPE(X) EACH_SHARED_DECODER(X)

/* The type must be a quantized one. */
GS_INLINE const decoder *decoder_of(gs_type type) {
#define ROW(T) [T] = &T##_DECODER,
    static const decoder *const DECODERS[GS_LAST_TYPE + 1] = {GS_EACH_SCALAR_TYPE(ROW)};
#undef ROW
    return DECODERS[type] ? DECODERS[type] : shared_decoder_of(type);
}

GS_INLINE void read_header(const decoder *d, gs_type type, lane_blocks blocks, block_header *header) {
    switch (d->id) {
#define CASE(T)                                                                                                        \
    case T: read_header_##T(blocks, header); break;
        GS_EACH_SCALAR_TYPE(CASE)
#undef CASE
    default: read_expanded_header(d, type, blocks, header);
    }
}

GS_INLINE void load_packed(const decoder *d, half_pair at, packed_quads *to) {
    switch (d->id) {
#define CASE(T)                                                                                                        \
    case T: load_packed_##T(at, to); break;
        GS_EACH_SCALAR_TYPE(CASE)
#undef CASE
    default: load_expanded(d, at, to);
    }
}

GS_INLINE wide_bits decode_quad(const decoder *d, const packed_quads *from, quad_place at) {
    switch (d->id) {
#define CASE(T)                                                                                                        \
    case T: return decode_quad_##T(from, at);
        GS_EACH_SCALAR_TYPE(CASE)
#undef CASE
    default: return expanded_quad(from, at);
    }
}

GS_INLINE int pairs_per_block(const decoder *d) { return GS_CEIL_DIV(d->runs, 2); }
GS_INLINE int sides_per_pair(const decoder *d) { return GS_MIN(d->runs, 2); }

/* A run's number in its block. */
GS_INLINE int run_of(const decoder *d, int pair, int side) {
    return d->pairs_skip_a_run ? pair + (pair & 2) + 2 * side : 2 * pair + side;
}

/* At the end of a matrix only `count` rows have `bytes` to read. They are then copied, with zeros for the others. */
GS_INLINE lane_blocks blocks_at(const uint8_t *first, size_t stride, int count, size_t bytes, uint8_t *padded) {
    if (__builtin_expect(count >= WIDE_LANES, true)) return (lane_blocks){first, stride};
    memset(padded, 0, WIDE_LANES * bytes);
    GS_LOOP
    for (int i = 0; i < count; i++) memcpy(padded + i * bytes, first + i * stride, bytes);
    return (lane_blocks){padded, bytes};
}
