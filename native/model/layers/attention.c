#include <math.h>

#include "model/layers/layers.h"

gs_heads gs_read_heads(gs_builder *b) {
    gs_settings *s = b->settings;
    const int layer = GS_MAX(b->layer, 0);
    gs_heads h = {gs_layer_count(s, "attention.head_count", layer, GS_MAX_HEADS, GS_REQUIRED)};
    const bool is_before_hybrid = b->layer == GS_NO_LAYER && gs_is_zero_in_layer(s, "attention.head_count_kv", 0);
    h.kv_heads = is_before_hybrid ? 1 : gs_layer_count(s, "attention.head_count_kv", layer, h.heads, h.heads);
    h.key_size = gs_count(s, "attention.key_length", GS_MAX_KEY_SIZE, b->width / h.heads);
    h.value_size = gs_count(s, "attention.value_length", GS_MAX_HEAD_SIZE, b->width / h.heads);
    if (h.heads % h.kv_heads || !h.key_size || h.key_size > GS_MAX_KEY_SIZE || !h.value_size ||
        h.value_size > GS_MAX_HEAD_SIZE)
        gs_gguf_fail(b->file,
                     "%d heads over %d KV heads, with %d key and %d value dimensions, cannot be run." GS_REMEDY_DAMAGED,
                     h.heads, h.kv_heads, h.key_size, h.value_size);
    return b->file->failed ? (gs_heads){1, 1, 1, 1} : h;
}

gs_heads gs_read_window_heads(gs_builder *b) {
    gs_heads h = gs_read_heads(b);
    h.key_size = gs_count(b->settings, "attention.key_length_swa", GS_MAX_KEY_SIZE, h.key_size);
    h.value_size = gs_count(b->settings, "attention.value_length_swa", GS_MAX_HEAD_SIZE, h.value_size);
    return h;
}

bool gs_has_attention(gs_builder *b) { return !gs_is_zero_in_layer(b->settings, "attention.head_count_kv", b->layer); }

/* The pattern is a flag for each layer, or a period that ends in a layer with no window. */
int gs_window(gs_builder *b, int default_period) {
    const int window = gs_optional_count(b->settings, "attention.sliding_window", INT32_MAX);
    const char *key = gs_key(b->settings, "attention.sliding_window_pattern");
    const gs_entry *flags = gs_gguf_read(b->file, key);
    if (flags && flags->is_array && flags->type != GS_VALUE_STRING && flags->count > (size_t)b->layer)
        return gs_entry_number(flags, b->layer) ? window : 0;
    const int period = gs_gguf_integer(b->file, key, 0, INT32_MAX, default_period);
    return period && b->layer % period == period - 1 ? 0 : window;
}

const gs_state *gs_new_cache(gs_builder *b, gs_heads heads, int window) {
    return gs_new_state(
        b,
        (gs_state){window ? GS_RING_CACHE : GS_FULL_CACHE, heads.kv_heads, {heads.key_size, heads.value_size}, window});
}

/* Of the first `count` among Q, K and V. */
static gs_value project_qkv(gs_builder *b, gs_value x, const int widths[3], int count) {
    static const char *const NAMES[] = {"attn_q", "attn_k", "attn_v"};
    if (gs_find_weight(b->weights, "attn_qkv")) {
        gs_linear_weights all = gs_take_linear(b, "attn_qkv", widths[0] + widths[1] + widths[2], x.width);
        if (count == 1) all.matrix = gs_weight_rows(all.matrix, 0, widths[0]);
        return gs_products(b, x, &all, 1, (gs_product_args){GS_IDENTITY});
    }
    gs_linear_weights parts[3];
    for (int i = 0; i < count; i++) parts[i] = gs_take_linear(b, NAMES[i], widths[i], x.width);
    return gs_products(b, x, parts, count, (gs_product_args){GS_IDENTITY});
}

