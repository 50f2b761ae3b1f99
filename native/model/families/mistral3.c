/* Ministral 3: a Llama whose queries grow with each length of its original context. */
#include "model/family.h"
#include "model/model.h"

static gs_value mistral3(gs_builder *b) {
    gs_settings *s = b->settings;
    const gs_value x = gs_token_embedding(b, 1);
    const float all_dimensions = gs_positive(s, "rope.scaling.yarn_log_multiplier", 0);
    const gs_attention_options attention = {
        .angles = gs_amplified_rope_angles(b, 1 / gs_yarn_magnitude(b, all_dimensions)),
        .temperature_scale = gs_positive(s, "attention.temperature_scale", 0),
        .temperature_length =
            gs_count(s, "rope.scaling.original_context_length", GS_MAX_CONTEXT, b->model->trained_context),
    };
    while (gs_next_layer(b)) gs_llama_layer(b, x, attention);
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_mistral3 = {"mistral3", mistral3};
