/* Qwen2-MoE. The chosen experts' shares are not scaled up to a sum of 1. */
#include "model/family.h"

static gs_value qwen2moe(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, 1);
    const gs_attention_options attention = {.angles = gs_rope_angles(b), .neox_rope = true};
    const gs_routing routing = gs_read_routing(b, (gs_route_args){.is_unnormalized = true});
    while (gs_next_layer(b)) gs_routed_layer(b, x, attention, routing);
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_qwen2moe = {"qwen2moe", qwen2moe};
