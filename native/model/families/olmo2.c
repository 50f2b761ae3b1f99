/* OLMo 2 and 3. A branch has its norm after it. In OLMo 3, the layers with a window have no RoPE scaling. */
#include "model/family.h"

enum { WINDOW_PERIOD = 4 };

static gs_value olmo2(gs_builder *b) {
    gs_settings *s = b->settings;
    const gs_value x = gs_token_embedding(b, 1);
    /* Other converters state YaRN's magnitude, which OLMo 3's config spells out. 1 means the usual one. */
    const float stated = gs_positive(s, "rope.scaling.yarn_attn_factor", 1);
    const gs_value full_angles = gs_amplified_rope_angles(b, stated == 1 ? 1 : stated / gs_yarn_magnitude(b, 1));
    const float window_base = gs_positive(s, "rope.freq_base_swa", gs_positive(s, "rope.freq_base", 10000));
    const gs_value window_angles = gs_unscaled_rope_angles(b, window_base);
    gs_attention_options attention = {.neox_rope = true, .wide_qk_norm = true};
    while (gs_next_layer(b)) {
        attention.window = gs_window(b, WINDOW_PERIOD);
        attention.angles = attention.window ? window_angles : full_angles;
        gs_add(b, x, gs_rms_norm(b, gs_attention(b, x, attention), "post_attention_norm"));
        gs_add(b, x, gs_rms_norm(b, gs_feed_forward(b, x, GS_SILU, GS_GATE_APART), "post_ffw_norm"));
    }
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_olmo2 = {"olmo2", olmo2};
