/* The two ends of a text model, and the layer that most families have between them. */
#include <stdio.h>

#include "model/layers/layers.h"
#include "model/model.h"

gs_value gs_token_embedding(gs_builder *b, float table_scale) {
    const gs_weight table = gs_take_matrix(b->weights, "token_embd", b->model->vocab.size, b->width);
    const gs_step step = {GS_OP_GATHER, .weights = {table}, .args.gather.table_scale = table_scale,
                          .takes_embeddings = true};
    return gs_emit(b, step, b->width);
}

gs_value gs_position_embedding(gs_builder *b) {
    b->model->longest_context = b->model->trained_context;
    const gs_weight table = gs_take_matrix(b->weights, "position_embd", b->model->trained_context, b->width);
    const gs_step step = {GS_OP_GATHER, .weights = {table}, .args.gather = {.by_position = true, .table_scale = 1}};
    return gs_emit(b, step, b->width);
}

void gs_skip_mtp_layers(gs_builder *b) {
    const int count = gs_optional_count(b->settings, "nextn_predict_layers", b->plan->layer_count - 1);
    for (int i = 0; i < count; i++) {
        char prefix[sizeof b->weights->prefix];
        snprintf(prefix, sizeof prefix, "%s%d.", b->layer_prefix, --b->plan->layer_count);
        gs_skip_weights(b->weights, prefix);
    }
}

/* The layer may have copies of the model's table and output matrix. Without them, it shares the model's. */
gs_value gs_mtp_logits(gs_builder *b, void (*layer)(gs_builder *b, gs_value x)) {
    const int vocab_size = b->model->vocab.size;
    const gs_weight shared_table = gs_take_matrix(b->weights, "token_embd", vocab_size, b->width);
    b->layer = b->plan->layer_count++ - 1;
    gs_next_layer(b);
    const bool has_table = gs_find_weight(b->weights, "nextn.embed_tokens");
    const gs_value embedded = gs_table_rows(
        b, has_table ? gs_take_matrix(b->weights, "nextn.embed_tokens", vocab_size, b->width) : shared_table);
    const gs_value token = gs_rms_norm(b, embedded, "nextn.enorm");
    const gs_value hidden = gs_emit(b, (gs_step){GS_OP_GATHER, .takes_embeddings = true}, b->width);
    const gs_value both = gs_joined(b, token, gs_rms_norm(b, hidden, "nextn.hnorm"), 1,
                                    (gs_join_args){.first_size = b->width, .second_size = b->width});
    const gs_value x = gs_linear(b, both, "nextn.eh_proj", b->width, GS_IDENTITY);
    layer(b, x);
    const gs_value normed = gs_rms_norm(b, x, "nextn.shared_head_norm");
    if (gs_find_weight(b->weights, "nextn.shared_head_head"))
        return gs_linear(b, normed, "nextn.shared_head_head", vocab_size, GS_IDENTITY);
    gs_next_layer(b); /* past the last, where names have no prefix */
    return gs_logits(b, normed);
}

void gs_routed_layer(gs_builder *b, gs_value x, gs_attention_options attention, gs_routing routing) {
    attention.window = gs_window(b, 0);
    gs_add(b, x, gs_attention(b, gs_rms_norm(b, x, "attn_norm"), attention));
    gs_add(b, x, gs_routed_feed_forward(b, gs_rms_norm(b, x, "ffn_norm"), GS_SILU, GS_GATE_APART, routing));
}

void gs_llama_layer(gs_builder *b, gs_value x, gs_attention_options attention) {
    gs_routed_layer(b, x, attention, (gs_routing){0});
}

void gs_sandwich_layer(gs_builder *b, gs_value x, gs_attention_options attention, gs_activation activation,
                       gs_gate gate) {
    const gs_value attended = gs_attention(b, gs_rms_norm(b, x, "attn_norm"), attention);
    gs_add(b, x, gs_rms_norm(b, attended, "post_attention_norm"));
    const gs_value mixed = gs_feed_forward(b, gs_rms_norm(b, x, "ffn_norm"), activation, gate);
    gs_add(b, x, gs_rms_norm(b, mixed, "post_ffw_norm"));
}

/* The root mean square of the first values of a few rows, which lie far apart. 0 for floats, whose inputs
 * are not rounded. */
static float typical_size(const gs_weight *matrix) {
    enum { ROWS = 8, VALUES = 256 };
    if (!matrix->rows || gs_is_float(matrix->type)) return 0;
    const int count = GS_MIN(matrix->columns, VALUES);
    float values[VALUES], squares = 0;
    for (int row = 0; row < ROWS; row++) {
        gs_dequantize(matrix->type, gs_weight_row(matrix, (size_t)matrix->rows * row / ROWS), count, values);
        for (int i = 0; i < count; i++) squares += values[i] * values[i];
    }
    return isfinite(squares) ? sqrtf(squares / (ROWS * count)) : 0;
}

gs_value gs_logits(gs_builder *b, gs_value x) {
    const char *name = gs_find_weight(b->weights, "output") ? "output" : "token_embd";
    const gs_linear_weights weights = gs_take_linear(b, name, b->model->vocab.size, x.width);
    const float cap = gs_positive(b->settings, "final_logit_softcapping", 0);
    const gs_product_args args = {cap ? GS_SOFT_CAP : GS_IDENTITY, cap,
                                  .logit_weight_size = typical_size(&weights.matrix)};
    return gs_products(b, x, &weights, 1, args);
}
