/* RoPE's frequencies, with their scaling, as angle steps. */
#include <math.h>

#include "model/layers/layers.h"
#include "model/model.h"

/* The weights of an angle step, with a value for each pair. */
typedef struct {
    int pairs;
    float *frequencies, *long_frequencies, *axes;
    float magnitude;
} rotation;

/* Every pair starts on the first axis. Its arrays may be used only if the file has not failed. */
static rotation new_rotation(gs_builder *b, int pairs) {
    float *frequencies = gs_gguf_alloc(b->file, pairs, sizeof(float));
    return (rotation){pairs, frequencies, frequencies, gs_gguf_alloc(b->file, pairs, sizeof(float)), 1};
}

static gs_value angles_of(gs_builder *b, rotation r) {
    gs_step step = {GS_OP_ANGLES, .args.angles = {r.magnitude}};
    step.weights[GS_FREQUENCIES] = gs_computed_vector(r.frequencies, r.pairs);
    step.weights[GS_LONG_FREQUENCIES] = gs_computed_vector(r.long_frequencies, r.pairs);
    step.weights[GS_AXES] = gs_computed_vector(r.axes, r.pairs);
    return gs_emit(b, step, 2 * r.pairs);
}

static int read_pairs(gs_builder *b, bool in_window) {
    const int key_size = gs_read_heads(b).key_size, own_size = in_window ? gs_read_window_heads(b).key_size : key_size;
    int rotated = gs_count(b->settings, "rope.dimension_count", key_size, key_size);
    if (in_window) rotated = gs_count(b->settings, "rope.dimension_count_swa", own_size, GS_MIN(rotated, own_size));
    if (rotated % 2) gs_gguf_fail(b->file, "%d rotated dimensions cannot be run." GS_REMEDY_DAMAGED, rotated);
    return rotated / 2;
}

/* Pair i turns at base^(-i / pairs), slowed by `stretch` and by its divisor. */
static void fill_frequencies(float *frequencies, int pairs, double base, double stretch, gs_weight divisors) {
    for (int i = 0; i < pairs; i++)
        frequencies[i] = pow(base, -(double)i / pairs) / stretch / (divisors.rows ? gs_floats_of(&divisors)[i] : 1);
}

gs_value gs_unscaled_rope_angles(gs_builder *b, float base) {
    const rotation r = new_rotation(b, read_pairs(b, true));
    if (!b->file->failed) fill_frequencies(r.frequencies, r.pairs, base, 1, (gs_weight){0});
    return angles_of(b, r);
}

/* YaRN undoes the stretch for pairs that turn often in the original context, and in part for those that turn less. */
static void unstretch_fast_pairs(gs_settings *s, float *frequencies, int pairs, double base, double stretch,
                                 int original, bool usually_rounds) {
    const double once = log(original / (2 * M_PI)), pairs_per_e = pairs / log(base);
    const double many_turns = (once - log(gs_positive(s, "rope.scaling.yarn_beta_fast", 32))) * pairs_per_e;
    const double few_turns = (once - log(gs_positive(s, "rope.scaling.yarn_beta_slow", 1))) * pairs_per_e;
    const bool rounds = gs_flag(s, "rope.scaling.yarn_truncate", usually_rounds);
    const double first = fmax(rounds ? floor(many_turns) : many_turns, 0);
    const double last = fmin(rounds ? ceil(few_turns) : few_turns, 2 * pairs - 1);
    for (int i = 0; i < pairs; i++) {
        const double stretched = fmin(fmax((i - first) / fmax(last - first, 0.001), 0), 1);
        frequencies[i] *= stretched + (1 - stretched) * stretch;
    }
}

static gs_text scaling_type(gs_builder *b) {
    return gs_gguf_string(b->file, gs_key(b->settings, "rope.scaling.type"), "linear");
}

static float stretch_of(gs_builder *b) {
    if (gs_text_is(scaling_type(b), "none")) return 1;
    return gs_positive(b->settings, "rope.scaling.factor", gs_positive(b->settings, "rope.scale_linear", 1));
}

float gs_yarn_magnitude(gs_builder *b, float weight) {
    return gs_text_is(scaling_type(b), "yarn") ? 1 + 0.1f * weight * logf(fmaxf(stretch_of(b), 1)) : 1;
}