/* Without `v`, there is only Q, and nothing to cache. */
static void rotate_and_cache(gs_builder *b, gs_value qk, gs_value v, gs_heads h, const gs_attention_options *options) {
    if (options->angles.width > h.key_size)
        gs_gguf_fail(b->file, "keys of %d dimensions cannot have %d rotated." GS_REMEDY_DAMAGED, h.key_size,
                     options->angles.width);
    gs_step step = {GS_OP_ROPE, .in = {qk, v, options->angles}, .state = v.width ? options->cache : NULL,
                    .args.rope = {h.heads, h.key_size, .neox_rope = options->neox_rope, .is_gated = options->is_gated}};
    if (options->qk_norm) {
        step.args.rope.epsilon = gs_norm_epsilon(b, false);
        step.weights[GS_Q_GAIN] = gs_take_vector(b->weights, "attn_q_norm", h.key_size);
        if (v.width) step.weights[GS_K_GAIN] = gs_take_vector(b->weights, "attn_k_norm", h.key_size);
    }
    gs_emit_in_place(b, step);
}

static void norm_in_place(gs_builder *b, gs_value x, const char *name) { gs_assign(b, x, gs_rms_norm(b, x, name)); }

/* Gives Q, after the layer's keys and values have gone to the cache. */
static gs_value queries(gs_builder *b, gs_value x, gs_heads h, const gs_attention_options *options) {
    const int q_width = h.heads * h.key_size * (options->is_gated ? 2 : 1), k_width = h.kv_heads * h.key_size;
    const int widths[] = {q_width, k_width, h.kv_heads * h.value_size};
    if (options->only_reads_cache) {
        const gs_value q = project_qkv(b, x, widths, 1);
        rotate_and_cache(b, q, (gs_value){0}, h, options);
        return q;
    }
    const bool keys_are_values = options->v_norm && h.key_size == h.value_size &&
                                 !gs_find_weight(b->weights, "attn_v") && !gs_find_weight(b->weights, "attn_qkv");
    const gs_value qkv = project_qkv(b, x, widths, keys_are_values ? 2 : 3);
    gs_value v = gs_columns(qkv, keys_are_values ? q_width : q_width + k_width, widths[2]);
    if (options->v_norm) v = gs_rms_norm_with(b, v, (gs_weight){0}, h.value_size);
    if (options->wide_qk_norm) {
        norm_in_place(b, gs_columns(qkv, 0, q_width), "attn_q_norm");
        norm_in_place(b, gs_columns(qkv, q_width, k_width), "attn_k_norm");
    }
    rotate_and_cache(b, gs_columns(qkv, 0, q_width + k_width), v, h, options);
    return gs_columns(qkv, 0, q_width);
}

gs_value gs_attention(gs_builder *b, gs_value x, gs_attention_options options) {
    const gs_heads h = options.window ? gs_read_window_heads(b) : gs_read_heads(b);
    if (options.is_gated && h.key_size != h.value_size)
        gs_gguf_fail(b->file, "gated attention needs keys and values of one size." GS_REMEDY_DAMAGED);
    if (options.only_reads_cache && !options.cache)
        gs_gguf_fail(b->file, "layer %d has no earlier one whose cache it can share." GS_REMEDY_DAMAGED, b->layer);
    if (!options.cache) options.cache = gs_new_cache(b, h, options.window);
    else if (options.cache->kv_heads != h.kv_heads || options.cache->head_sizes[GS_KEYS] != h.key_size ||
             options.cache->head_sizes[GS_VALUES] != h.value_size)
        gs_gguf_fail(b->file, "layer %d has other heads than the cache that it shares." GS_REMEDY_DAMAGED, b->layer);
    const float usual_scale = options.score_scale ? options.score_scale : 1 / sqrtf((float)h.key_size);
    const gs_attention_args args = {h.heads,
                                    gs_positive(b->settings, "attention.scale", usual_scale),
                                    options.mask,
                                    options.is_gated,
                                    options.score_cap,
                                    options.temperature_scale,
                                    options.temperature_length,
                                    options.block_tokens};
    gs_step attend = {GS_OP_ATTENTION, .in = {queries(b, x, h, &options), options.chosen_blocks},
                      .state = options.cache, .args.attention = args};
    if (gs_find_weight(b->weights, "attn_sinks"))
        attend.weights[GS_SINKS] = gs_take_vector(b->weights, "attn_sinks", h.heads);
    const gs_value attended = gs_emit(b, attend, h.heads * h.value_size);
    return gs_linear(b, attended, options.output ? options.output : "attn_output", b->width, GS_IDENTITY);
}
