#include "model/layers/layers.h"

static int count_experts(gs_builder *b) { return gs_count(b->settings, "expert_count", GS_MAX_EXPERTS, GS_REQUIRED); }

static int count_used_experts(gs_builder *b) {
    return gs_count(b->settings, "expert_used_count", count_experts(b), GS_REQUIRED);
}

static int dense_width(gs_builder *b) {
    return gs_layer_count(b->settings, "feed_forward_length", b->layer, GS_MAX_WIDTH, GS_REQUIRED);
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
    const bool fits = activation == GS_SILU ? is_silu
                      : activation == GS_SQUARED_RELU
                          ? gs_text_is(name, "relu2")
                          : is_gelu || (activation == GS_EXACT_GELU && gs_text_is(name, "gelu"));
    if (name.length && !fits)
        gs_gguf_fail(b->file,
                     "its key %s asks for %.*s, which this architecture does not have here. Run the file in the engine "
                     "that it was made for.",
                     key, GS_SHOW(name));
}

gs_value gs_dense_feed_forward(gs_builder *b, gs_value x, gs_activation activation, gs_gate gate) {
    check_activation(b, activation);
    return gs_linear(b, hidden_values(b, x, dense_width(b), activation, gate), "ffn_down", b->width, GS_IDENTITY);
}

/* A group is scored by its two best experts, and the chosen groups must have enough for a token. */
static void read_groups(gs_builder *b, gs_route_args *args) {
    const int experts = count_experts(b), groups = gs_optional_count(b->settings, "expert_group_count", experts);
    if (groups <= 1) return;
    const int used = gs_count(b->settings, "expert_group_used_count", groups, GS_REQUIRED);
    if (experts % groups || experts / groups < 2 || used * (experts / groups) < count_used_experts(b))
        gs_gguf_fail(b->file, "%d experts cannot be chosen from %d of %d groups." GS_REMEDY_DAMAGED, experts, used,
                     groups);
    args->groups = groups;
    args->groups_used = used;
}

gs_routing gs_read_routing(gs_builder *b, gs_route_args usual) {
    enum { UNSTATED, SOFTMAX, SIGMOID }; /* GGUF's numbers */
    gs_settings *s = b->settings;
    const int scoring = gs_optional_count(s, "expert_gating_func", SIGMOID);
    gs_route_args args = {scoring == UNSTATED ? usual.is_sigmoid : scoring == SIGMOID,
                          !gs_flag(s, "expert_weights_norm", !usual.is_unnormalized)};
    if (args.is_sigmoid && gs_optional_count(s, "expert_count", GS_MAX_EXPERTS)) read_groups(b, &args);
    return (gs_routing){args, gs_positive(s, "expert_weights_scale", 1)};
}

gs_value gs_routes(gs_builder *b, gs_value x, gs_route_args args) {
    const int count = count_experts(b), used = count_used_experts(b);
    const gs_linear_weights router = gs_take_linear(b, "ffn_gate_inp", count, x.width);
    gs_step step = {GS_OP_ROUTE, .in = {gs_products(b, x, &router, 1, (gs_product_args){.is_batch_invariant = true})},
                    .args.route = args};
    step.weights[GS_EXPERT_SCALES] = gs_take_bare_vector(b->weights, "ffn_down_exps.scale", count);
    if (args.is_sigmoid) step.weights[GS_CHOICE_BIASES] = gs_take_bias(b->weights, "exp_probs_b", count);
    return gs_emit(b, step, 2 * used);
}

static void take_experts(gs_builder *b, gs_step *step, int slot, const char *name, int rows, int columns) {
    step->weights[slot] = gs_take_stack(b->weights, name, count_experts(b), rows, columns);
    step->weights[GS_BIASES + slot] = gs_take_stack_biases(b->weights, name, count_experts(b), rows);
}

