/* Rounds a product's input to int8, with the sums that take the weights' zeros and bases into account. */
#include "cpu/product.h"

static float quantize_run(const float *values, float top, int8_t *codes) {
    vfloat largest = splat(0), poison = splat(0); /* 0 * x keeps a NaN or an infinity from vanishing in the codes */
    GS_UNROLL
    for (int i = 0; i < RUN; i += LANES) {
        largest = larger(largest, magnitude(load(values + i)));
        poison = multiply_add(load(values + i), splat(0), poison);
    }
    const float limit = largest_lane(largest);
    const float inverse = limit > 1e-30f ? top / limit : 0;
    for (int at = 0; at < RUN; at += VECTOR_BYTES) {
        vint rounded[4];
        GS_UNROLL
        for (int i = 0; i < 4; i++) rounded[i] = nearest_int(load(values + at + i * LANES) * inverse);
        store_bits(codes + at, narrow_to_bytes(rounded));
    }
    return limit * (1 / top) + sum_of_lanes(poison);
}

/* The dot product of each half of LANES runs with a constant code. */
GS_INLINE void times_constant(const int8_t *codes, int code, partial halves[2]) {
    partial pieces[8];
    GS_UNROLL
    for (int i = 0; i < 8; i++) pieces[i] = dot4(splat_byte(code), load_bits(codes + i * VECTOR_BYTES), false);
    sum_halves(pieces, false, halves);
}

GS_INLINE void add_run_sums(const decoder *d, activations *a) {
    for (int first = 0; first < SPAN_RUNS; first += LANES) {
        partial halves[2];
        if (d->has_bases) {
            times_constant(a->codes + first * RUN, 1, halves);
            if (d->groups == 1) halves[0] = add_partials(halves[0], halves[1], false);
            for (int h = 0; h < 2; h++)
                store(a->total[h] + first, to_float(finish_partial(halves[h], false)) * load(a->scale + first));
        }
        if (d->zero) {
            times_constant(a->codes + first * RUN, d->zero, halves);
            if (d->groups == 1) halves[0] = add_partials(halves[0], halves[1], false);
            for (int h = 0; h < 2; h++) store_bits(a->start[h] + first, negate_partial(halves[h], false));
        }
    }
}

GS_INLINE void quantize_span(const decoder *weights, const float *values, int runs, activations *a) {
    if (runs < SPAN_RUNS) memset(a, 0, sizeof *a);
    const float top = weights->largest_activation ? weights->largest_activation : 127;
    for (int run = 0; run < runs; run++) a->scale[run] = quantize_run(values + run * RUN, top, a->codes + run * RUN);
    add_run_sums(weights, a);
}

static size_t place_of(const operand *x, int token, int column) {
    return (size_t)(column / SPAN) * padded_tokens(x->tokens) + token;
}

void gs_quantize_token(gs_type type, int columns, const operand *x, int token, activations *all) {
    const decoder weights = *decoder_of(type); /* a copy, which no store below can touch */
    for (int at = 0; at < columns; at += SPAN) {
        activations *a = all + place_of(x, token, at);
        if (token >= x->tokens) memset(a, 0, sizeof *a);
        else quantize_span(&weights, x->values + token * x->stride + at, GS_MIN(SPAN, columns - at) / RUN, a);
    }
}

/* An error is uniform within a step, so its mean square is a twelfth of the step's. */
float gs_rounding_squares(int columns, const operand *x, int token) {
    float sum = 0;
    for (int at = 0; at < columns; at += SPAN) {
        const float *steps = x->quantized[place_of(x, token, at)].scale;
        for (int run = 0; run < SPAN_RUNS; run++) sum += steps[run] * steps[run];
    }
    return sum * (RUN / 12.f);
}

void gs_quantize_remainder(gs_type type, int columns, const operand *x, int token, float harmless, activations *all) {
    const bool is_needed = gs_rounding_squares(columns, x, token) > harmless;
    for (int at = 0; at < columns; at += SPAN) {
        const activations *rounded = x->quantized + place_of(x, token, at);
        const int count = is_needed ? GS_MIN(SPAN, columns - at) : 0;
        float lost[SPAN];
        for (int i = 0; i < count; i++)
            lost[i] = x->values[token * x->stride + at + i] - rounded->codes[i] * rounded->scale[i / RUN];
        quantize_span(decoder_of(type), lost, count / RUN, all + place_of(x, token, at));
    }
}
