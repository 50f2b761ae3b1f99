/* GPT-2, with learned positions and LayerNorm. */
#include "model/family.h"

static gs_value gpt2(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, 1);
    gs_add(b, x, gs_position_embedding(b));
    while (gs_next_layer(b)) {
        const gs_attention_options attention = {.window = gs_window(b, 0)};
        gs_add(b, x, gs_attention(b, gs_layer_norm(b, x, "attn_norm"), attention));
        gs_add(b, x, gs_feed_forward(b, gs_layer_norm(b, x, "ffn_norm"), GS_GELU, GS_NO_GATE));
    }
    return gs_logits(b, gs_layer_norm(b, x, "output_norm"));
}

const gs_family gs_family_gpt2 = {"gpt2", gpt2};
