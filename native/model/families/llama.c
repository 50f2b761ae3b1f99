/* Llama 1 to 3, Mistral and Mixtral. */
#include "model/family.h"

static gs_value llama(gs_builder *b) {
    const gs_value x = gs_token_embedding(b, 1);
    const gs_attention_options attention = {.angles = gs_rope_angles(b)};
    while (gs_next_layer(b)) gs_llama_layer(b, x, attention);
    return gs_logits(b, gs_rms_norm(b, x, "output_norm"));
}

const gs_family gs_family_llama = {"llama", llama};
