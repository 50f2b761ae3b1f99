#include "model/layers/recurrent.h"

#include "plan/recurrent.h"

bool gs_is_recurrent(gs_builder *b, int default_interval) {
    const int interval = gs_count(b->settings, "full_attention_interval", INT32_MAX, default_interval);
    const char *key = gs_key(b->settings, "attention.recurrent_layers");
    const gs_entry *flags = gs_gguf_read(b->file, key);
    if (!flags) return (b->layer + 1) % interval != 0;
    if (flags->is_array && flags->type != GS_VALUE_STRING && flags->count > (size_t)b->layer)
        return gs_entry_number(flags, b->layer) != 0;
    return gs_gguf_fail(b->file, "%s should have a flag for layer %d." GS_REMEDY_DAMAGED, key, b->layer);
}

static gs_recurrent_heads read_heads(gs_builder *b, bool is_grouped) {
    gs_settings *s = b->settings;
    const int value_heads = gs_count(s, "ssm.time_step_rank", GS_MAX_HEADS, GS_REQUIRED);
    const int key_heads = gs_count(s, "ssm.group_count", value_heads, GS_REQUIRED);
    const int key_size = gs_count(s, "ssm.state_size", GS_MAX_HEAD_SIZE, GS_REQUIRED);
    const int width = gs_count(s, "ssm.inner_size", value_heads * GS_MAX_HEAD_SIZE, GS_REQUIRED);
    if (!b->file->failed && (value_heads % key_heads || width % value_heads))
        gs_gguf_fail(b->file,
                     "a recurrent layer of %d values in %d heads, over %d key heads, cannot be run." GS_REMEDY_DAMAGED,
                     width, value_heads, key_heads);
    if (b->file->failed) return (gs_recurrent_heads){1, 1, 1, 1};
    return (gs_recurrent_heads){key_heads, value_heads, key_size, width / value_heads, is_grouped};
}

static gs_value betas_and_alphas(gs_builder *b, gs_value x, gs_recurrent_heads args) {
    const gs_product_args invariant = {.is_batch_invariant = true};
    const int heads = args.value_heads;
    if (!args.is_grouped)
        return gs_both_products(b, x, "ssm_beta_alpha", "ssm_beta", heads, "ssm_alpha", heads, invariant);
    const gs_linear_weights by_key_head = gs_take_linear(b, "ssm_ba", 2 * heads, x.width);
    return gs_products(b, x, &by_key_head, 1, invariant);
}

gs_value gs_convolved(gs_builder *b, gs_value x, gs_weight taps, gs_weight biases, gs_convolution_args args) {
    const int span = gs_convolution_span(taps.columns, args.dilation);
    if (span > GS_MAX_TAPS)
        gs_gguf_fail(b->file,
                     "a convolution spans %d tokens, and this engine runs up to %d. The model needs another engine.",
                     span, GS_MAX_TAPS);
    const gs_state *past = gs_new_state(b, (gs_state){GS_RECURRENT, .floats = (span - 1) * x.width});
    const gs_step step = {GS_OP_CONVOLUTION, .in = {x}, .weights = {taps, biases}, .state = past,
                          .args.convolution = args};
    return gs_emit(b, step, x.width);
}

static gs_value ssm_convolution(gs_builder *b, gs_value x) {
    const int count = gs_count(b->settings, "ssm.conv_kernel", GS_MAX_TAPS, GS_REQUIRED);
    const gs_weight taps = gs_take_floats(b->weights, "ssm_conv1d.weight", x.width, count);
    return gs_convolved(b, x, taps, gs_take_bias(b->weights, "ssm_conv1d", x.width), (gs_convolution_args){GS_SILU, 1});
}

static gs_step recurrent_step(gs_builder *b, gs_op op, gs_value in, gs_value gates, gs_recurrent_heads args) {
    gs_step step = {op, .in = {in, gates}, .args.recurrent = args};
    step.state = gs_new_state(b, (gs_state){GS_RECURRENT, .floats = args.value_heads * gs_head_state_floats(&args)});
    step.weights[GS_TIME_BIASES] = gs_take_floats(b->weights, "ssm_dt.bias", 1, args.value_heads);
    return step;
}

