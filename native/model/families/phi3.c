/* Phi-3, whose gate and up matrices are one tensor. */
#include "model/family.h"

static gs_value phi3(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, 1);
    gs_attention_options attention = {.angles = gs_rope_angles(b), .neox_rope = true};
    while (gs_next_layer(b)) {
        attention.window = gs_window(b, 0);
        gs_add(b, x, gs_attention(b, gs_rms_norm(b, x, "attn_norm"), attention));
        gs_add(b, x, gs_feed_forward(b, gs_rms_norm(b, x, "ffn_norm"), GS_SILU, GS_GATE_ABOVE_UP));
    }
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_phi3 = {"phi3", phi3};
