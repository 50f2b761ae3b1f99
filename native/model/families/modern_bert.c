/* ModernBERT. Most layers have a window on both sides, with RoPE of their own. */
#include "model/family.h"
#include "model/layers/encoder.h"

enum { WINDOW_PERIOD = 3 };

/* Unlike in other families, a period starts with its layer that has no window. */
static int window_of_layer(gs_builder *b) {
    const char *key = gs_key(b->settings, "attention.sliding_window_pattern");
    const gs_entry *pattern = gs_gguf_entry(b->file, key);
    if (pattern && pattern->is_array) return gs_window(b, 0);
    const int period = gs_gguf_integer(b->file, key, 0, INT32_MAX, WINDOW_PERIOD);
    const int window = gs_optional_count(b->settings, "attention.sliding_window", INT32_MAX);
    return period && b->layer % period == 0 ? 0 : window;
}

static gs_value modern_bert(gs_builder *b) {
    const gs_value x = gs_layer_norm(b, gs_typed_token_embedding(b), "token_embd_norm");
    const gs_value full_angles = gs_rope_angles(b);
    const gs_value window_angles = gs_unscaled_rope_angles(b, gs_positive(b->settings, "rope.freq_base_swa", 10000));
    const gs_activation activation = gs_encoder_activation(b);
    gs_attention_options attention = gs_whole_text_attention(b, false);
    while (gs_next_layer(b)) {
        const int window = window_of_layer(b);
        attention.mask = gs_two_sided_mask(b, window);
        attention.angles = window ? window_angles : full_angles;
        const bool has_norm =
            b->layer || gs_find_weight(b->weights, "attn_norm"); /* the embedding's serves the first */
        gs_add(b, x, gs_attention(b, has_norm ? gs_layer_norm(b, x, "attn_norm") : x, attention));
        gs_add(b, x, gs_dense_feed_forward(b, gs_layer_norm(b, x, "ffn_norm"), activation, GS_GATE_ABOVE_UP));
    }
    return gs_layer_norm(b, x, "output_norm");
}

const gs_family gs_family_modern_bert = {"modern-bert", .states = modern_bert};
