/* GLM-4, and GLM-4.5 with its experts. */
#include "model/family.h"

static gs_value glm4(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, 1);
    const gs_attention_options attention = {.angles = gs_rope_angles(b)};
    gs_skip_mtp_layers(b);
    while (gs_next_layer(b)) gs_sandwich_layer(b, x, attention, GS_SILU, GS_GATE_ABOVE_UP);
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

static void layer_with_experts(gs_builder *b, gs_value x, gs_value angles) {
    const gs_attention_options attention = {
        .angles = angles, .neox_rope = true, .qk_norm = gs_find_weight(b->weights, "attn_q_norm")};
    const gs_routing routing = gs_read_routing(b, (gs_route_args){.is_sigmoid = true, .is_unnormalized = true});
    gs_add(b, x, gs_attention(b, gs_rms_norm(b, x, "attn_norm"), attention));
    gs_add(b, x, gs_routed_feed_forward(b, gs_rms_norm(b, x, "post_attention_norm"), GS_SILU, GS_GATE_APART, routing));
}

static gs_value glm4moe(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, 1);
    const gs_value angles = gs_rope_angles(b);
    gs_skip_mtp_layers(b);
    while (gs_next_layer(b)) layer_with_experts(b, x, angles);
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

static void mtp_layer(gs_builder *b, gs_value x) { layer_with_experts(b, x, gs_rope_angles(b)); }

const gs_family gs_family_glm4 = {"glm4", glm4};
const gs_family gs_family_glm4moe = {"glm4moe", glm4moe, .mtp_layer = mtp_layer};
