#include "model/layers/layers.h"

static gs_value mixture_of_experts(gs_builder *b, gs_value x, int count, int dense_width, gs_activation activation) {
    const int used = gs_count(b->settings, "expert_used_count", count, GS_REQUIRED);
    const int hidden_width = gs_count(b->settings, "expert_feed_forward_length", GS_MAX_WIDTH, dense_width);
    const gs_linear_weights router = gs_take_linear(b, "ffn_gate_inp", count, x.width);
    const gs_value scores = gs_products(b, x, &router, 1, (gs_product_args){.is_batch_invariant = true});
    const gs_value routes = gs_emit(b, (gs_step){GS_OP_ROUTE, .in = {scores}}, 2 * used);
    gs_step step = {GS_OP_EXPERTS, .in = {x, routes}, .args.product = {activation}};
    step.weights[GS_GATE] = gs_take_stack(b->weights, "ffn_gate_exps", count, hidden_width, x.width);
    step.weights[GS_UP] = gs_take_stack(b->weights, "ffn_up_exps", count, hidden_width, x.width);
    step.weights[GS_DOWN] = gs_take_stack(b->weights, "ffn_down_exps", count, b->width, hidden_width);
    return gs_emit(b, step, b->width);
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

gs_value gs_feed_forward(gs_builder *b, gs_value x, gs_activation activation, gs_gate gate) {
    check_activation(b, activation);
    const int hidden_width = gs_layer_count(b->settings, "feed_forward_length", b->layer, GS_MAX_WIDTH, GS_REQUIRED);
    const int experts = gs_optional_count(b->settings, "expert_count", GS_MAX_EXPERTS);
    if (experts) return mixture_of_experts(b, x, experts, hidden_width, activation);
    return gs_linear(b, hidden_values(b, x, hidden_width, activation, gate), "ffn_down", b->width, GS_IDENTITY);
}
