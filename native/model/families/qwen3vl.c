/* The text model of Qwen3-VL, dense or with experts. A picture's token has a further part for each of the first layers
 * (deepstack), which is added to that layer's output. */
#include "model/family.h"
#include "model/model.h"

/* Zeros for a token of text. */
static gs_value part_of_picture(gs_builder *b, int part) {
    return gs_emit(b, (gs_step){GS_OP_GATHER, .takes_embeddings = true, .args.gather.embedding_part = part}, b->width);
}

static gs_value qwen3vl(gs_builder *b) {
    const int deepstack_layers = gs_optional_count(b->settings, "n_deepstack_layers", GS_MAX_LAYERS);
    b->model->image_width = (1 + deepstack_layers) * b->width;
    const gs_value x = gs_token_embedding(b, 1);
    const gs_attention_options attention = {
        .angles = gs_interleaved_rope_angles(b), .neox_rope = true, .qk_norm = true};
    while (gs_next_layer(b)) {
        /* It is gathered first, since the last layer drops the unwanted rows. */
        const gs_value added = b->layer < deepstack_layers ? part_of_picture(b, 1 + b->layer) : (gs_value){0};
        gs_llama_layer(b, x, attention);
        if (added.width) gs_add(b, x, gs_copy(b, added));
    }
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_qwen3vl = {"qwen3vl", qwen3vl};
const gs_family gs_family_qwen3vlmoe = {"qwen3vlmoe", qwen3vl};
