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

static gs_delta_args read_delta_heads(gs_builder *b, bool is_grouped) {
    gs_settings *s = b->settings;
    const int value_heads = gs_count(s, "ssm.time_step_rank", GS_MAX_HEADS, GS_REQUIRED);
    const int key_heads = gs_count(s, "ssm.group_count", value_heads, GS_REQUIRED);
    const int key_size = gs_count(s, "ssm.state_size", GS_MAX_HEAD_SIZE, GS_REQUIRED);
    const int width = gs_count(s, "ssm.inner_size", value_heads * GS_MAX_HEAD_SIZE, GS_REQUIRED);
    if (!b->file->failed && (value_heads % key_heads || width % value_heads))
        gs_gguf_fail(b->file,
                     "a delta net of %d values in %d heads, over %d key heads, cannot be run." GS_REMEDY_DAMAGED, width,
                     value_heads, key_heads);
    if (b->file->failed) return (gs_delta_args){1, 1, 1, 1};
    return (gs_delta_args){key_heads, value_heads, key_size, width / value_heads, is_grouped};
}

/* Two matrices, or one that has the rows of both. */
static gs_value both_products(gs_builder *b, gs_value x, const char *joined, const char *first, int first_rows,
                              const char *second, int second_rows, gs_product_args args) {
    gs_linear_weights parts[2];
    if (gs_find_weight(b->weights, joined)) {
        parts[0] = gs_take_linear(b, joined, first_rows + second_rows, x.width);
        return gs_products(b, x, parts, 1, args);
    }
    parts[0] = gs_take_linear(b, first, first_rows, x.width);
    parts[1] = gs_take_linear(b, second, second_rows, x.width);
    return gs_products(b, x, parts, 2, args);
}

static gs_value betas_and_alphas(gs_builder *b, gs_value x, gs_delta_args args) {
    const gs_product_args invariant = {.is_batch_invariant = true};
    const int heads = args.value_heads;
    if (!args.is_grouped)
        return both_products(b, x, "ssm_beta_alpha", "ssm_beta", heads, "ssm_alpha", heads, invariant);
    const gs_linear_weights by_key_head = gs_take_linear(b, "ssm_ba", 2 * heads, x.width);
    return gs_products(b, x, &by_key_head, 1, invariant);
}

static gs_value convolution(gs_builder *b, gs_value x) {
    const int taps = gs_count(b->settings, "ssm.conv_kernel", GS_MAX_TAPS, GS_REQUIRED);
    const gs_weight weights = gs_take_matrix(b->weights, "ssm_conv1d", x.width, taps);
    if (weights.rows && weights.type != GS_F32)
        gs_gguf_fail(b->file, "tensor %.*s is %s, but must be F32. Convert the checkpoint with `ggsmith convert`.",
                     GS_SHOW(weights.tensor->name), weights.tensor->type_name);
    const gs_state *past = gs_new_state(b, (gs_state){GS_RECURRENT, .floats = (taps - 1) * x.width});
    return gs_emit(b, (gs_step){GS_OP_CONVOLUTION, .in = {x}, .weights = {weights}, .state = past}, x.width);
}

static gs_weight take_named_vector(gs_builder *b, const char *name, int length) {
    const gs_weight vector = gs_take_bare_vector(b->weights, name, length);
    if (!vector.rows) gs_gguf_fail(b->file, "tensor %s%s is missing." GS_REMEDY_DAMAGED, b->weights->prefix, name);
    return vector;
}

gs_value gs_delta_net(gs_builder *b, gs_value x, bool is_grouped) {
    if (gs_find_weight(b->weights, "ssm_in"))
        gs_gguf_fail(b->file,
                     "tensor %sssm_in.weight has an early layout, which this engine does not run. Convert the "
                     "checkpoint with `ggsmith convert`.",
                     b->weights->prefix);
    const gs_delta_args args = read_delta_heads(b, is_grouped);
    const int heads = args.value_heads, width = heads * args.value_size;
    const int qkv_width = 2 * args.key_heads * args.key_size + width;
    const gs_value qkvz =
        both_products(b, x, "attn_qkv_gate", "attn_qkv", qkv_width, "attn_gate", width, (gs_product_args){GS_IDENTITY});
    const gs_value gates = betas_and_alphas(b, x, args);
    gs_step step = {GS_OP_DELTA_NET, .in = {convolution(b, gs_columns(qkvz, 0, qkv_width)), gates}, .args.delta = args};
    step.state = gs_new_state(b, (gs_state){GS_RECURRENT, .floats = heads * gs_delta_head_floats(&args)});
    step.weights[GS_DECAY_RATES] = take_named_vector(b, "ssm_a", heads);
    step.weights[GS_TIME_BIASES] = take_named_vector(b, "ssm_dt.bias", heads);
    const gs_value answers = gs_emit(b, step, width);
    const gs_weight gain = gs_take_vector(b->weights, "ssm_norm", args.value_size);
    const gs_value normed = gs_rms_norm_with(b, answers, gain, args.value_size);
    const gs_value gated = gs_multiplied(b, normed, gs_columns(qkvz, qkv_width, width), GS_SILU);
    return gs_linear(b, gated, "ssm_out", b->width, GS_IDENTITY);
}
