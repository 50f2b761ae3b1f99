/* LFM2, with or without experts. Most layers have a short convolution in place of attention. */
#include "model/family.h"
#include "model/layers/recurrent.h"

static gs_value lfm2(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, 1);
    gs_attention_options attention = {.angles = gs_rope_angles(b), .neox_rope = true, .qk_norm = true};
    const gs_routing routing = gs_read_routing(b, (gs_route_args){.is_sigmoid = true});
    while (gs_next_layer(b)) {
        const gs_value normed = gs_rms_norm(b, x, "attn_norm");
        attention.window = gs_window(b, 0);
        gs_add(b, x, gs_has_attention(b) ? gs_attention(b, normed, attention) : gs_short_convolution(b, normed));
        gs_add(b, x, gs_routed_feed_forward(b, gs_rms_norm(b, x, "ffn_norm"), GS_SILU, GS_GATE_APART, routing));
    }
    return gs_logits(b, gs_rms_norm(b, x, "token_embd_norm"));
}

const gs_family gs_family_lfm2 = {"lfm2", lfm2};
const gs_family gs_family_lfm2moe = {"lfm2moe", lfm2};
