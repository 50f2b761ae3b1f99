/* Gemma 3 and EmbeddingGemma. Each branch has a norm after it too, and the layers with a window have RoPE of their own.
 */
#include "model/family.h"
#include "model/layers/encoder.h"

enum { WINDOW_PERIOD = 6, LAYERS_OF_27B = 62 };

static gs_value final_states(gs_builder *b, gs_attention_options attention, bool is_encoder) {
    const gs_value x = gs_token_embedding(b, sqrtf((float)b->width));
    const gs_value full_angles = gs_rope_angles(b);
    const gs_value window_angles = gs_unscaled_rope_angles(b, gs_positive(b->settings, "rope.freq_base_swa", 10000));
    attention.qk_norm = true;
    while (gs_next_layer(b)) {
        const int window = gs_window(b, WINDOW_PERIOD);
        if (is_encoder) attention.mask = gs_two_sided_mask(b, window);
        else attention.window = window;
        attention.angles = window ? window_angles : full_angles;
        gs_sandwich_layer(b, x, attention, GS_GELU, GS_GATE_APART);
    }
    return gs_rms_norm(b, x, "output_norm");
}

static gs_value gemma3(gs_builder *b) {
    gs_attention_options attention = {.neox_rope = true, .mask = GS_MASK_CAUSAL_OUTSIDE_IMAGES};
    /* llama.cpp tells the 27B by its depth, and scales its scores by width / heads in place of the head size. */
    if (b->plan->layer_count == LAYERS_OF_27B)
        attention.score_scale = 1 / sqrtf((float)GS_MAX(b->width / gs_read_heads(b).heads, 1));
    return gs_logits(b, final_states(b, attention, false));
}

static gs_value gemma_embedding(gs_builder *b) { return final_states(b, gs_whole_text_attention(b, false), true); }

const gs_family gs_family_gemma3 = {"gemma3", gemma3};
const gs_family gs_family_gemma_embedding = {"gemma-embedding", .states = gemma_embedding};
