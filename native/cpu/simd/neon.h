/* The primitives of simd.h with NEON, and with the dot product extension if present. */
#pragma once

#include <arm_neon.h>

#include "cpu/simd/four_lanes.h"

GS_INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }

/* NEON's own maximum treats NaN and -0 differently from x86's, and the quantizers must agree on every byte. */
GS_INLINE vfloat larger(vfloat a, vfloat b) { return pick(a > b, a, b); }
GS_INLINE vfloat smaller(vfloat a, vfloat b) { return pick(a < b, a, b); }

GS_INLINE vint widen_shorts(const void *from) { return (vint)vmovl_u16((uint16x4_t)vld1_u8(from)); }

GS_INLINE vfloat low_halves(vint words) { return vcvt_f32_f16((float16x4_t)vmovn_s32(words)); }
GS_INLINE vfloat load_halves(const void *from) { return vcvt_f32_f16((float16x4_t)vld1_u8(from)); }
GS_INLINE void store_halves(gs_half *to, vfloat v) { vst1_u16(to, (uint16x4_t)vcvt_f16_f32(v)); }

GS_INLINE vint narrow_to_bytes(const vint v[4]) {
    return (vint)vuzp1q_s8((int8x16_t)vuzp1q_s16((int16x8_t)v[0], (int16x8_t)v[1]),
                           (int8x16_t)vuzp1q_s16((int16x8_t)v[2], (int16x8_t)v[3]));
}

GS_INLINE vint look_up(uint64_t low, uint64_t high, vint nibbles) {
    return (vint)vqtbl1q_u8((uint8x16_t)(uint64x2_t){low, high}, (uint8x16_t)nibbles);
}

/* Narrow codes are also signed bytes, so both kinds take one path. Two products fit in int16: 2 * 128 * 127. */
GS_INLINE partial add_dot4(partial sum, vint codes, vint activations, bool bytes) {
    const int8x16_t c = (int8x16_t)codes, a = (int8x16_t)activations;
    (void)bytes;
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sum, c, a);
#else
    return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(c), vget_low_s8(a)), vmull_high_s8(c, a)));
#endif
}

GS_INLINE vint finish_partial(partial sum, bool bytes) { return (void)bytes, sum; }
GS_INLINE partial add_neighbours(partial a, partial b, bool bytes) { return (void)bytes, vpaddq_s32(a, b); }
