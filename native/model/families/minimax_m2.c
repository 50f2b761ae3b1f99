/* MiniMax-M2. Q and K are each normed over all their heads. */
#include "model/family.h"

static gs_value minimax_m2(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, 1);
    const gs_attention_options attention = {.angles = gs_rope_angles(b), .neox_rope = true, .wide_qk_norm = true};
    const gs_routing routing = gs_read_routing(b, (gs_route_args){.is_sigmoid = true});
    while (gs_next_layer(b)) gs_routed_layer(b, x, attention, routing);
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_minimax_m2 = {"minimax-m2", minimax_m2};
