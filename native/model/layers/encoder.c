#include "model/layers/encoder.h"

#include "model/model.h"

enum { MOST_TOKEN_TYPES = 256 };

gs_attention_options gs_whole_text_attention(gs_builder *b, bool may_be_causal) {
    const bool is_causal = gs_flag(b->settings, "attention.causal", may_be_causal);
    if (is_causal && !may_be_causal)
        gs_gguf_fail(b->file,
                     "its key %s is true, which this architecture does not have here. Run the file in the engine that "
                     "it was made for.",
                     b->settings->key);
    return (gs_attention_options){.neox_rope = true,
                                  .mask = is_causal ? GS_MASK_CAUSAL : GS_MASK_WHOLE_IMAGE,
                                  .cache = gs_new_cache(b, gs_read_heads(b), 0)};
}

gs_mask gs_two_sided_mask(gs_builder *b, int window) {
    if (!window) return GS_MASK_WHOLE_IMAGE;
    b->model->embedder.window_radius = GS_MIN(window / 2, GS_MAX_CONTEXT);
    return GS_MASK_IMAGE_WINDOW;
}

gs_value gs_typed_token_embedding(gs_builder *b) {
    const gs_weight tokens = gs_take_matrix(b->weights, "token_embd", b->model->vocab.size, b->width);
    const gs_tensor *types = gs_find_weight(b->weights, "token_types");
    if (!types) return gs_table_rows(b, tokens);
    b->model->embedder.token_types =
        gs_take_matrix(b->weights, "token_types", (int)GS_MIN(GS_MAX(types->shape[1], 1), MOST_TOKEN_TYPES), b->width);
    const gs_value x = gs_input_value(b, GS_TYPE_ROWS, b->width);
    gs_add(b, x, gs_table_rows(b, tokens));
    return x;
}

gs_activation gs_encoder_activation(gs_builder *b) {
    const gs_text name = gs_gguf_string(b->file, gs_key(b->settings, "hidden_activation"), "gelu");
    if (gs_text_is(name, "silu") || gs_text_is(name, "swish") || gs_text_is(name, "swiglu")) return GS_SILU;
    return gs_text_is(name, "gelu") ? GS_EXACT_GELU : GS_GELU; /* gs_feed_forward refuses a name that is not GELU's */
}