gs_value gs_experts(gs_builder *b, gs_value x, gs_value routes, gs_product_args activation, gs_gate gate) {
    const bool has_own_width = gs_gguf_entry(b->file, gs_key(b->settings, "expert_feed_forward_length"));
    const int hidden_width =
        has_own_width ? gs_layer_count(b->settings, "expert_feed_forward_length", b->layer, GS_MAX_WIDTH, GS_REQUIRED)
                      : dense_width(b);
    gs_step step = {GS_OP_EXPERTS, .in = {x, routes}, .args.product = activation};
    if (gate != GS_NO_GATE && gs_find_weight(b->weights, "ffn_gate_up_exps")) {
        take_experts(b, &step, GS_GATE, "ffn_gate_up_exps", 2 * hidden_width, x.width);
    } else {
        if (gate != GS_NO_GATE) take_experts(b, &step, GS_GATE, "ffn_gate_exps", hidden_width, x.width);
        take_experts(b, &step, GS_UP, "ffn_up_exps", hidden_width, x.width);
    }
    take_experts(b, &step, GS_DOWN, "ffn_down_exps", x.width, hidden_width);
    return gs_emit(b, step, x.width);
}

static gs_value shared_hidden_values(gs_builder *b, gs_value x, gs_activation activation, gs_gate gate) {
    const int width = (int)GS_MIN(gs_find_weight(b->weights, "ffn_up_shexp")->shape[1], GS_MAX_WIDTH);
    if (gate == GS_NO_GATE) return gs_linear(b, x, "ffn_up_shexp", width, activation);
    const gs_linear_weights gate_weights = gs_take_linear(b, "ffn_gate_shexp", width, x.width);
    return gs_gated(b, x, gate_weights, gs_take_linear(b, "ffn_up_shexp", width, x.width), activation);
}

/* Every token goes through it. A sigmoid of one more product may weigh its result. */
static gs_value shared_expert(gs_builder *b, gs_value x, gs_activation activation, gs_gate gate) {
    const gs_value y =
        gs_linear(b, shared_hidden_values(b, x, activation, gate), "ffn_down_shexp", b->width, GS_IDENTITY);
    if (!gs_find_weight(b->weights, "ffn_gate_inp_shexp")) return y;
    const gs_linear_weights weigher = gs_take_linear(b, "ffn_gate_inp_shexp", 1, x.width);
    return gs_multiplied(b, y, gs_products(b, x, &weigher, 1, (gs_product_args){.is_batch_invariant = true}),
                         GS_SIGMOID);
}

/* The experts may work on a narrower, latent form of the input. */
static gs_value chosen_experts(gs_builder *b, gs_value x, gs_activation activation, gs_gate gate, gs_routing routing) {
    const int latent_width = gs_optional_count(b->settings, "moe_latent_size", GS_MAX_WIDTH);
    const gs_value routes = gs_routes(b, x, routing.choice);
    if (latent_width) x = gs_linear(b, x, "ffn_latent_down", latent_width, GS_IDENTITY);
    const gs_value mixed =
        gs_scaled(b, gs_experts(b, x, routes, (gs_product_args){activation}, gate), routing.scale ? routing.scale : 1);
    return latent_width ? gs_linear(b, mixed, "ffn_latent_up", b->width, GS_IDENTITY) : mixed;
}

gs_value gs_routed_feed_forward(gs_builder *b, gs_value x, gs_activation activation, gs_gate gate, gs_routing routing) {
    const bool has_experts = gs_optional_count(b->settings, "expert_count", GS_MAX_EXPERTS);
    if (has_experts) count_used_experts(b); /* also in a dense layer, where it only checks the key */
    if (!has_experts || gs_find_weight(b->weights, "ffn_down")) return gs_dense_feed_forward(b, x, activation, gate);
    check_activation(b, activation);
    const gs_value mixed = chosen_experts(b, x, activation, gate, routing);
    if (!gs_find_weight(b->weights, "ffn_up_shexp")) return mixed;
    gs_add(b, mixed, shared_expert(b, x, activation, gate));
    return gs_copy(b, mixed);
}

gs_value gs_feed_forward(gs_builder *b, gs_value x, gs_activation activation, gs_gate gate) {
    return gs_routed_feed_forward(b, x, activation, gate, (gs_routing){0});
}
