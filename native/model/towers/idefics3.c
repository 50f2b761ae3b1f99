/* SmolVLM: SigLIP on tiles, with a square of patches side by side for each token. */
#include "model/layers/vision.h"

static void read_processor(gs_settings *s, gs_processor_settings *p) {
    p->scheme = GS_TILES;
    p->filter = GS_LANCZOS;
    p->merge = gs_count(s, "projector.scale_factor", GS_MAX_POOLING, GS_REQUIRED);
    p->longest_edge = gs_count(s, "preproc_image_size", 4 * GS_MAX_VIEW_SIDE, 4 * p->side);
    p->most_tiles = gs_gguf_integer(s->file, "clip.ggsmith.splits", 0, 1, true) ? GS_MAX_TILES : 1;
    gs_check_merge(s->file, p);
}

static gs_value project(gs_builder *b, gs_projector *projector, gs_value features) {
    (void)projector;
    return gs_sized_linear(b, features, "mm.model.fc", GS_IDENTITY);
}

const gs_tower gs_tower_idefics3 = {
    .name = "idefics3",
    .token = "<fake_token_around_image>",
    .read_processor = read_processor,
    .encode = gs_siglip,
    .project = project,
};
