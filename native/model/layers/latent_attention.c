/* A token's keys and values are all linear in one latent vector, but for a rotated end that the heads' keys share.
 *
 * So the cache holds only [latent, rotated], as one KV head. Each head's Q is taken to the latent space by attn_k_b,
 * and its result back by attn_v_b. Older files have the two as one attn_kv_b, whose blocks run the wrong way for that.
 * They get a cache of whole keys and values. */
#include "model/layers/latent_attention.h"

#include <math.h>

#define LATENT_EPSILON 1e-6f /* transformers' own, whatever the model's other norms have */

typedef struct {
    int heads, latent;
    int plain, rotated, value; /* in a head: the two parts of a key, and a value */
    bool is_compressed;
} shape;

static shape read_shape(gs_builder *b, gs_value angles) {
    gs_settings *s = b->settings;
    const gs_heads h = gs_read_heads(b);
    const int key_size = gs_optional_count(s, "attention.key_length_mla", GS_MAX_KEY_SIZE);
    const shape own = {
        .heads = h.heads,
        .latent = gs_count(s, "attention.kv_lora_rank", GS_MAX_HEAD_SIZE, GS_REQUIRED),
        .plain = (key_size ? key_size : h.key_size) - angles.width,
        .rotated = angles.width,
        .value = gs_count(s, "attention.value_length_mla", GS_MAX_HEAD_SIZE, h.value_size),
        .is_compressed = key_size > 0,
    };
    if (own.plain < 1 || own.latent + own.rotated > GS_MAX_KEY_SIZE)
        gs_gguf_fail(b->file, "latent attention with %d rotated dimensions cannot be run." GS_REMEDY_DAMAGED,
                     own.rotated);
    return own;
}

static void norm_in_place(gs_builder *b, gs_value x, const char *name) {
    gs_assign(b, x, gs_norm_with(b, x, name, (gs_norm_args){LATENT_EPSILON}));
}

/* Turns the end of each head. With a cache, the heads are its keys, and go there. */
static void rotate(gs_builder *b, gs_value x, int size, gs_value angles, const gs_state *cache, gs_value values) {
    const gs_rope_args args = {cache ? 0 : x.width / size, size, .unrotated = size - angles.width};
    gs_emit_in_place(b, (gs_step){GS_OP_ROPE, .in = {x, values, angles}, .state = cache, .args.rope = args});
}

static gs_value attend(gs_builder *b, gs_value q, const gs_state *cache, shape s, float score_factor) {
    const gs_attention_args args = {s.heads, score_factor / sqrtf((float)(s.plain + s.rotated))};
    const gs_step step = {GS_OP_ATTENTION, .in = {q}, .state = cache, .args.attention = args};
    return gs_emit(b, step, s.heads * (s.is_compressed ? s.latent : s.value));
}

static gs_value by_head(gs_builder *b, gs_value x, const char *name, int heads, int rows) {
    const gs_weight stack = gs_take_stack(b->weights, name, heads, rows, x.width / heads);
    return gs_emit(b, (gs_step){GS_OP_MATMUL, .in = {x}, .weights = {stack}}, heads * rows);
}

static gs_value in_latent_space(gs_builder *b, gs_value q, gs_value kv, gs_value angles, shape s, float score_factor) {
    const int size = s.plain + s.rotated;
    const gs_state *cache = gs_new_state(b, (gs_state){GS_FULL_CACHE, 1, {kv.width, s.latent}, .has_only_keys = true});
    rotate(b, kv, kv.width, angles, cache, (gs_value){0});
    const gs_value plain = gs_joined(b, q, (gs_value){0}, s.heads, (gs_join_args){s.plain, size});
    const gs_value latent = by_head(b, plain, "attn_k_b", s.heads, s.latent);
    const gs_value ends = gs_columns(q, s.plain, q.width - s.plain);
    const gs_value whole = gs_joined(b, latent, ends, s.heads, (gs_join_args){s.latent, s.latent, s.rotated, size});
    return by_head(b, attend(b, whole, cache, s, score_factor), "attn_v_b", s.heads, s.value);
}

static gs_value with_whole_keys(gs_builder *b, gs_value q, gs_value kv, gs_value angles, shape s, float score_factor) {
    const int size = s.plain + s.rotated, step = s.plain + s.value;
    const gs_value both = gs_linear(b, gs_columns(kv, 0, s.latent), "attn_kv_b", s.heads * step, GS_IDENTITY);
    const gs_value end = gs_columns(kv, s.latent, s.rotated),
                   first_value = gs_columns(both, s.plain, both.width - s.plain);
    const gs_value keys = gs_joined(b, both, end, s.heads, (gs_join_args){s.plain, step, s.rotated, 0});
    const gs_value values = gs_joined(b, first_value, (gs_value){0}, s.heads, (gs_join_args){s.value, step});
    const gs_state *cache = gs_new_cache(b, (gs_heads){s.heads, s.heads, size, s.value}, 0);
    rotate(b, keys, size, angles, cache, values);
    return attend(b, q, cache, s, score_factor);
}

gs_value gs_latent_attention(gs_builder *b, gs_value x, gs_value angles, float score_factor) {
    const shape s = read_shape(b, angles);
    if (b->file->failed) return x;
    const int q_rank = gs_optional_count(b->settings, "attention.q_lora_rank", GS_MAX_WIDTH);
    const int q_width = s.heads * (s.plain + s.rotated), first_width = q_rank ? q_rank : q_width;
    gs_linear_weights parts[2];
    parts[0] = gs_take_linear(b, q_rank ? "attn_q_a" : "attn_q", first_width, x.width);
    parts[1] = gs_take_linear(b, "attn_kv_a_mqa", s.latent + s.rotated, x.width);
    const gs_value both = gs_products(b, x, parts, 2, (gs_product_args){GS_IDENTITY});
    const gs_value kv = gs_columns(both, first_width, s.latent + s.rotated);
    gs_value q = gs_columns(both, 0, first_width);
    norm_in_place(b, gs_columns(kv, 0, s.latent), "attn_kv_a_norm");
    if (q_rank) {
        norm_in_place(b, q, "attn_q_a_norm");
        q = gs_linear(b, q, "attn_q_b", q_width, GS_IDENTITY);
    }
    rotate(b, q, s.plain + s.rotated, angles, NULL, (gs_value){0});
    const gs_value attended = s.is_compressed ? in_latent_space(b, q, kv, angles, s, score_factor)
                                              : with_whole_keys(b, q, kv, angles, s, score_factor);
    return gs_linear(b, attended, "attn_output", b->width, GS_IDENTITY);
}
