/* SmolVLM: SigLIP on tiles, with a square of patches side by side for each token. */
#include "model/layers/vision.h"

static void read_processor(gs_settings *s, gs_processor_settings *p) {
    p->scheme = GS_TILES;
    p->filter = GS_LANCZOS;
    p->merge = gs_count(s, "projector.scale_factor", 16, GS_REQUIRED);
    p->longest_edge = gs_count(s, "preproc_image_size", 4 * GS_MAX_VIEW_SIDE, 4 * p->side);
    p->most_tiles = gs_gguf_integer(s->file, "clip.ggsmith.splits", 0, 1, true) ? GS_MAX_TILES : 1;
    if (p->side / p->patch % p->merge)
        gs_gguf_fail(s->file, "%d patches cannot be merged by %d." GS_REMEDY_DAMAGED, p->side / p->patch, p->merge);
}

static void encode(gs_builder *b, gs_projector *projector, gs_value patches, gs_value x) {
    gs_add(b, x, gs_linear(b, patches, "v.patch_embd", b->width, GS_IDENTITY));
    gs_add_learned_positions(b, projector, x, projector->processor.side / projector->processor.patch);
    gs_vision_encoder(b, x, (gs_encoder_options){.layers = b->plan->layer_count});
}

static gs_value project(gs_builder *b, gs_projector *projector, gs_value features) {
    (void)projector;
    return gs_sized_linear(b, features, "mm.model.fc", GS_IDENTITY);
}

const gs_tower gs_tower_idefics3 = {
    .name = "idefics3",
    .token = "<fake_token_around_image>",
    .read_processor = read_processor,
    .encode = encode,
    .project = project,
};
