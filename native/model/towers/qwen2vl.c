/* Qwen2-VL: one view of any shape, with RoPE by row and column. Qwen2.5-VL has RMS norms and windows. */
#include "model/towers/qwen2vl.h"

#include "model/layers/vision.h"

enum { MERGE = 2, WINDOW_PIXELS = 112 };

void gs_read_qwen_processor(gs_settings *s, gs_processor_settings *p) {
    const int token_pixels = MERGE * MERGE * p->patch * p->patch;
    p->scheme = GS_ONE_WHOLE;
    p->merge = MERGE;
    p->fewest_pixels = gs_count(s, "image_min_pixels", GS_MAX_PIXELS, 4 * token_pixels);
    p->most_pixels = gs_count(s, "image_max_pixels", GS_MAX_PIXELS, 4096 * token_pixels);
}

/* A picture counts as two equal frames of a video. */
void gs_add_qwen_patches(gs_builder *b, gs_value patches, gs_value x) {
    gs_add(b, x, gs_linear(b, patches, "v.patch_embd", b->width, GS_IDENTITY));
    const gs_linear_weights second_frame = {
        gs_take_bare_matrix(b->weights, "v.patch_embd.weight.1", b->width, patches.width)};
    gs_add(b, x, gs_products(b, patches, &second_frame, 1, (gs_product_args){GS_IDENTITY}));
}

static void encode(gs_builder *b, gs_projector *projector, gs_value patches, gs_value x, bool norms_by_rms) {
    gs_add_qwen_patches(b, patches, x);
    const int period = gs_optional_count(b->settings, "n_wa_pattern", GS_MAX_LAYERS + 1);
    if (period) projector->window = GS_MAX(WINDOW_PIXELS / projector->processor.patch / MERGE, 1);
    gs_vision_encoder(b, x, (gs_encoder_options){gs_patch_rope_angles(b), norms_by_rms, b->plan->layer_count, period});
}

static void encode_2(gs_builder *b, gs_projector *projector, gs_value patches, gs_value x) {
    encode(b, projector, patches, x, false);
}

static void encode_2_5(gs_builder *b, gs_projector *projector, gs_value patches, gs_value x) {
    encode(b, projector, patches, x, true);
}

const gs_tower gs_tower_qwen2vl = {
    .name = "qwen2vl_merger",
    .token = "<|vision_start|>",
    .has_sections = true,
    .read_processor = gs_read_qwen_processor,
    .encode = encode_2,
    .project = gs_mlp_head,
};

const gs_tower gs_tower_qwen25vl = {
    .name = "qwen2.5vl_merger",
    .token = "<|vision_start|>",
    .has_sections = true,
    .read_processor = gs_read_qwen_processor,
    .encode = encode_2_5,
    .project = gs_mlp_head,
};
