/* Gemma and Gemma 2. The second has norms after its branches too, soft caps, and a window in every other layer. */
#include "model/family.h"

enum { WINDOW_PERIOD = 2, LAYERS_OF_27B = 46 };

static gs_value gemma(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, sqrtf((float)b->width));
    const gs_attention_options attention = {.angles = gs_rope_angles(b), .neox_rope = true};
    while (gs_next_layer(b)) {
        gs_add(b, x, gs_attention(b, gs_rms_norm(b, x, "attn_norm"), attention));
        gs_add(b, x, gs_feed_forward(b, gs_rms_norm(b, x, "ffn_norm"), GS_GELU, GS_GATE_APART));
    }
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

static float required_cap(gs_builder *b, const char *name) {
    return gs_gguf_real(b->file, gs_key(b->settings, name), FLT_MIN, FLT_MAX, GS_REQUIRED);
}

static gs_value gemma2(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, sqrtf((float)b->width));
    gs_attention_options attention = {.angles = gs_rope_angles(b), .neox_rope = true};
    /* The first files lack these three, and only llama.cpp's guesses would stand for them. */
    attention.score_cap = required_cap(b, "attn_logit_softcapping");
    required_cap(b, "final_logit_softcapping");
    gs_count(b->settings, "attention.sliding_window", INT32_MAX, GS_REQUIRED);
    /* llama.cpp tells the 27B by its depth, and scales its scores by width / heads in place of the head size. */
    if (b->plan->layer_count == LAYERS_OF_27B)
        attention.score_scale = 1 / sqrtf((float)GS_MAX(b->width / gs_read_heads(b).heads, 1));
    while (gs_next_layer(b)) {
        attention.window = gs_window(b, WINDOW_PERIOD);
        gs_sandwich_layer(b, x, attention, GS_GELU, GS_GATE_APART);
    }
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_gemma = {"gemma", gemma};
const gs_family gs_family_gemma2 = {"gemma2", gemma2};
