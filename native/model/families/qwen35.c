/* Qwen3.5, with or without experts, and Qwen3-Next. */
#include "model/family.h"
#include "model/layers/recurrent.h"

enum { ATTENTION_INTERVAL = 4 };

static void add_attention(gs_builder *b, gs_value x, gs_value angles) {
    const gs_attention_options attention = {.angles = angles, .neox_rope = true, .qk_norm = true, .is_gated = true};
    gs_add(b, x, gs_attention(b, gs_rms_norm(b, x, "attn_norm"), attention));
}

static void add_feed_forward(gs_builder *b, gs_value x) {
    gs_add(b, x, gs_feed_forward(b, gs_rms_norm(b, x, "post_attention_norm"), GS_SILU, GS_GATE_APART));
}

static gs_value hybrid(gs_builder *b, gs_value x, gs_value angles, bool is_grouped) {
    gs_skip_mtp_layers(b);
    while (gs_next_layer(b)) {
        if (gs_is_recurrent(b, ATTENTION_INTERVAL))
            gs_add(b, x, gs_delta_net(b, gs_rms_norm(b, x, "attn_norm"), is_grouped, GS_SILU));
        else add_attention(b, x, angles);
        add_feed_forward(b, x);
    }
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

static gs_value qwen35(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, 1);
    return hybrid(b, x, gs_interleaved_rope_angles(b), false);
}

static gs_value qwen3next(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, 1);
    return hybrid(b, x, gs_rope_angles(b), true);
}

/* It sees only text, whose angles are the same with or without sections. */
static void mtp_layer(gs_builder *b, gs_value x) {
    add_attention(b, x, gs_rope_angles(b));
    add_feed_forward(b, x);
}

const gs_family gs_family_qwen35 = {"qwen35", qwen35, .mtp_layer = mtp_layer};
const gs_family gs_family_qwen35moe = {"qwen35moe", qwen35, .mtp_layer = mtp_layer};
const gs_family gs_family_qwen3next = {"qwen3next", qwen3next, .mtp_layer = mtp_layer};
