#include "model/rope.h"

#include <math.h>

#include "base/numbers.h"

/* Pair i turns at base^(-i / pairs), slowed by `stretch` and by its divisor. */
static float *frequencies_of(gs_model *model, double base, double stretch, const float *divisors) {
    const int pairs = model->plan.attention.rope_pairs;
    float *frequencies = gs_gguf_alloc(&model->file, pairs, sizeof(float));
    for (int i = 0; frequencies && i < pairs; i++)
        frequencies[i] = pow(base, -(double)i / pairs) / stretch / (divisors ? divisors[i] : 1);
    return frequencies;
}

static gs_step angles_of(gs_model *model, const float *when_short, const float *when_long, float magnitude) {
    return (gs_step){GS_STEP_ANGLES, .frequencies = {when_short, when_long}, .magnitude = magnitude,
                     .axes = gs_gguf_alloc(&model->file, model->plan.attention.rope_pairs, 1)};
}

gs_step gs_plain_angles(gs_model *model, float base) {
    const float *frequencies = frequencies_of(model, base, 1, NULL);
    return angles_of(model, frequencies, frequencies, 1);
}

/* YaRN undoes the stretch for pairs that turn 32 times in the original context, and in part down to one turn. */
static void unstretch_fast_pairs(float *frequencies, int pairs, double base, double stretch, int original) {
    const double one_turn = pairs * log(original / (2 * M_PI)) / log(base);
    const double first = fmax(floor(one_turn - pairs * log(32) / log(base)), 0),
                 last = fmin(ceil(one_turn), 2 * pairs - 1);
    for (int i = 0; frequencies && i < pairs; i++) {
        const double stretched = fmin(fmax((i - first) / fmax(last - first, 0.001), 0), 1);
        frequencies[i] *= stretched + (1 - stretched) * stretch;
    }
}

gs_step gs_scaled_angles(gs_model *model, gs_settings *s, gs_weights *weights) {
    const int pairs = model->plan.attention.rope_pairs;
    const gs_text type = gs_gguf_string(s->file, gs_key(s, "rope.scaling.type"), "linear");
    const bool is_yarn = gs_text_is(type, "yarn"), is_none = gs_text_is(type, "none");
    if (!is_yarn && !is_none && !gs_text_is(type, "linear") && !gs_text_is(type, "longrope"))
        gs_gguf_fail(s->file, "%.*s RoPE scaling is not supported. Use linear, Llama 3, YaRN, LongRoPE or none.",
                     GS_SHOW(type));
    const float base = gs_gguf_real(s->file, gs_key(s, "rope.freq_base"), FLT_MIN, FLT_MAX, 10000);
    const float stretch = is_none ? 1 : gs_positive(s, "rope.scaling.factor", gs_positive(s, "rope.scale_linear", 1));
    const float magnitude = gs_positive(s, "rope.scaling.attn_factor", 1);
    const int original = gs_count(s, "rope.scaling.original_context_length", GS_MAX_CONTEXT, model->trained_context);
    if (gs_find_weight(weights, "rope_factors_long")) {
        model->short_context = original;
        const float *when_short = gs_take_vector(weights, "rope_factors_short", pairs, true);
        const float *when_long = gs_take_vector(weights, "rope_factors_long", pairs, true);
        return angles_of(model, frequencies_of(model, base, stretch, when_short),
                         frequencies_of(model, base, stretch, when_long), magnitude);
    }
    float *frequencies = frequencies_of(model, base, stretch, gs_take_vector(weights, "rope_freqs", pairs, false));
    if (is_yarn) unstretch_fast_pairs(frequencies, pairs, base, stretch, original);
    return angles_of(model, frequencies, frequencies,
                     is_yarn ? magnitude * (1 + 0.1f * logf(GS_MAX(stretch, 1))) : magnitude);
}

void gs_share_out_axes(gs_model *model, gs_settings *s, gs_step *angles) {
    const gs_entry *sections = gs_gguf_array(s->file, gs_key(s, "rope.dimension_sections"), false, true);
    const int pairs = model->plan.attention.rope_pairs;
    uint8_t *axes = gs_gguf_alloc(s->file, pairs, 1);
    int pair = 0;
    for (size_t axis = 0; !s->file->failed && axis < GS_MIN(sections->count, GS_POSITION_AXES); axis++)
        for (int i = 0; i < gs_entry_number(sections, axis) && pair < pairs; i++) axes[pair++] = (uint8_t)axis;
    if (pair < pairs) gs_gguf_fail(s->file, "%s covers %d of %d pairs." GS_REMEDY_DAMAGED, s->key, pair, pairs);
    angles->axes = axes;
}
