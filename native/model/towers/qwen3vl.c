/* Qwen3-VL and Qwen3.5: Qwen2-VL's tower, with interpolated positions. In Qwen3-VL, the outputs of some layers go
 * through mergers of their own (deepstack). A token is then the main merger's result, followed by theirs. */
#include <math.h>
#include <stdio.h>

#include "model/layers/vision.h"
#include "model/towers/qwen2vl.h"

enum { NAME_BYTES = 32 };

/* llama.cpp's converter writes no bounds on a picture's size. Its image_size is the table's side, 768 pixels in the
 * published models, whose processors enlarge a picture to the area of a third of that. */
static void read_processor(gs_settings *s, gs_processor_settings *p) {
    gs_read_qwen_processor(s, p);
    const int third = p->side / 3;
    p->fewest_pixels = gs_count(s, "image_min_pixels", GS_MAX_PIXELS, GS_MAX(third * third, p->fewest_pixels));
}

/* The start of the names of a layer's merger, and the name of the buffer that takes the layer's output there. NULL if
 * the layer has none. As in llama.cpp, the tensors decide. */
static const char *merger_of(gs_builder *b, int layer) {
    char name[2 * NAME_BYTES];
    snprintf(name, sizeof name, "v.deepstack.%d.fc1.weight", layer);
    char *prefix = gs_gguf_tensor(b->file, name) ? gs_gguf_alloc(b->file, NAME_BYTES, 1) : NULL;
    if (prefix) snprintf(prefix, NAME_BYTES, "v.deepstack.%d.", layer);
    return prefix;
}

static void keep_for_merger(gs_builder *b, gs_value x) {
    const char *name = merger_of(b, b->layer);
    if (!name) return;
    const gs_value kept = gs_input_value(b, name, x.width);
    gs_assign(b, kept, gs_copy(b, x));
}

static void encode(gs_builder *b, gs_projector *projector, gs_value patches, gs_value x) {
    const int side = (int)sqrt(gs_weight_length(b, "v.position_embd", 1));
    projector->table_side = side;
    projector->interpolated_positions = gs_take_matrix(b->weights, "v.position_embd", side * side, b->width);
    gs_add_qwen_patches(b, patches, x);
    gs_vision_encoder(b, x,
                      (gs_encoder_options){.angles = gs_patch_rope_angles(b),
                                           .layers = b->plan->layer_count,
                                           .is_never_swapped = true,
                                           .after_layer = keep_for_merger});
}

/* Unlike the main merger, it norms a token's patches together. */
static gs_value merge_layer(gs_builder *b, const char *name, int columns, int rows) {
    snprintf(b->weights->prefix, sizeof b->weights->prefix, "%s", name);
    const gs_value normed = gs_layer_norm(b, gs_input_value(b, name, columns), "norm");
    const gs_value merged = gs_linear(b, gs_sized_linear(b, normed, "fc1", GS_EXACT_GELU), "fc2", rows, GS_IDENTITY);
    b->weights->prefix[0] = 0;
    return merged;
}

static gs_value project(gs_builder *b, gs_projector *projector, gs_value features) {
    const char *mergers[GS_MAX_LAYERS];
    int count = 0;
    for (int layer = 0; layer < projector->tower.layer_count; layer++)
        if ((mergers[count] = merger_of(b, layer))) count++;
    gs_gguf_read(b->file, gs_key(b->settings, "is_deepstack_layers"));
    if (!count) return gs_mlp_head(b, projector, features);

    const int width = gs_weight_length(b, "mm.2", 1);
    const gs_value tokens = gs_input_value(b, GS_TOKENS, (1 + count) * width);
    gs_assign(b, gs_columns(tokens, 0, width), gs_mlp_head(b, projector, features));
    for (int i = 0; i < count; i++)
        gs_assign(b, gs_columns(tokens, (1 + i) * width, width), merge_layer(b, mergers[i], features.width, width));
    return tokens;
}

const gs_tower gs_tower_qwen3vl = {
    .name = "qwen3vl_merger",
    .token = "<|vision_start|>",
    .has_sections = true,
    .read_processor = read_processor,
    .encode = encode,
    .project = project,
};