gs_value gs_delta_net(gs_builder *b, gs_value x, bool is_grouped, gs_activation gate) {
    if (gs_find_weight(b->weights, "ssm_in"))
        gs_gguf_fail(b->file,
                     "tensor %sssm_in.weight has an early layout, which this engine does not run. Convert the "
                     "checkpoint with `ggsmith convert`.",
                     b->weights->prefix);
    const gs_recurrent_heads args = read_heads(b, is_grouped);
    const int heads = args.value_heads, width = heads * args.value_size;
    const int qkv_width = 2 * args.key_heads * args.key_size + width;
    const gs_value qkvz = gs_both_products(b, x, "attn_qkv_gate", "attn_qkv", qkv_width, "attn_gate", width,
                                           (gs_product_args){GS_IDENTITY});
    const gs_value gates = betas_and_alphas(b, x, args);
    gs_step step = recurrent_step(b, GS_OP_DELTA_NET, ssm_convolution(b, gs_columns(qkvz, 0, qkv_width)), gates, args);
    step.weights[GS_DECAY_RATES] = gs_take_floats(b->weights, "ssm_a", 1, heads);
    const gs_value answers = gs_emit(b, step, width);
    const gs_weight gain = gs_take_vector(b->weights, "ssm_norm", args.value_size);
    const gs_value normed = gs_rms_norm_with(b, answers, gain, args.value_size);
    const gs_value gated = gs_multiplied(b, normed, gs_columns(qkvz, qkv_width, width), gate);
    return gs_linear(b, gated, "ssm_out", b->width, GS_IDENTITY);
}

gs_value gs_mamba2(gs_builder *b, gs_value x) {
    const gs_recurrent_heads args = read_heads(b, true);
    const int heads = args.value_heads, width = heads * args.value_size, groups = args.key_heads;
    const int convolved_width = width + 2 * groups * args.key_size;
    const gs_value all = gs_linear(b, x, "ssm_in", width + convolved_width + heads, GS_IDENTITY);
    const gs_value convolved = ssm_convolution(b, gs_columns(all, width, convolved_width));
    gs_step step =
        recurrent_step(b, GS_OP_SELECTIVE_SCAN, convolved, gs_columns(all, width + convolved_width, heads), args);
    step.weights[GS_DECAY_RATES] = gs_take_floats(b->weights, "ssm_a", heads, 1);
    step.weights[GS_SKIPS] = gs_take_floats(b->weights, "ssm_d", heads, 1);
    const gs_value gated = gs_multiplied(b, gs_emit(b, step, width), gs_columns(all, 0, width), GS_SILU);
    const gs_weight gain = gs_take_floats(b->weights, "ssm_norm.weight", groups, width / groups);
    return gs_linear(b, gs_rms_norm_with(b, gated, gain, width / groups), "ssm_out", b->width, GS_IDENTITY);
}

gs_value gs_short_convolution(gs_builder *b, gs_value x) {
    const int width = x.width, count = gs_count(b->settings, "shortconv.l_cache", GS_MAX_TAPS, GS_REQUIRED);
    const gs_value all = gs_linear(b, x, "shortconv.in_proj", 3 * width, GS_IDENTITY);
    const gs_value gated = gs_multiplied(b, gs_columns(all, 2 * width, width), gs_columns(all, 0, width), GS_IDENTITY);
    const gs_weight taps = gs_take_floats(b->weights, "shortconv.conv.weight", width, count);
    const gs_value convolved = gs_convolved(b, gated, taps, (gs_weight){0}, (gs_convolution_args){GS_IDENTITY, 1});
    const gs_value answer = gs_multiplied(b, convolved, gs_columns(all, width, width), GS_IDENTITY);
    return gs_linear(b, answer, "shortconv.out_proj", b->width, GS_IDENTITY);
}
