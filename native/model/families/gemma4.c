/* Gemma 4. Layers with a window have smaller heads, and the last layers may read the caches of earlier ones. Experts
 * run beside the dense part. Some models give each layer an input of its own, from a second embedding. */
#include <stdio.h>

#include "model/family.h"
#include "model/model.h"

enum { WINDOW_PERIOD = 6 };

/* Each layer's `size` columns are the sum of the token's row in a table, and of a projection of its embedding. */
static gs_value per_layer_inputs(gs_builder *b, gs_value x, int size) {
    const int width = size * b->plan->layer_count;
    const gs_weight table = gs_take_matrix(b->weights, "per_layer_token_embd", b->model->vocab.size, width);
    const gs_value inputs = gs_scaled(b, gs_table_rows(b, table), sqrtf(size / 2.0f));
    const gs_value projected =
        gs_scaled(b, gs_linear(b, x, "per_layer_model_proj", width, GS_IDENTITY), 1 / sqrtf((float)b->width));
    const gs_weight gain = gs_take_vector(b->weights, "per_layer_proj_norm", size);
    gs_add(b, inputs, gs_scaled(b, gs_rms_norm_with(b, projected, gain, size), sqrtf(0.5f)));
    return inputs;
}

static gs_value per_layer_branch(gs_builder *b, gs_value x, gs_value input) {
    const gs_value gate = gs_linear(b, x, "inp_gate", input.width, GS_IDENTITY);
    return gs_linear(b, gs_multiplied(b, input, gate, GS_GELU), "proj", b->width, GS_IDENTITY);
}

/* llama.cpp's converter keeps the K and V that the published checkpoints have in layers that never use them. */
static void skip_keys_and_values(gs_builder *b) {
    static const char *const NAMES[] = {"attn_k.weight", "attn_v.weight", "attn_k_norm.weight"};
    for (int i = 0; i < GS_COUNT(NAMES); i++) {
        char name[64];
        snprintf(name, sizeof name, "%s%s", b->weights->prefix, NAMES[i]);
        gs_skip_weights(b->weights, name);
    }
}

static gs_value feed_forward(gs_builder *b, gs_value x) {
    const gs_value dense = gs_dense_feed_forward(b, gs_rms_norm(b, x, "ffn_norm"), GS_GELU, GS_GATE_APART);
    if (!gs_find_weight(b->weights, "ffn_gate_inp")) return dense;
    const gs_value sum = gs_rms_norm(b, dense, "post_ffw_norm_1");
    const gs_weight router_gain = gs_take_floats(b->weights, "ffn_gate_inp.scale", 1, b->width);
    const gs_value routes = gs_routes(
        b, gs_scaled(b, gs_rms_norm_with(b, x, router_gain, 0), 1 / sqrtf((float)b->width)), (gs_route_args){0});
    const gs_value mixed =
        gs_experts(b, gs_rms_norm(b, x, "pre_ffw_norm_2"), routes, (gs_product_args){GS_GELU}, GS_GATE_APART);
    gs_add(b, sum, gs_rms_norm(b, mixed, "post_ffw_norm_2"));
    return sum;
}

static void scale_layer_output(gs_builder *b, gs_value x) {
    if (!gs_find_weight(b->weights, "layer_output_scale")) return;
    const gs_weight scale = gs_take_vector(b->weights, "layer_output_scale", 1);
    if (scale.rows && *gs_floats_of(&scale) != 1) gs_assign(b, x, gs_scaled(b, gs_copy(b, x), *gs_floats_of(&scale)));
}

static gs_value gemma4(gs_builder *b) {
    gs_settings *s = b->settings;
    const int layers = b->plan->layer_count;
    const int first_shared = layers - gs_optional_count(s, "attention.shared_kv_layers", layers);
    const int input_size = gs_optional_count(s, "embedding_length_per_layer_input", GS_MAX_WIDTH / layers);
    const gs_value x = gs_token_embedding(b, sqrtf((float)b->width));
    const gs_value inputs = input_size ? per_layer_inputs(b, x, input_size) : (gs_value){0};
    /* These have one entry for the full layers, and one for those with a window. */
    const gs_value full_angles = gs_rope_angles(b);
    const gs_value angles[] = {full_angles, gs_unscaled_rope_angles(b, gs_positive(s, "rope.freq_base_swa", 10000))};
    const gs_state *latest_caches[] = {NULL, NULL};
    gs_attention_options attention = {.neox_rope = true, .qk_norm = true, .v_norm = true, .score_scale = 1};
    while (gs_next_layer(b)) {
        attention.window = gs_window(b, WINDOW_PERIOD);
        const bool slides = attention.window;
        attention.only_reads_cache = b->layer >= first_shared;
        if (attention.only_reads_cache) skip_keys_and_values(b);
        else
            latest_caches[slides] =
                gs_new_cache(b, slides ? gs_read_window_heads(b) : gs_read_heads(b), attention.window);
        attention.cache = latest_caches[slides];
        attention.angles = angles[slides];
        attention.mask = slides ? GS_MASK_CAUSAL_OUTSIDE_IMAGES : GS_MASK_CAUSAL;
        const gs_value attended = gs_attention(b, gs_rms_norm(b, x, "attn_norm"), attention);
        gs_add(b, x, gs_rms_norm(b, attended, "post_attention_norm"));
        gs_add(b, x, gs_rms_norm(b, feed_forward(b, x), "post_ffw_norm"));
        if (input_size) {
            const gs_value branch = per_layer_branch(b, x, gs_columns(inputs, b->layer * input_size, input_size));
            gs_add(b, x, gs_rms_norm(b, branch, "post_norm"));
        }
        scale_layer_output(b, x);
    }
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_gemma4 = {"gemma4", gemma4};
