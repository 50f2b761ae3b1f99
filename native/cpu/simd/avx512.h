/* The primitives of wide.h with AVX-512, and with its VNNI if present. */
#pragma once

GS_INLINE wide_bits wide_load_quarters(const uint8_t *from, size_t stride) {
    __m512i v = _mm512_castsi256_si512((__m256i)load_quarters(from, stride));
    v = _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(from + 2 * stride)), 2);
    return (wide_bits)_mm512_inserti32x4(v, _mm_loadu_si128((const void *)(from + 3 * stride)), 3);
}

GS_INLINE wide_float wide_load_halves(const gs_half *from) { return _mm512_cvtph_ps((__m256i)load_bits(from)); }
GS_INLINE wide_float wide_low_halves(wide_bits words) {
    return _mm512_cvtph_ps((__m256i) __builtin_convertvector(words, vushort));
}
GS_INLINE wide_bits wide_look_up(uint64_t low, uint64_t high, wide_bits nibbles) {
    return (wide_bits)_mm512_shuffle_epi8(_mm512_set4_epi64(high, low, high, low), (__m512i)nibbles);
}
GS_INLINE void wide_look_up_words(const uint32_t *table, const uint8_t *numbers, wide_int v[4]) {
    vint low[4], high[4];
    look_up_words(table, numbers, low);
    look_up_words(table, numbers + VECTOR_BYTES, high);
    GS_UNROLL
    for (int j = 0; j < 4; j++)
        v[j] = (wide_int)_mm512_inserti64x4(_mm512_castsi256_si512((__m256i)low[j]), (__m256i)high[j], 1);
}
GS_INLINE wide_float wide_multiply_add(wide_float a, wide_float b, wide_float c) { return _mm512_fmadd_ps(a, b, c); }

GS_INLINE __m512i wide_add_pairs(__m512i v) { return _mm512_madd_epi16(v, _mm512_set1_epi16(1)); }

GS_INLINE wide_float wide_finish(wide_int sum, bool bytes) {
    return wide_to_float(is_paired(bytes) ? (wide_int)wide_add_pairs((__m512i)sum) : sum);
}

#if HAS_SHORT_DOTS
GS_INLINE wide_int wide_add_dot2(wide_int sum, wide_bits a, wide_bits b) {
    return (wide_int)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
#endif

GS_INLINE wide_int wide_add_dot4(wide_int partials, wide_bits codes, wide_bits activations, bool bytes) {
    const __m512i c = (__m512i)codes, a = (__m512i)activations;
    __m512i sum = (__m512i)partials;
#if HAS_VNNI
    (void)bytes;
    sum = _mm512_dpbusd_epi32(sum, c, a);
#else
    if (bytes) { /* AVX-512 has no sign instruction, so the activations are negated under a mask */
        const __m512i signed_as_codes = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(c), _mm512_setzero_si512(), a);
        sum = _mm512_add_epi32(sum, wide_add_pairs(_mm512_maddubs_epi16(_mm512_abs_epi8(c), signed_as_codes)));
    } else {
        sum = _mm512_add_epi16(sum, _mm512_maddubs_epi16(c, a));
    }
#endif
    return (wide_int)sum;
}
