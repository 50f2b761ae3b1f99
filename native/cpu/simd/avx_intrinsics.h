/* The compiler's intrinsics for AVX and above.
 *
 * gcc's <immintrin.h> defines those of every extension, which takes longer to parse than most of our files take to
 * compile. So with the gcc that the tests build with, only its parts for the variant's own extensions are read. */
#pragma once

#if defined(__clang__) || __GNUC__ != 12 || defined(_IMMINTRIN_H_INCLUDED)
#include <immintrin.h>
#else

#include <smmintrin.h>

#define _IMMINTRIN_H_INCLUDED /* the parts insist on it */
#include <avxintrin.h>

#ifdef __AVX2__
#include <avx2intrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
#endif

#ifdef __AVXVNNI__
#include <avxvnniintrin.h>
#endif

#ifdef __AVX512F__
#include <avx512fintrin.h>
#include <avx512vlintrin.h>

#include <avx512bwintrin.h>
#include <avx512vnniintrin.h>
#include <avx512vnnivlintrin.h>
#endif

#undef _IMMINTRIN_H_INCLUDED
#endif