static rotation scaled_rotation(gs_builder *b, bool rounds_ramp) {
    gs_settings *s = b->settings;
    rotation r = new_rotation(b, read_pairs(b, false));
    const gs_text type = scaling_type(b);
    const bool is_yarn = gs_text_is(type, "yarn"), is_none = gs_text_is(type, "none");
    if (!is_yarn && !is_none && !gs_text_is(type, "linear") && !gs_text_is(type, "longrope"))
        gs_gguf_fail(b->file, "%.*s RoPE scaling is not supported. Use linear, Llama 3, YaRN, LongRoPE or none.",
                     GS_SHOW(type));
    const float base = gs_gguf_real(b->file, gs_key(s, "rope.freq_base"), FLT_MIN, FLT_MAX, 10000);
    const float stretch = stretch_of(b);
    const int original = gs_count(s, "rope.scaling.original_context_length", GS_MAX_CONTEXT, b->model->trained_context);
    r.magnitude = gs_positive(s, "rope.scaling.attn_factor", 1);
    if (gs_find_weight(b->weights, "rope_factors_long")) {
        b->model->short_context = original;
        const gs_weight when_short = gs_take_vector(b->weights, "rope_factors_short", r.pairs);
        const gs_weight when_long = gs_take_vector(b->weights, "rope_factors_long", r.pairs);
        r.long_frequencies = gs_gguf_alloc(b->file, r.pairs, sizeof(float));
        if (b->file->failed) return r;
        fill_frequencies(r.frequencies, r.pairs, base, stretch, when_short);
        fill_frequencies(r.long_frequencies, r.pairs, base, stretch, when_long);
        return r;
    }
    gs_weight divisors = {0};
    if (gs_find_weight(b->weights, "rope_freqs")) divisors = gs_take_vector(b->weights, "rope_freqs", r.pairs);
    if (b->file->failed) return r;
    fill_frequencies(r.frequencies, r.pairs, base, stretch, divisors);
    if (is_yarn) unstretch_fast_pairs(s, r.frequencies, r.pairs, base, stretch, original, rounds_ramp);
    r.magnitude *= gs_yarn_magnitude(b, 1);
    return r;
}

gs_value gs_rope_angles(gs_builder *b) { return angles_of(b, scaled_rotation(b, true)); }

gs_value gs_amplified_rope_angles(gs_builder *b, float factor) {
    rotation r = scaled_rotation(b, true);
    r.magnitude *= factor;
    return angles_of(b, r);
}

gs_value gs_unrounded_rope_angles(gs_builder *b) { return angles_of(b, scaled_rotation(b, false)); }

gs_value gs_sectioned_rope_angles(gs_builder *b) {
    const rotation r = scaled_rotation(b, true);
    const char *key = gs_key(b->settings, "rope.dimension_sections");
    const gs_entry *sections = gs_gguf_array(b->file, key, false, true);
    if (b->file->failed) return (gs_value){0};
    int pair = 0;
    for (size_t axis = 0; axis < GS_MIN(sections->count, GS_POSITION_AXES); axis++)
        for (int i = 0; i < gs_entry_number(sections, axis) && pair < r.pairs; i++) r.axes[pair++] = (float)axis;
    if (pair < r.pairs) gs_gguf_fail(b->file, "%s covers %d of %d pairs." GS_REMEDY_DAMAGED, key, pair, r.pairs);
    b->model->has_sections = true;
    return angles_of(b, r);
}

/* Pair i is on axis i % 3 while that axis's section lasts, and else on the first. */
gs_value gs_interleaved_rope_angles(gs_builder *b) {
    const rotation r = scaled_rotation(b, true);
    const gs_entry *sections = gs_gguf_array(b->file, gs_key(b->settings, "rope.dimension_sections"), false, true);
    if (b->file->failed) return (gs_value){0};
    for (int i = 0; i < r.pairs; i++) {
        const size_t axis = i % GS_POSITION_AXES;
        if (axis < sections->count && i < GS_POSITION_AXES * gs_entry_number(sections, axis)) r.axes[i] = (float)axis;
    }
    b->model->has_sections = true;
    return angles_of(b, r);
}

gs_value gs_patch_rope_angles(gs_builder *b) {
    const int key_size = gs_read_heads(b).key_size, half = key_size / 4;
    if (key_size % 4) gs_gguf_fail(b->file, "heads of %d dimensions cannot be rotated." GS_REMEDY_DAMAGED, key_size);
    const rotation r = new_rotation(b, 2 * half);
    if (b->file->failed) return (gs_value){0};
    for (int i = 0; i < r.pairs; i++) {
        r.frequencies[i] = pow(10000, -(double)(i % half) / half);
        r.axes[i] = i < half ? 1 : 2;
    }
    return angles_of(b, r);
}
