/* Nemotron-H. A layer is only one of Mamba-2, attention with no RoPE, and a feed-forward part with no gate. */
#include "model/family.h"
#include "model/layers/recurrent.h"

static gs_value mixer(gs_builder *b, gs_value x, gs_routing routing) {
    if (!gs_is_zero_in_layer(b->settings, "feed_forward_length", b->layer))
        return gs_routed_feed_forward(b, x, GS_SQUARED_RELU, GS_NO_GATE, routing);
    return gs_has_attention(b) ? gs_attention(b, x, (gs_attention_options){0}) : gs_mamba2(b, x);
}

static gs_value nemotron_h(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, 1);
    const gs_routing routing = gs_read_routing(b, (gs_route_args){.is_sigmoid = true, .is_unnormalized = true});
    if (!gs_gguf_entry(b->file, gs_key(b->settings, "attention.layer_norm_rms_epsilon")))
        b->epsilon_key = "attention.layer_norm_epsilon";
    gs_skip_mtp_layers(b);
    while (gs_next_layer(b)) gs_add(b, x, mixer(b, gs_rms_norm(b, x, "attn_norm"), routing));
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_nemotron_h = {"nemotron_h", nemotron_h};
const gs_family gs_family_nemotron_h_moe = {"nemotron_h_moe", nemotron_h};
