/* `scons simde=1` puts this in front of the VNNI and AVX-512 variants, which it compiles for AVX2. The kernels then
 * take their usual paths, and SIMDe stands in for the instructions that qemu lacks. */
#include <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#ifdef EMULATE_AVXVNNI
#define __AVXVNNI__ 1
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#endif

#ifdef EMULATE_AVX512VNNI
#define __AVX512VNNI__ 1
#endif

#ifdef EMULATE_AVX512BW
#define __AVX512BW__ 1
#define __AVX512VL__ 1
#define WIDE_PIN(vector) (void)(vector)

/* SIMDe 0.7 gets the first alias wrong, and lacks the conversion. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(v)                                                                                             \
    simde_mm512_insertf32x8(simde_mm512_castps256_ps512(_mm256_cvtph_ps(_mm256_castsi256_si128(v))),                   \
                            _mm256_cvtph_ps(_mm256_extracti128_si256(v, 1)), 1)
#endif
