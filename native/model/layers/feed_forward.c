#include "model/layers/layers.h"

static int count_experts(gs_builder *b) { return gs_count(b->settings, "expert_count", GS_MAX_EXPERTS, GS_REQUIRED); }

static int dense_width(gs_builder *b) {
    return gs_layer_count(b->settings, "feed_forward_length", b->layer, GS_MAX_WIDTH, GS_REQUIRED);
}

gs_value gs_routes(gs_builder *b, gs_value x) {
    const int count = count_experts(b), used = gs_count(b->settings, "expert_used_count", count, GS_REQUIRED);
    const gs_linear_weights router = gs_take_linear(b, "ffn_gate_inp", count, x.width);
    gs_step step = {GS_OP_ROUTE, .in = {gs_products(b, x, &router, 1, (gs_product_args){.is_batch_invariant = true})}};
    step.weights[GS_EXPERT_SCALES] = gs_take_bare_vector(b->weights, "ffn_down_exps.scale", count);
    return gs_emit(b, step, 2 * used);
}

static void take_experts(gs_builder *b, gs_step *step, int slot, const char *name, int rows, int columns) {
    step->weights[slot] = gs_take_stack(b->weights, name, count_experts(b), rows, columns);
    step->weights[GS_BIASES + slot] = gs_take_stack_biases(b->weights, name, count_experts(b), rows);
}

gs_value gs_experts(gs_builder *b, gs_value x, gs_value routes, gs_product_args activation) {
    const bool has_own_width = gs_gguf_entry(b->file, gs_key(b->settings, "expert_feed_forward_length"));
    const int hidden_width =
        has_own_width ? gs_layer_count(b->settings, "expert_feed_forward_length", b->layer, GS_MAX_WIDTH, GS_REQUIRED)
                      : dense_width(b);
    gs_step step = {GS_OP_EXPERTS, .in = {x, routes}, .args.product = activation};
    if (gs_find_weight(b->weights, "ffn_gate_up_exps")) {
        take_experts(b, &step, GS_GATE, "ffn_gate_up_exps", 2 * hidden_width, x.width);
    } else {
        take_experts(b, &step, GS_GATE, "ffn_gate_exps", hidden_width, x.width);
        take_experts(b, &step, GS_UP, "ffn_up_exps", hidden_width, x.width);
    }
    take_experts(b, &step, GS_DOWN, "ffn_down_exps", b->width, hidden_width);
    return gs_emit(b, step, b->width);
}

/* Every token goes through it. A sigmoid of one more product may weigh its result. */
static gs_value shared_expert(gs_builder *b, gs_value x, gs_activation activation) {
    const int width = (int)GS_MIN(gs_find_weight(b->weights, "ffn_up_shexp")->shape[1], GS_MAX_WIDTH);
    const gs_linear_weights gate = gs_take_linear(b, "ffn_gate_shexp", width, x.width);
    const gs_value hidden = gs_gated(b, x, gate, gs_take_linear(b, "ffn_up_shexp", width, x.width), activation);
    const gs_value y = gs_linear(b, hidden, "ffn_down_shexp", b->width, GS_IDENTITY);
    if (!gs_find_weight(b->weights, "ffn_gate_inp_shexp")) return y;
    const gs_linear_weights weigher = gs_take_linear(b, "ffn_gate_inp_shexp", 1, x.width);
    return gs_multiplied(b, y, gs_products(b, x, &weigher, 1, (gs_product_args){.is_batch_invariant = true}),
                         GS_SIGMOID);
}

static gs_value hidden_values(gs_builder *b, gs_value x, int width, gs_activation activation, gs_gate gate) {
    if (gate == GS_NO_GATE) return gs_linear(b, x, "ffn_up", width, activation);
    if (gate == GS_GATE_APART) {
        const gs_linear_weights gate_weights = gs_take_linear(b, "ffn_gate", width, x.width);
        return gs_gated(b, x, gate_weights, gs_take_linear(b, "ffn_up", width, x.width), activation);
    }
    const gs_weight both = gs_take_matrix(b->weights, "ffn_up", 2 * width, x.width);
    return gs_gated(b, x, (gs_linear_weights){gs_weight_rows(both, 0, width)},
                    (gs_linear_weights){gs_weight_rows(both, width, width)}, activation);
}

/* Few files name the activation, since the architecture implies it. */
static void check_activation(gs_builder *b, gs_activation activation) {
    const char *key = gs_key(b->settings, "hidden_activation");
    const gs_text name = gs_gguf_string(b->file, key, "");
    const bool is_silu = gs_text_is(name, "silu") || gs_text_is(name, "swish") || gs_text_is(name, "swiglu");
    const bool is_gelu =
        gs_text_is(name, "gelu_pytorch_tanh") || gs_text_is(name, "gelu_new") || gs_text_is(name, "geglu");
    if (name.length && !(activation == GS_SILU ? is_silu : is_gelu))
        gs_gguf_fail(b->file,
                     "its key %s asks for %.*s, which this architecture does not have here. Run the file in the engine "
                     "that it was made for.",
                     key, GS_SHOW(name));
}

gs_value gs_dense_feed_forward(gs_builder *b, gs_value x, gs_activation activation, gs_gate gate) {
    check_activation(b, activation);
    return gs_linear(b, hidden_values(b, x, dense_width(b), activation, gate), "ffn_down", b->width, GS_IDENTITY);
}

gs_value gs_feed_forward(gs_builder *b, gs_value x, gs_activation activation, gs_gate gate) {
    if (!gs_optional_count(b->settings, "expert_count", GS_MAX_EXPERTS))
        return gs_dense_feed_forward(b, x, activation, gate);
    check_activation(b, activation);
    const gs_value mixed = gs_experts(b, x, gs_routes(b, x), (gs_product_args){activation});
    if (!gs_find_weight(b->weights, "ffn_up_shexp")) return mixed;
    gs_add(b, mixed, shared_expert(b, x, activation));
    return gs_copy(b, mixed);
}
