/* SmolLM3: Llama with no RoPE in every fourth layer. GGUF has no key for that period. */
#include "model/family.h"

static gs_value smollm3(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, 1);
    const gs_attention_options with_rope = {.angles = gs_rope_angles(b)}, without_rope = {0};
    while (gs_next_layer(b)) gs_llama_layer(b, x, b->layer % 4 == 3 ? without_rope : with_rope);
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_smollm3 = {"smollm3", smollm3};
