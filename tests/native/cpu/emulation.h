/* `scons simde=1` puts this in front of the VNNI and AVX-512 variants, which it compiles for AVX2. The kernels then
 * take their usual paths, and SIMDe stands in for the instructions that qemu lacks. */
#include <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* SIMDe's dot products are long loops, and the kernels have thousands. Inlined, they take minutes to compile. */
#define OUT_OF_LINE static __attribute__((noinline, const, unused))

OUT_OF_LINE __m256i emulated_dot_256(__m256i sum, __m256i a, __m256i b) { return simde_mm256_dpbusd_epi32(sum, a, b); }

OUT_OF_LINE simde__m512i emulated_dot_512(simde__m512i sum, simde__m512i a, simde__m512i b) {
    return simde_mm512_dpbusd_epi32(sum, a, b);
}

OUT_OF_LINE simde__m512i emulated_short_dot_512(simde__m512i sum, simde__m512i a, simde__m512i b) {
    return simde_mm512_dpwssd_epi32(sum, a, b);
}

#ifdef EMULATE_AVXVNNI
#define __AVXVNNI__ 1
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated_dot_256
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#endif

#ifdef EMULATE_AVX512VNNI
#define __AVX512VNNI__ 1
#undef _mm256_dpbusd_epi32
#define _mm256_dpbusd_epi32 emulated_dot_256
#undef _mm512_dpbusd_epi32
#define _mm512_dpbusd_epi32 emulated_dot_512
#undef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32 emulated_short_dot_512
#endif

#ifdef EMULATE_AVX512BW
#define __AVX512BW__ 1
#define __AVX512VL__ 1
#define WIDE_PIN(vector) (void)(vector)

/* SIMDe 0.7 gets the first alias wrong, and lacks the conversions. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(v)                                                                                             \
    simde_mm512_insertf32x8(simde_mm512_castps256_ps512(_mm256_cvtph_ps(_mm256_castsi256_si128(v))),                   \
                            _mm256_cvtph_ps(_mm256_extracti128_si256(v, 1)), 1)
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(v, rounding)                                                                                   \
    _mm256_set_m128i(_mm256_cvtps_ph(_mm256_loadu_ps((const float *)&(v) + 8), rounding),                              \
                     _mm256_cvtps_ph(_mm256_loadu_ps((const float *)&(v)), rounding))
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(v) __builtin_convertvector((sixteen_shorts)(v), sixteen_words)
typedef uint16_t sixteen_shorts __attribute__((vector_size(32)));
typedef int32_t sixteen_words __attribute__((vector_size(64)));
#endif
