/* The activation functions, on a vector. */
#pragma once

#include <math.h>

#include "base/numbers.h"
#include "cpu/simd/simd.h"
#include "plan/ops.h"

/* v times the normal distribution's mass below it, by Abramowitz and Stegun's 7.1.26, which errs by 1.5e-7. */
GS_INLINE vfloat exact_gelu(vfloat v) {
    static const float TERMS[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    const vfloat size = larger(v, -v), t = 1 / (1 + size * (0.3275911f * (float)M_SQRT1_2));
    vfloat series = splat(1.061405429f);
    for (int i = 0; i < GS_COUNT(TERMS); i++) series = multiply_add(series, t, splat(TERMS[i]));
    const vfloat tail = 0.5f * series * t * exponential(-0.5f * v * v);
    return v * pick(v < 0, tail, 1 - tail);
}

GS_INLINE vfloat sigmoid(vfloat v) { return 1 / (1 + exponential(-v)); }

/* tanh(x) = 2 / (1 + e^-2x) - 1, which near 0 loses its last digits. There the Taylor series errs by under 1e-8. */
GS_INLINE vfloat soft_cap(vfloat v, float cap) {
    static const float TERMS[] = {-17 / 315.f, 2 / 15.f, -1 / 3.f, 1};
    const vfloat x = v * (1 / cap);
    vfloat series = splat(62 / 2835.f);
    GS_UNROLL
    for (int i = 0; i < GS_COUNT(TERMS); i++) series = multiply_add(series, x * x, splat(TERMS[i]));
    return pick(magnitude(x) < 0.25f, v * series, (2 * sigmoid(2 * x) - 1) * cap);
}

/* The last ones are forms of the logistic function. */
GS_INLINE vfloat activated(gs_product_args args, vfloat v) {
    if (args.activation == GS_IDENTITY) return v;
    if (args.activation == GS_SOFT_CAP) return soft_cap(v, args.cap);
    if (args.activation == GS_SQUARED_RELU) return pick(v < 0, splat(0), v * v);
    if (args.activation == GS_EXACT_GELU) return exact_gelu(v);
    if (args.activation == GS_SIGMOID) return sigmoid(v);
    if (args.activation == GS_CLAMPED_SWIGLU) v = pick(v > args.cap, splat(args.cap), v);
    const vfloat slope = args.activation == GS_GELU ? 1.5957691f * (1 + 0.044715f * v * v)
                                                    : splat(args.activation == GS_SILU ? 1 : 1.702f);
    return v / (1 + exponential(-slope * v));
}

/* What a gate's activation multiplies. A NaN stays one. */
GS_INLINE vfloat gated_side(gs_product_args args, vfloat up) {
    if (args.activation != GS_CLAMPED_SWIGLU) return up;
    return pick(up > args.cap, splat(args.cap), pick(up < -args.cap, splat(-args.cap), up)) + 1;
}
