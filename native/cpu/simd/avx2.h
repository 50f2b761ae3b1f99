/* The primitives of simd.h with AVX2, FMA and F16C, and with either form of VNNI if present. */
#pragma once

#include <immintrin.h>

/* Intrinsics of one and two integer operands, on our vector type. */
#define AVX1(name, a) (vint) _mm256_##name((__m256i)(a))
#define AVX2(name, a, b) (vint) _mm256_##name((__m256i)(a), (__m256i)(b))

/* Floats */

GS_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
GS_INLINE vfloat larger(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
GS_INLINE vfloat smaller(vfloat a, vfloat b) { return _mm256_min_ps(a, b); }

GS_INLINE float sum_of_lanes(vfloat v) {
    __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1), two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

GS_INLINE float largest_lane(vfloat v) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return GS_MAX(two[0], two[1]);
}

/* Changing widths */

GS_INLINE vint widen_shorts(const void *from) { return (vint)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
GS_INLINE vfloat load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
GS_INLINE void store_halves(gs_half *to, vfloat v) {
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

GS_INLINE vfloat low_halves(vint words) {
    const __m256i low = (__m256i)(words & 0xffff);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

GS_INLINE vint load_quarters(const uint8_t *from, size_t stride) {
    const __m256i first = _mm256_castsi128_si256(_mm_loadu_si128((const void *)from));
    return (vint)_mm256_inserti128_si256(first, _mm_loadu_si128((const void *)(from + stride)), 1);
}

GS_INLINE vint narrow_to_bytes(const vint v[4]) {
    vint shuffled = AVX2(packs_epi16, AVX2(packs_epi32, v[0], v[1]), AVX2(packs_epi32, v[2], v[3]));
    return SHUFFLE(shuffled, shuffled, 0, 4, 1, 5, 2, 6, 3, 7);
}

GS_INLINE vint look_up(uint64_t low, uint64_t high, vint nibbles) {
    return AVX2(shuffle_epi8, _mm256_set_epi64x(high, low, high, low), nibbles);
}

/* The instruction takes only a literal, and the compilers do not find it from a constant mask. */
GS_INLINE vint pick_lane(int lane, vint one, vint others) {
    switch (lane) {
    case 1: return (vint)_mm256_blend_epi32((__m256i)others, (__m256i)one, 1 << 1);
    case 2: return (vint)_mm256_blend_epi32((__m256i)others, (__m256i)one, 1 << 2);
    case 3: return (vint)_mm256_blend_epi32((__m256i)others, (__m256i)one, 1 << 3);
    case 4: return (vint)_mm256_blend_epi32((__m256i)others, (__m256i)one, 1 << 4);
    case 5: return (vint)_mm256_blend_epi32((__m256i)others, (__m256i)one, 1 << 5);
    case 6: return (vint)_mm256_blend_epi32((__m256i)others, (__m256i)one, 1 << 6);
    case 7: return (vint)_mm256_blend_epi32((__m256i)others, (__m256i)one, 1 << 7);
    default: return one;
    }
}

/* Loads limit this, so one brings four numbers. A broadcast and a blend leave the shuffle units free. */
GS_INLINE void look_up_words(const uint32_t *table, const uint8_t *numbers, vint v[4]) {
    GS_UNROLL
    for (int lane = 0; lane < LANES; lane++) {
        size_t left = (uint32_t)load_word(numbers + 4 * lane);
        GS_UNROLL
        for (int j = 0; j < 4; j++) {
            vint word = (vint)_mm256_set1_epi32(table[j == 3 ? left >> 8 : left >> j % 2 * 8 & 255]);
            PIN(word);
            v[j] = lane ? pick_lane(lane, word, v[j]) : word; /* which is not set before lane 0 */
            PIN(v[j]);
            if (j != 1) continue;
            left >>= 16;
            __asm__("" : "+Q"(left)); /* a register whose second byte has a name */
        }
    }
}

GS_INLINE vint low_sides(vint a, vint b) {
    return (vint)_mm256_inserti128_si256((__m256i)a, _mm256_castsi256_si128((__m256i)b), 1);
}
GS_INLINE vint high_sides(vint a, vint b) { return (vint)_mm256_permute2x128_si256((__m256i)a, (__m256i)b, 0x31); }

GS_INLINE void transpose(vint v[LANES]) {
    vint quads[LANES];
    GS_UNROLL
    for (int i = 0; i < LANES; i += 4) {
        vint a = AVX2(unpacklo_epi32, v[i], v[i + 1]), b = AVX2(unpacklo_epi32, v[i + 2], v[i + 3]);
        vint c = AVX2(unpackhi_epi32, v[i], v[i + 1]), d = AVX2(unpackhi_epi32, v[i + 2], v[i + 3]);
        quads[i] = AVX2(unpacklo_epi64, a, b);
        quads[i + 1] = AVX2(unpackhi_epi64, a, b);
        quads[i + 2] = AVX2(unpacklo_epi64, c, d);
        quads[i + 3] = AVX2(unpackhi_epi64, c, d);
    }
    GS_UNROLL
    for (int i = 0; i < 4; i++) {
        v[i] = low_sides(quads[i], quads[i + 4]);
        v[i + 4] = high_sides(quads[i], quads[i + 4]);
    }
}

/* Adds the two products of int16 in each lane. */
GS_INLINE vint add_dot2(vint sum, vint a, vint b) {
#if HAS_VNNI && defined(__AVXVNNI__)
    return (vint)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#else
    return sum + AVX2(madd_epi16, a, b);
#endif
}

/* Dot products of bytes */

GS_INLINE vint add_pairs(vint v) { return AVX2(madd_epi16, v, _mm256_set1_epi16(1)); }

GS_INLINE partial add_dot4(partial sum, vint codes, vint activations, bool bytes) {
#if HAS_VNNI && defined(__AVXVNNI__)
    return (void)bytes, (vint)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)activations);
#elif HAS_VNNI
    return (void)bytes, (vint)_mm256_dpbusd_epi32((__m256i)sum, (__m256i)codes, (__m256i)activations);
#else
    /* maddubs takes one side unsigned, and saturates. Neither 2 * 63 * 127 nor 2 * 128 * 127 reaches 32768. */
    if (!bytes) return add_partials(sum, AVX2(maddubs_epi16, codes, activations), false);
    return sum + add_pairs(AVX2(maddubs_epi16, AVX1(abs_epi8, codes), AVX2(sign_epi8, activations, codes)));
#endif
}

GS_INLINE vint finish_partial(partial sum, bool bytes) { return is_paired(bytes) ? add_pairs(sum) : sum; }

GS_INLINE void sum_halves(const partial pieces[8], bool bytes, partial halves[2]) {
    partial twos[4], fours[2];
    GS_UNROLL
    for (int i = 0; i < 4; i++) {
        partial a = pieces[2 * i], b = pieces[2 * i + 1];
        twos[i] = add_partials(AVX2(unpacklo_epi32, a, b), AVX2(unpackhi_epi32, a, b), bytes);
    }
    GS_UNROLL
    for (int i = 0; i < 2; i++) {
        partial a = twos[2 * i], b = twos[2 * i + 1];
        fours[i] = add_partials(AVX2(unpacklo_epi64, a, b), AVX2(unpackhi_epi64, a, b), bytes);
    }
    halves[0] = low_sides(fours[0], fours[1]);
    halves[1] = high_sides(fours[0], fours[1]);
}
