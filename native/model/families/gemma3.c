/* Gemma 3. Each branch has a norm after it too, and the layers with a window have RoPE of their own. */
#include "model/family.h"

enum { WINDOW_PERIOD = 6, LAYERS_OF_27B = 62 };

static gs_value gemma3(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, sqrtf((float)b->width));
    const gs_value full_angles = gs_rope_angles(b);
    const gs_value window_angles = gs_unscaled_rope_angles(b, gs_positive(b->settings, "rope.freq_base_swa", 10000));
    gs_attention_options attention = {.neox_rope = true, .qk_norm = true, .mask = GS_MASK_CAUSAL_OUTSIDE_IMAGES};
    /* llama.cpp tells the 27B by its depth, and scales its scores by width / heads in place of the head size. */
    if (b->plan->layer_count == LAYERS_OF_27B)
        attention.score_scale = 1 / sqrtf((float)GS_MAX(b->width / gs_read_heads(b).heads, 1));
    while (gs_next_layer(b)) {
        attention.window = gs_window(b, WINDOW_PERIOD);
        attention.angles = attention.window ? window_angles : full_angles;
        const gs_value attended = gs_attention(b, gs_rms_norm(b, x, "attn_norm"), attention);
        gs_add(b, x, gs_rms_norm(b, attended, "post_attention_norm"));
        const gs_value mixed = gs_feed_forward(b, gs_rms_norm(b, x, "ffn_norm"), GS_GELU, GS_GATE_APART);
        gs_add(b, x, gs_rms_norm(b, mixed, "post_ffw_norm"));
    }
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_gemma3 = {"gemma3", gemma3};
