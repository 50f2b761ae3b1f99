/* Qwen3, dense or with experts. A dense one may be an embedder or a reranker. */
#include "model/family.h"
#include "model/layers/encoder.h"

static gs_value final_states(gs_builder *b, gs_attention_options attention) {
    const gs_value x = gs_token_embedding(b, 1);
    attention.angles = gs_rope_angles(b);
    attention.qk_norm = true;
    while (gs_next_layer(b)) gs_llama_layer(b, x, attention);
    return gs_rms_norm(b, x, "output_norm");
}

static gs_value qwen3(gs_builder *b) {
    return gs_logits(b, final_states(b, (gs_attention_options){.neox_rope = true}));
}

static gs_value qwen3_embedding(gs_builder *b) {
    if (gs_optional_count(b->settings, "attention.sliding_window", INT32_MAX))
        gs_gguf_fail(b->file, "has a window, which a Qwen3 embedder does not have here. Use a model without one.");
    return final_states(b, gs_whole_text_attention(b, true));
}

const gs_family gs_family_qwen3 = {"qwen3", qwen3, qwen3_embedding};
const gs_family gs_family_qwen3moe = {"qwen3moe", qwen3};
