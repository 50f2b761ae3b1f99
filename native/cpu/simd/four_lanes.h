/* The primitives that SSE and NEON share, in the compiler's own operators on 16-byte vectors. */
#pragma once

GS_INLINE float sum_of_lanes(vfloat v) { return (v[0] + v[2]) + (v[1] + v[3]); }

GS_INLINE float largest_lane(vfloat v) {
    v = larger(v, (vfloat)SHUFFLE((vint)v, (vint)v, 2, 3, 0, 1));
    return GS_MAX(v[0], v[1]);
}

GS_INLINE vint load_quarters(const uint8_t *from, size_t stride) { return (void)stride, load_bits(from); }

GS_INLINE void look_up_words(const uint32_t *table, const uint8_t *numbers, vint v[4]) {
    GS_UNROLL
    for (int j = 0; j < 4; j++)
        v[j] = (vint)(vuint){table[numbers[j]], table[numbers[4 + j]], table[numbers[8 + j]], table[numbers[12 + j]]};
}

GS_INLINE void transpose(vint v[LANES]) {
    vint a = SHUFFLE(v[0], v[1], 0, 4, 1, 5), b = SHUFFLE(v[0], v[1], 2, 6, 3, 7);
    vint c = SHUFFLE(v[2], v[3], 0, 4, 1, 5), d = SHUFFLE(v[2], v[3], 2, 6, 3, 7);
    v[0] = SHUFFLE(a, c, 0, 1, 4, 5);
    v[1] = SHUFFLE(a, c, 2, 3, 6, 7);
    v[2] = SHUFFLE(b, d, 0, 1, 4, 5);
    v[3] = SHUFFLE(b, d, 2, 3, 6, 7);
}

/* The sums of neighbouring lanes: a's two, then b's two. */
GS_INLINE partial add_neighbours(partial a, partial b, bool bytes);

GS_INLINE void sum_halves(const partial pieces[8], bool bytes, partial halves[2]) {
    GS_UNROLL
    for (int h = 0; h < 2; h++)
        halves[h] = add_neighbours(add_neighbours(pieces[h], pieces[2 + h], bytes),
                                   add_neighbours(pieces[4 + h], pieces[6 + h], bytes), bytes);
}
