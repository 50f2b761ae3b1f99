/* Small arithmetic, and the 16-bit float formats. */
#pragma once

#include <stdint.h>
#include <string.h>

#define GS_COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define GS_MIN(a, b) ((a) < (b) ? (a) : (b))
#define GS_MAX(a, b) ((a) > (b) ? (a) : (b))
#define GS_CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define GS_ROUND_UP(a, b) (GS_CEIL_DIV(a, b) * (b))

/* For the few functions that GPU kernels call too. */
#ifdef __CUDACC__
#define GS_ANYWHERE static inline __host__ __device__
#else
#define GS_ANYWHERE static inline
#endif

typedef struct {
    int32_t first, end;
} gs_range;

typedef uint16_t gs_half; /* IEEE binary16 */

#define GS_HALF_MAX 65504.0f

GS_ANYWHERE float gs_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t gs_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float gs_half_to_float(gs_half bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, size = bits & 0x7fff;
    if (size < 0x400) return gs_float_from_bits(sign | gs_float_bits((float)size * 0x1p-24f));
    return gs_float_from_bits(sign | ((size << 13) + (size < 0x7c00 ? 112u << 23 : 224u << 23)));
}

/* Rounds to nearest, ties to even. */
static inline gs_half gs_half_from_float(float value) {
    uint32_t sign = gs_float_bits(value) >> 16 & 0x8000, size = gs_float_bits(value) & 0x7fffffff;
    if (size >= 0x47800000) return sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00);
    /* Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding. */
    if (size < 0x38800000) return sign | (gs_float_bits(gs_float_from_bits(size) + 0.5f) - gs_float_bits(0.5f));
    return sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

/* SplitMix64's output function: each input bit affects every output bit. */
static inline uint64_t gs_mix64(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}
