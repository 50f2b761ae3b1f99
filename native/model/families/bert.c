/* BERT, which is also RoBERTa, and Nomic's variant of it. A norm follows each sum with the residual. */
#include "model/family.h"
#include "model/layers/encoder.h"

static gs_value layers(gs_builder *b, gs_value embedded, gs_value angles, gs_activation activation, gs_gate gate) {
    gs_attention_options attention = gs_whole_text_attention(b, false);
    attention.angles = angles;
    gs_value x = gs_layer_norm(b, embedded, "token_embd_norm");
    while (gs_next_layer(b)) {
        gs_add(b, x, gs_attention(b, x, attention));
        gs_assign(b, x, gs_layer_norm(b, x, "attn_output_norm"));
        gs_add(b, x, gs_dense_feed_forward(b, x, activation, gate));
        gs_assign(b, x, gs_layer_norm(b, x, "layer_output_norm"));
    }
    return gs_copy(b, x); /* so that the layers' residual is not the caller's memory */
}

static gs_value bert(gs_builder *b) {
    const gs_value x = gs_typed_token_embedding(b);
    gs_add(b, x, gs_position_embedding(b));
    return layers(b, x, (gs_value){0}, gs_encoder_activation(b), GS_NO_GATE);
}

static gs_value nomic_bert(gs_builder *b) {
    const gs_value x = gs_typed_token_embedding(b);
    return layers(b, x, gs_rope_angles(b), GS_SILU, GS_GATE_APART);
}

const gs_family gs_family_bert = {"bert", .states = bert};
const gs_family gs_family_nomic_bert = {"nomic-bert", .states = nomic_bert};
