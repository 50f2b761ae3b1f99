/* LLaVA 1.5 and 1.6, on CLIP or SigLIP. */
#include <math.h>

#include "model/layers/vision.h"

static void read_grids(gs_gguf *file, gs_processor_settings *p) {
    const gs_entry *lengths = gs_gguf_array(file, "clip.vision.image_grid_pinpoints", false, false);
    if (!lengths) return;
    for (size_t i = 0; i < lengths->count; i++) {
        const double length = gs_entry_number(lengths, i);
        if (i >= 2 * GS_MAX_GRIDS || !(length >= p->side && length <= 4 * GS_MAX_VIEW_SIDE) || fmod(length, p->side)) {
            gs_gguf_fail(file, "%.*s should be up to %d pairs of multiples of %d." GS_REMEDY_DAMAGED,
                         GS_SHOW(lengths->name), GS_MAX_GRIDS, p->side);
            return;
        }
        if (i % 2) p->grids[p->grid_count++].height = (int)length;
        else p->grids[p->grid_count].width = (int)length;
    }
}

static void read_processor(gs_settings *s, gs_processor_settings *p) {
    const int usual_edge = gs_gguf_tensor(s->file, "v.class_embd") ? p->side : 0; /* CLIP crops, and SigLIP stretches */
    p->shortest_edge = gs_gguf_integer(s->file, "clip.ggsmith.shortest_edge", 0, GS_MAX_VIEW_SIDE, usual_edge);
    p->pads = gs_gguf_integer(s->file, "clip.ggsmith.pads", 0, 1, false);
    read_grids(s->file, p);
    p->scheme = p->grid_count ? GS_BEST_GRID : GS_ONE_SQUARE;
}

/* LLaVA reads the tower before its last layer, unless the file says where. */
static int layers_used(gs_builder *b) {
    const gs_entry *chosen = gs_gguf_array(b->file, "clip.vision.feature_layer", false, false);
    if (!chosen || !chosen->count) return b->plan->layer_count - 1;
    const double layer = gs_entry_number(chosen, 0);
    if (chosen->count == 1 && layer >= 0 && layer <= b->plan->layer_count) return (int)layer;
    gs_gguf_fail(b->file, "clip.vision.feature_layer should name one layer. Use a model that reads one.");
    return 0;
}

static void encode(gs_builder *b, gs_projector *projector, gs_value patches, gs_value x) {
    const gs_linear_weights embedding = gs_take_linear(b, "v.patch_embd", b->width, patches.width);
    const gs_weight class_token = gs_take_bare_vector(b->weights, "v.class_embd", b->width);
    if (class_token.rows && embedding.bias.rows) /* the class token's row would get the bias too */
        gs_gguf_fail(b->file, "has a class token, which this tower cannot have." GS_REMEDY_DAMAGED);
    projector->class_token = gs_floats_of(&class_token);
    gs_add(b, x, gs_products(b, patches, &embedding, 1, (gs_product_args){GS_IDENTITY}));
    gs_add_learned_positions(b, projector, x, projector->processor.side / projector->processor.patch);
    gs_vision_encoder(b, x, (gs_encoder_options){.layers = layers_used(b)});
}

const gs_tower gs_tower_llava = {
    .name = "mlp",
    .read_processor = read_processor,
    .encode = encode,
    .project = gs_mlp_head,
};
