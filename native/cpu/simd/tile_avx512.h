/* The tile primitives with AVX-512, and with its VNNI if present. */
#pragma once

/* The tests' emulation has no register to pin 64 bytes in. */
#ifndef PIN_512
#define PIN_512 PIN
#endif

typedef __m512i tile_partial;

GS_INLINE tile_float tile_multiply_add(tile_float a, tile_float b, tile_float c) { return _mm512_fmadd_ps(a, b, c); }
GS_INLINE tile_float tile_load_halves(const gs_half *from) { return _mm512_cvtph_ps((__m256i)load_bits(from)); }
GS_INLINE tile_partial tile_splat_partial(int32_t lane) { return _mm512_set1_epi32(lane); }

GS_INLINE __m512i tile_add_pairs(__m512i v) { return _mm512_madd_epi16(v, _mm512_set1_epi16(1)); }

GS_INLINE tile_float tile_finish(tile_partial sum, bool wide) {
    return _mm512_cvtepi32_ps(is_paired(wide) ? tile_add_pairs(sum) : sum);
}

GS_INLINE tile_partial tile_add_dot4(tile_partial sum, const int32_t *codes, int32_t activations, bool wide) {
    const __m512i c = _mm512_loadu_si512(codes), a = _mm512_set1_epi32(activations);
#if HAS_VNNI
    (void)wide;
    sum = _mm512_dpbusd_epi32(sum, c, a);
#else
    if (wide) { /* AVX-512 has no sign instruction, so the activations are negated under a mask */
        const __m512i signed_as_codes = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(c), _mm512_setzero_si512(), a);
        sum = _mm512_add_epi32(sum, tile_add_pairs(_mm512_maddubs_epi16(_mm512_abs_epi8(c), signed_as_codes)));
    } else {
        sum = _mm512_add_epi16(sum, _mm512_maddubs_epi16(c, a));
    }
#endif
    PIN_512(sum);
    return sum;
}
