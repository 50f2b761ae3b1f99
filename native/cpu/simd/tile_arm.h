/* A tile's dot products with Arm's dot product extension, or with its int8 matrix multiply (i8mm). */
#pragma once

#ifdef __ARM_FEATURE_MATMUL_INT8

/* smmla takes eight values of two tokens and of two rows, and adds to [token 0: row 0, row 1; token 1: row 0, row 1].
 * So each two quads are stored as eight codes of rows 0 and 1, then eight of rows 2 and 3. */
GS_INLINE void arrange_quads(wide_bits quads[4]) {
    GS_UNROLL
    for (int i = 0; i < LANES; i += 2) {
        const wide_bits first = quads[i], second = quads[i + 1];
        quads[i] = vzip1q_u32(first, second), quads[i + 1] = vzip2q_u32(first, second);
    }
}

/* Eight bytes of a, then eight of b: their first halves, or their second. */
GS_INLINE vint join_halves(vint a, vint b, int half) {
    return half ? SHUFFLE(a, b, 2, 3, 6, 7) : SHUFFLE(a, b, 0, 1, 4, 5);
}

GS_INLINE void tile_add_dots(tile_partial sums[TILE_TOKENS][TILE_VECTORS], const tile_quad *quads, int count,
                             const int8_t *const tokens[TILE_TOKENS], bool bytes) {
    (void)bytes;
    vint squares[TILE_TOKENS][TILE_VECTORS]; /* [t] has tokens t & ~1 and t | 1, against the vector's row pair t & 1 */
    GS_UNROLL
    for (int i = 0; i < TILE_TOKENS * TILE_VECTORS; i++) {
        const int t = i / TILE_VECTORS, v = i % TILE_VECTORS;
        squares[t][v] = join_halves(sums[t & ~1][v], sums[t | 1][v], t & 1);
    }
    GS_UNROLL
    for (int quad = 0; quad < count; quad += 2) {
        GS_UNROLL
        for (int i = 0; i < TILE_TOKENS * TILE_VECTORS; i++) {
            const int t = i % TILE_TOKENS, v = i / TILE_TOKENS, at = quad / 4 * VECTOR_BYTES;
            const vint two = join_halves(load_bits(tokens[t & ~1] + at), load_bits(tokens[t | 1] + at), quad / 2 % 2);
            const vint rows = load_bits(quads[quad + (t & 1)] + v * LANES);
            squares[t][v] = vmmlaq_s32(squares[t][v], (int8x16_t)two, (int8x16_t)rows);
        }
    }
    GS_UNROLL
    for (int i = 0; i < TILE_TOKENS * TILE_VECTORS; i++) {
        const int t = i / TILE_VECTORS, v = i % TILE_VECTORS;
        sums[t][v] = join_halves(squares[t & ~1][v], squares[t | 1][v], t & 1);
    }
}

#else

GS_INLINE void arrange_quads(wide_bits quads[4]) { (void)quads; }

/* sdot picks a token's quad from a lane, so one load of activations serves four quads. */
GS_INLINE void tile_add_dots(tile_partial sums[TILE_TOKENS][TILE_VECTORS], const tile_quad *quads, int count,
                             const int8_t *const tokens[TILE_TOKENS], bool bytes) {
    (void)bytes;
    GS_UNROLL
    for (int quad = 0; quad < count; quad++) {
        GS_UNROLL
        for (int i = 0; i < TILE_TOKENS * TILE_VECTORS; i++) {
            const int t = i % TILE_TOKENS, v = i / TILE_TOKENS;
            const int8x16_t rows = (int8x16_t)load_bits(quads[quad] + v * LANES);
            const int8x16_t four = vld1q_s8(tokens[t] + quad / 4 * VECTOR_BYTES);
            sums[t][v] = quad % 4 == 0   ? vdotq_laneq_s32(sums[t][v], rows, four, 0)
                         : quad % 4 == 1 ? vdotq_laneq_s32(sums[t][v], rows, four, 1)
                         : quad % 4 == 2 ? vdotq_laneq_s32(sums[t][v], rows, four, 2)
                                         : vdotq_laneq_s32(sums[t][v], rows, four, 3);
        }
    }
}

#endif
