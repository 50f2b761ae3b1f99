#include "model/layers/vision.h"

#include <math.h>

int gs_weight_length(gs_builder *b, const char *name, int dimension) {
    const gs_tensor *tensor = gs_find_weight(b->weights, name);
    return tensor ? (int)GS_MIN(GS_MAX(tensor->shape[dimension], 1), GS_MAX_WIDTH) : 1;
}

gs_value gs_sized_linear(gs_builder *b, gs_value x, const char *name, gs_activation activation) {
    return gs_linear(b, x, name, gs_weight_length(b, name, 1), activation);
}

void gs_add_learned_positions(gs_builder *b, gs_projector *projector, gs_value x, int side) {
    projector->table_side = side;
    const int rows = side * side + (projector->class_token ? 1 : 0);
    gs_add(b, x, gs_table_rows(b, gs_take_matrix(b->weights, "v.position_embd", rows, b->width)));
}

void gs_check_merge(gs_gguf *file, const gs_processor_settings *processor) {
    const int patches = processor->side / processor->patch;
    if (patches % processor->merge)
        gs_gguf_fail(file, "%d patches cannot be merged by %d." GS_REMEDY_DAMAGED, patches, processor->merge);
}

gs_value gs_patch_angles(gs_builder *b, float usual_base, const gs_patch_axis *axes, int count) {
    const gs_heads h = gs_read_heads(b);
    if (h.key_size % 4 || h.value_size != h.key_size)
        gs_gguf_fail(b->file, "heads of %d dimensions cannot be rotated." GS_REMEDY_DAMAGED, h.key_size);
    const int each = h.key_size / 4, pairs = count * each;
    const float base = gs_gguf_real(b->file, "clip.ggsmith.rope_base", FLT_MIN, FLT_MAX, usual_base);
    float *frequencies = gs_gguf_alloc(b->file, pairs, sizeof(float));
    float *parts = gs_gguf_alloc(b->file, pairs, sizeof(float));
    if (b->file->failed) return (gs_value){0};
    for (int i = 0; i < pairs; i++) {
        frequencies[i] = pow(base, -(i % each + axes[i / each].offset) / each);
        parts[i] = (float)axes[i / each].axis;
    }
    gs_step step = {GS_OP_ANGLES, .args.angles = {1}};
    step.weights[GS_FREQUENCIES] = step.weights[GS_LONG_FREQUENCIES] = gs_computed_vector(frequencies, pairs);
    step.weights[GS_AXES] = gs_computed_vector(parts, pairs);
    return gs_emit(b, step, 2 * pairs);
}

gs_activation gs_tower_activation(gs_builder *b, gs_activation fallback) {
    gs_gguf *file = b->file;
    if (gs_gguf_integer(file, "clip.use_gelu", 0, 1, false))
        return gs_gguf_integer(file, "clip.ggsmith.exact_gelu", 0, 1, false) ? GS_EXACT_GELU : GS_GELU;
    return gs_gguf_integer(file, "clip.use_silu", 0, 1, false) ? GS_SILU : fallback;
}

static gs_value feed_forward(gs_builder *b, gs_value x, bool is_never_swapped) {
    /* Old files have the two names swapped, which llama.cpp also tells by the shape. */
    const bool is_swapped = !is_never_swapped && gs_weight_length(b, "ffn_down", 0) == b->width;
    const char *up = is_swapped ? "ffn_down" : "ffn_up", *down = is_swapped ? "ffn_up" : "ffn_down";
    const int width = gs_weight_length(b, up, 1);
    const gs_activation activation = gs_tower_activation(b, GS_QUICK_GELU);
    gs_value hidden;
    if (gs_find_weight(b->weights, "ffn_gate")) {
        const gs_linear_weights gate = gs_take_linear(b, "ffn_gate", width, x.width);
        hidden = gs_gated(b, x, gate, gs_take_linear(b, up, width, x.width), activation);
    } else {
        hidden = gs_linear(b, x, up, width, activation);
    }
    return gs_linear(b, hidden, down, b->width, GS_IDENTITY);
}

/* Text models may size their heads freely, but a tower's share out its width. */
static gs_heads read_even_heads(gs_builder *b) {
    const int heads = gs_count(b->settings, "attention.head_count", GS_MAX_HEADS, GS_REQUIRED);
    if (b->width % heads)
        gs_gguf_fail(b->file, "a width of %d over %d heads cannot be run." GS_REMEDY_DAMAGED, b->width, heads);
    return gs_read_heads(b);
}

void gs_vision_encoder(gs_builder *b, gs_value x, gs_encoder_options options) {
    gs_value (*const norm)(gs_builder *, gs_value, const char *) = options.norms_by_rms ? gs_rms_norm : gs_layer_norm;
    /* No layer needs another's keys, so all write to one cache. */
    gs_attention_options attention = {.angles = options.angles,
                                      .neox_rope = !options.has_adjacent_pairs,
                                      .cache = gs_new_cache(b, read_even_heads(b), 0),
                                      .output = "attn_out"};
    if (gs_find_weight(b->weights, "v.pre_ln")) gs_assign(b, x, norm(b, x, "v.pre_ln"));
    while (gs_next_layer(b)) {
        if (b->layer >= options.layers) {
            gs_skip_weights(b->weights, b->weights->prefix);
            continue;
        }
        const bool has_window = options.window_period && (b->layer + 1) % options.window_period;
        attention.mask = has_window ? GS_MASK_IMAGE_WINDOW : GS_MASK_WHOLE_IMAGE;
        gs_add(b, x, gs_attention(b, norm(b, x, "ln1"), attention));
        gs_add(b, x, feed_forward(b, norm(b, x, "ln2"), options.is_never_swapped));
        if (options.after_layer) options.after_layer(b, x);
    }
    if (gs_find_weight(b->weights, "v.post_ln")) gs_assign(b, x, norm(b, x, "v.post_ln"));
}

void gs_siglip(gs_builder *b, gs_projector *projector, gs_value patches, gs_value x) {
    gs_add(b, x, gs_linear(b, patches, "v.patch_embd", b->width, GS_IDENTITY));
    gs_add_learned_positions(b, projector, x, projector->processor.side / projector->processor.patch);
    gs_vision_encoder(b, x, (gs_encoder_options){.layers = b->plan->layer_count});
}

gs_value gs_pooled(gs_builder *b, gs_value features, float scale) {
    const int patches = features.width / b->width;
    const float share = scale / (float)patches;
    const gs_value mean = gs_scaled(b, gs_copy(b, gs_columns(features, 0, b->width)), share);
    for (int i = 1; i < patches; i++)
        gs_add(b, mean, gs_scaled(b, gs_copy(b, gs_columns(features, i * b->width, b->width)), share));
    return mean;
}

gs_value gs_mlp_head(gs_builder *b, gs_projector *projector, gs_value features) {
    (void)projector;
    return gs_sized_linear(b, gs_sized_linear(b, features, "mm.0", GS_EXACT_GELU), "mm.2", GS_IDENTITY);
}
