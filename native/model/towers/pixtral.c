/* Pixtral: one view of any shape, with RoPE by row and column. Mistral Small 3 merges a square of patches for each
 * token. */
#include "model/layers/vision.h"

static const char MERGER[] = "mm.patch_merger", MERGER_NORM[] = "mm.input_norm";

static void read_processor(gs_settings *s, gs_processor_settings *p) {
    p->scheme = GS_ROWS;
    p->merge = gs_count(s, "spatial_merge_size", GS_MAX_POOLING, 1);
    p->longest_edge = gs_gguf_integer(s->file, "clip.ggsmith.longest_edge", 1, GS_MAX_VIEW_SIDE, p->side);
}

/* Of a head's frequencies, every other one turns with the patch's row, and those in between with its column. */
static gs_value angles(gs_builder *b) {
    const gs_patch_axis axes[] = {{GS_BY_ROW, 0}, {GS_BY_COLUMN, 0.5}};
    return gs_patch_angles(b, 10000, axes, GS_COUNT(axes));
}

static void encode(gs_builder *b, gs_projector *projector, gs_value patches, gs_value x) {
    (void)projector;
    gs_add(b, x, gs_linear(b, patches, "v.patch_embd", b->width, GS_IDENTITY));
    gs_vision_encoder(b, x,
                      (gs_encoder_options){angles(b), .norms_by_rms = true, .layers = b->plan->layer_count,
                                           .is_never_swapped = true, .has_adjacent_pairs = true});
    if (!gs_find_weight(b->weights, MERGER_NORM)) return;
    const float epsilon = gs_gguf_real(b->file, "clip.ggsmith.merger_epsilon", 0, 1, gs_norm_epsilon(b, false));
    gs_assign(b, x, gs_norm_with(b, x, MERGER_NORM, (gs_norm_args){epsilon}));
}

/* The file's columns go channel by channel, and a token's features patch by patch. */
static gs_weight merger_by_patches(gs_builder *b, int columns) {
    const gs_weight stored = gs_take_matrix(b->weights, MERGER, b->width, columns);
    float *matrix = gs_gguf_alloc(b->file, (size_t)stored.rows * stored.columns, sizeof(float));
    float *row = gs_gguf_alloc(b->file, stored.columns, sizeof(float));
    if (b->file->failed) return (gs_weight){0};
    const int patches = columns / b->width;
    for (int output = 0; output < stored.rows; output++) {
        gs_dequantize(stored.type, gs_weight_row(&stored, output), columns, row);
        for (int i = 0; i < columns; i++)
            matrix[(size_t)output * columns + i % patches * b->width + i / patches] = row[i];
    }
    return (gs_weight){GS_F32, 1, stored.rows, columns, (const uint8_t *)matrix};
}

static gs_value project(gs_builder *b, gs_projector *projector, gs_value x) {
    (void)projector;
    gs_skip_weights(b->weights, "v.token_embd.img_break"); /* llama.cpp's copy of a row of the text model's table */
    if (gs_find_weight(b->weights, MERGER))
        x = gs_products(b, x, &(gs_linear_weights){merger_by_patches(b, x.width)}, 1, (gs_product_args){GS_IDENTITY});
    return gs_sized_linear(b, gs_sized_linear(b, x, "mm.1", GS_EXACT_GELU), "mm.2", GS_IDENTITY);
}

const gs_tower gs_tower_pixtral = {
    .name = "pixtral",
    .token = "[IMG_BREAK]",
    .read_processor = read_processor,
    .encode = encode,
    .project = project,
};
