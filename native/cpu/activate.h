/* The activation functions, on a vector. */
#pragma once

#include <math.h>

#include "base/numbers.h"
#include "cpu/simd/simd.h"
#include "plan/ops.h"

/* v times the normal distribution's mass below it. The mass of a tail is half of a polynomial to the power -16, by
 * Abramowitz and Stegun's 7.1.28, which errs by 3e-7 and needs no exponential. */
GS_INLINE vfloat exact_gelu(vfloat v) {
    static const float TERMS[] = {0.0002765672f, 0.0001520143f, 0.0092705272f, 0.0422820123f, 0.0705230784f, 1};
    const vfloat size = magnitude(v), x = smaller(splat(8), size * (float)M_SQRT1_2); /* so that the power is finite */
    vfloat power = splat(0.0000430638f);
    GS_UNROLL
    for (int i = 0; i < GS_COUNT(TERMS); i++) power = multiply_add(power, x, splat(TERMS[i]));
    GS_UNROLL
    for (int i = 0; i < 4; i++) power *= power;
    return larger(splat(0), v) - 0.5f * size / power;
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
