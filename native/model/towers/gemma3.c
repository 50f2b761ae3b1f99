/* Gemma 3: SigLIP on a square, with the mean of a square of patches for each token. */
#include "model/layers/vision.h"

static void read_processor(gs_settings *s, gs_processor_settings *p) {
    p->scheme = GS_CROPS;
    p->filter = GS_BILINEAR;
    p->merge = gs_count(s, "projector.scale_factor", GS_MAX_POOLING, 4);
    p->most_tiles = gs_gguf_integer(s->file, "clip.ggsmith.most_crops", 0, GS_MAX_CROPS, 0);
    p->smallest_crop = gs_gguf_integer(s->file, "clip.ggsmith.smallest_crop", 1, GS_MAX_PIXELS, 256);
    p->cropped_ratio = gs_gguf_real(s->file, "clip.ggsmith.cropped_ratio", 0, FLT_MAX, 1.2f);
    gs_check_merge(s->file, p);
    const int tokens_along = p->side / p->patch / p->merge;
    p->longest_span = tokens_along * tokens_along;
}

/* The file has a row of this matrix for each input, and the kernels want one for each output. */
static gs_weight transposed_projection(gs_builder *b) {
    static const char NAME[] = "mm.input_projection";
    const gs_weight stored = gs_take_matrix(b->weights, NAME, b->width, gs_weight_length(b, NAME, 0));
    float *matrix = gs_gguf_alloc(b->file, (size_t)stored.rows * stored.columns, sizeof(float));
    float *row = gs_gguf_alloc(b->file, stored.columns, sizeof(float));
    if (b->file->failed) return (gs_weight){0};
    for (int input = 0; input < stored.rows; input++) {
        gs_dequantize(stored.type, gs_weight_row(&stored, input), stored.columns, row);
        for (int output = 0; output < stored.columns; output++)
            matrix[(size_t)output * stored.rows + input] = row[output];
    }
    return (gs_weight){GS_F32, 1, stored.columns, stored.rows, (const uint8_t *)matrix};
}

static gs_value project(gs_builder *b, gs_projector *projector, gs_value features) {
    (void)projector;
    const gs_value normed = gs_rms_norm(b, gs_pooled(b, features, 1), "mm.soft_emb_norm");
    return gs_products(b, normed, &(gs_linear_weights){transposed_projection(b)}, 1, (gs_product_args){GS_IDENTITY});
}

const gs_tower gs_tower_gemma3 = {
    .name = "gemma3",
    .token = "<start_of_image>",
    .read_processor = read_processor,
    .encode = gs_siglip,
    .project = project,
};
