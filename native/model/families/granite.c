/* Granite: Llama with multipliers on the embedding, the scores, each branch and the logits. Granite 4 may have experts,
 * and Mamba-2 in place of attention. */
#include "model/family.h"
#include "model/layers/recurrent.h"

static gs_value granite(gs_builder *b) {
    const float branch_scale = gs_positive(b->settings, "residual_scale", 1);
    const gs_value x = gs_scaled(b, gs_token_embedding(b, 1), gs_positive(b->settings, "embedding_scale", 1));
    gs_attention_options attention = {0};
    /* GGUF marks a Granite without RoPE by this key. */
    if (gs_flag(b->settings, "rope.scaling.finetuned", true)) attention.angles = gs_rope_angles(b);
    while (gs_next_layer(b)) {
        attention.window = gs_window(b, 0);
        const gs_value normed = gs_rms_norm(b, x, "attn_norm");
        const gs_value answer = gs_has_attention(b) ? gs_attention(b, normed, attention) : gs_mamba2(b, normed);
        gs_add(b, x, gs_scaled(b, answer, branch_scale));
        const gs_value mixed = gs_feed_forward(b, gs_rms_norm(b, x, "ffn_norm"), GS_SILU, GS_GATE_APART);
        gs_add(b, x, gs_scaled(b, mixed, branch_scale));
    }
    const gs_value logits = gs_logits(b, gs_rms_norm(b, x, "output_norm"));
    return gs_scaled(b, logits, 1 / gs_positive(b->settings, "logit_scale", 1));
}

const gs_family gs_family_granite = {"granite", granite};
const gs_family gs_family_granitemoe = {"granitemoe", granite};
const gs_family gs_family_granitehybrid = {"granitehybrid", granite};
