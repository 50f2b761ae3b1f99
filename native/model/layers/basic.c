/* Layers of one step. */
#include "model/layers/layers.h"

float gs_norm_epsilon(gs_builder *b, bool centers) {
    const char *usual = centers ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon";
    return gs_gguf_real(b->file, gs_key(b->settings, b->epsilon_key ? b->epsilon_key : usual), 0, 1, GS_REQUIRED);
}

gs_value gs_norm_with(gs_builder *b, gs_value x, const char *name, gs_norm_args args) {
    gs_step step = {GS_OP_NORM, .in = {x}, .args.norm = args};
    step.weights[GS_GAIN] = gs_take_vector(b->weights, name, x.width);
    step.weights[GS_SHIFT] = gs_take_bias(b->weights, name, x.width);
    return gs_emit(b, step, x.width);
}

gs_value gs_rms_norm(gs_builder *b, gs_value x, const char *name) {
    return gs_norm_with(b, x, name, (gs_norm_args){gs_norm_epsilon(b, false)});
}

gs_value gs_layer_norm(gs_builder *b, gs_value x, const char *name) {
    return gs_norm_with(b, x, name, (gs_norm_args){gs_norm_epsilon(b, true), true});
}

gs_value gs_rms_norm_with(gs_builder *b, gs_value x, gs_weight gain, int group) {
    const gs_norm_args args = {gs_norm_epsilon(b, false), .group = group};
    return gs_emit(b, (gs_step){GS_OP_NORM, .in = {x}, .weights = {gain}, .args.norm = args}, x.width);
}

gs_value gs_multiplied(gs_builder *b, gs_value x, gs_value factors, gs_activation activation) {
    return gs_emit(b, (gs_step){GS_OP_MULTIPLY, .in = {x, factors}, .args.product = {activation}}, x.width);
}

gs_value gs_joined(gs_builder *b, gs_value first, gs_value second, int heads, gs_join_args args) {
    return gs_emit(b, (gs_step){GS_OP_JOIN, .in = {first, second}, .args.join = args},
                   heads * (args.first_size + args.second_size));
}

gs_value gs_copy(gs_builder *b, gs_value x) { return gs_multiplied(b, x, (gs_value){0}, GS_IDENTITY); }

gs_linear_weights gs_take_linear(gs_builder *b, const char *name, int rows, int columns) {
    const gs_weight matrix = gs_take_matrix(b->weights, name, rows, columns);
    return (gs_linear_weights){matrix, gs_take_bias(b->weights, name, rows)};
}

static gs_step product_step(gs_op op, gs_value x, const gs_linear_weights *parts, int count, gs_product_args args) {
    gs_step step = {op, .in = {x}, .args.product = args};
    for (int i = 0; i < count; i++) {
        step.weights[i] = parts[i].matrix;
        step.weights[GS_BIASES + i] = parts[i].bias;
    }
    return step;
}

gs_value gs_products(gs_builder *b, gs_value x, const gs_linear_weights *parts, int count, gs_product_args args) {
    int width = 0;
    for (int i = 0; i < count; i++) width += parts[i].matrix.rows;
    return gs_emit(b, product_step(GS_OP_MATMUL, x, parts, count, args), width);
}

gs_value gs_linear(gs_builder *b, gs_value x, const char *name, int rows, gs_activation activation) {
    const gs_linear_weights weights = gs_take_linear(b, name, rows, x.width);
    return gs_products(b, x, &weights, 1, (gs_product_args){activation});
}

gs_value gs_both_products(gs_builder *b, gs_value x, const char *joined, const char *first, int first_rows,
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

gs_value gs_gated(gs_builder *b, gs_value x, gs_linear_weights gate, gs_linear_weights up, gs_activation activation) {
    const gs_linear_weights parts[] = {[GS_GATE] = gate, [GS_UP] = up};
    return gs_emit(b, product_step(GS_OP_GATED, x, parts, 2, (gs_product_args){activation}), up.matrix.rows);
}

gs_value gs_table_rows(gs_builder *b, gs_weight table) {
    return gs_emit(b, (gs_step){GS_OP_GATHER, .weights = {table}, .args.gather.table_scale = 1}, table.columns);
}
