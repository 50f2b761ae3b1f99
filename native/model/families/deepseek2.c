/* DeepSeek V3, Kimi K2 and GLM-4.7-Flash. */
#include "model/family.h"
#include "model/layers/latent_attention.h"
#include "model/model.h"

enum { VOCAB_OF_GLM = 154880 };

static gs_value deepseek2(gs_builder *b) {
    gs_settings *s = b->settings;
    const gs_value x = gs_token_embedding(b, 1);
    /* The key is a tenth of mscale_all_dim. With it, YaRN's magnitude moves from the rotated pairs to the whole key. */
    const float weight =
        10 * gs_gguf_real(b->file, gs_key(s, "rope.scaling.yarn_log_multiplier"), -FLT_MAX, FLT_MAX, 0);
    const gs_value angles = gs_amplified_rope_angles(b, weight ? 1 / gs_yarn_magnitude(b, 1) : 1);
    const float magnitude = gs_positive(s, "rope.scaling.attn_factor", 1) * gs_yarn_magnitude(b, weight ? weight : 1);
    /* The first files of GLM-4.7-Flash do not say how they route. */
    const gs_route_args usual = {.is_sigmoid = b->model->vocab.size == VOCAB_OF_GLM, .is_unnormalized = true};
    const gs_routing routing = gs_read_routing(b, usual);
    gs_skip_mtp_layers(b);
    while (gs_next_layer(b)) {
        gs_add(b, x, gs_latent_attention(b, gs_rms_norm(b, x, "attn_norm"), angles, magnitude * magnitude));
        gs_add(b, x, gs_routed_feed_forward(b, gs_rms_norm(b, x, "ffn_norm"), GS_SILU, GS_GATE_APART, routing));
    }
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_deepseek2 = {"deepseek2", deepseek2};
