/* A block's key is the mean of its tokens' keys, normed, and turned by the angles of its first token. Each token makes
 * the key of the block that it would end, with convolutions that keep what it needs of the tokens before it. */
#include "model/layers/indexer.h"

#include <stdio.h>

#include "model/layers/recurrent.h"
#include "plan/indexer.h"

enum { MOST_BLOCKS = 1 << 14 }; /* that a token attends to */
enum { CACHE_LINE_FLOATS = 16 };

/* Each column's sum over the latest tokens, with one weight for the first of them and one for the others. */
static gs_value over_block(gs_builder *b, gs_value x, int tokens, float first, float others) {
    float *taps = gs_gguf_alloc(b->file, x.width, tokens * sizeof *taps);
    if (b->file->failed) return x;
    for (int i = 0; i < x.width * tokens; i++) taps[i] = i % tokens ? others : first;
    const gs_weight computed = {GS_F32, 1, x.width, tokens, (const uint8_t *)taps};
    return gs_convolved(b, x, computed, (gs_weight){0}, (gs_convolution_args){GS_IDENTITY, 1});
}

static void norm_and_rotate(gs_builder *b, gs_value heads, int size, const char *gain, gs_value angles) {
    gs_step step = {GS_OP_ROPE, .in = {heads, {0}, angles}};
    step.args.rope = (gs_rope_args){heads.width / size, size, gs_norm_epsilon(b, false), .neox_rope = true};
    step.weights[GS_Q_GAIN] = gs_take_vector(b->weights, gain, size);
    gs_emit_in_place(b, step);
}

static gs_value chosen_blocks(gs_builder *b, gs_value x, gs_value angles, int block_tokens) {
    gs_settings *s = b->settings;
    const int heads = gs_count(s, "attention.indexer.head_count", GS_MAX_HEADS, GS_REQUIRED);
    const int size = gs_count(s, "attention.indexer.key_length", GS_MAX_HEAD_SIZE, GS_REQUIRED);
    const int budget = gs_count(s, "attention.indexer.top_k", MOST_BLOCKS * block_tokens, GS_REQUIRED);
    if (budget % block_tokens || angles.width > size)
        gs_gguf_fail(b->file,
                     "an indexer of %d tokens in blocks of %d, with %d of %d dimensions rotated, cannot be "
                     "run." GS_REMEDY_DAMAGED,
                     budget, block_tokens, angles.width, size);
    gs_linear_weights parts[2];
    parts[0] = gs_take_linear(b, "indexer.q_proj", heads * size, x.width);
    parts[1] = gs_take_linear(b, "indexer.k_proj", size, x.width);
    const gs_value both = gs_products(b, x, parts, 2, (gs_product_args){.is_batch_invariant = true});
    const gs_value queries = gs_columns(both, 0, heads * size);
    const float share = 1.f / (float)block_tokens;
    const gs_value key = over_block(b, gs_columns(both, heads * size, size), block_tokens, share, share);
    norm_and_rotate(b, queries, size, "indexer.q_norm", angles);
    norm_and_rotate(b, key, size, "indexer.k_norm", over_block(b, angles, block_tokens, 1, 0));
    const int page_floats = GS_ROUND_UP(gs_block_keys_in_page(block_tokens) * size, CACHE_LINE_FLOATS);
    const gs_state *keys = gs_new_state(b, (gs_state){GS_FULL_CACHE, .floats = page_floats});
    const gs_step step = {GS_OP_INDEXER, .in = {queries, key}, .state = keys, .args.indexer = {block_tokens}};
    return gs_emit(b, step, budget / block_tokens);
}

gs_attention_options gs_with_indexer(gs_builder *b, gs_value x, gs_attention_options options) {
    static const char *const RATIOS = "attention.compress_ratios";
    if (gs_is_zero_in_layer(b->settings, RATIOS, b->layer)) {
        char prefix[sizeof b->weights->prefix + sizeof "indexer."];
        snprintf(prefix, sizeof prefix, "%sindexer.", b->weights->prefix);
        gs_skip_weights(b->weights, prefix);
        return options;
    }
    options.block_tokens = gs_layer_count(b->settings, RATIOS, b->layer, GS_MAX_TAPS, GS_REQUIRED);
    options.chosen_blocks = chosen_blocks(b, x, options.angles, options.block_tokens);
    return options;
}
