/* gpt-oss. Every other layer has a window, and the experts' SwiGLU is clamped. The file shows the sinks and biases. */
#include "model/family.h"

enum { WINDOW_PERIOD = 2, USUAL_LIMIT = 7 };

static gs_value gpt_oss(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, 1);
    gs_attention_options attention = {.angles = gs_unrounded_rope_angles(b), .neox_rope = true};
    const gs_product_args swiglu = {GS_CLAMPED_SWIGLU,
                                    .cap = gs_positive(b->settings, "swiglu_clamp_exp", USUAL_LIMIT)};
    while (gs_next_layer(b)) {
        attention.window = gs_window(b, WINDOW_PERIOD);
        gs_add(b, x, gs_attention(b, gs_rms_norm(b, x, "attn_norm"), attention));
        const gs_value normed = gs_rms_norm(b, x, "post_attention_norm");
        gs_add(b, x, gs_experts(b, normed, gs_routes(b, normed, (gs_route_args){0}), swiglu, GS_GATE_APART));
    }
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_gpt_oss = {"gpt-oss", gpt_oss};
