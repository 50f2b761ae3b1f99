/* Gemma 4: one view of any shape, through layers like its text model's, with the mean of a square of patches for each
 * token. The unified model has no layers, and one large patch for each token. */
#include <math.h>
#include <stdio.h>

#include "model/layers/vision.h"

enum { USUAL_TOKENS = 280, USUAL_ROPE_BASE = 100, E2B_WIDTH = 1536, E4B_WIDTH = 2560, NAME_BYTES = 64 };

static const char PROJECTION[] = "mm.input_projection", POSITIONS[] = "v.position_embd";

static void read_processor(gs_settings *s, gs_processor_settings *p) {
    gs_gguf *file = s->file;
    const gs_tensor *positions = gs_gguf_tensor(file, "v.position_embd.weight");
    const gs_tensor *projection = gs_gguf_tensor(file, "mm.input_projection.weight");
    p->scheme = GS_BUDGETED;
    p->merge = gs_count(s, "projector.scale_factor", GS_MAX_POOLING, 3);
    p->most_patches = positions ? (int)GS_MIN(GS_MAX(positions->shape[1], 1), GS_MAX_CONTEXT) : 1;
    p->most_tokens = gs_gguf_integer(file, "clip.ggsmith.most_tokens", 1, GS_MAX_BUDGET, USUAL_TOKENS);
    p->token_id = gs_gguf_integer(file, "clip.ggsmith.token_id", 0, INT32_MAX, 0);
    /* llama.cpp has no key for it, and tells the two causal models by their widths. */
    const bool is_small = projection && (projection->shape[1] == E2B_WIDTH || projection->shape[1] == E4B_WIDTH);
    p->longest_span = gs_gguf_integer(file, "clip.ggsmith.causal", 0, 1, is_small) ? 0 : p->most_tokens;
}

static void read_unified_processor(gs_settings *s, gs_processor_settings *p) {
    read_processor(s, p);
    p->patch *= p->merge;
    p->merge = 1;
    /* Files have these even without layers. */
    gs_gguf_read(s->file, gs_key(s, "attention.head_count"));
    gs_gguf_read(s->file, "clip.use_gelu");
}

/* The table has the columns' rows first, and then the rows'. */
static void add_positions(gs_builder *b, const gs_projector *projector, gs_value x) {
    const int length = projector->processor.most_patches;
    gs_weight tables = gs_take_stack(b->weights, POSITIONS, 2, length, b->width);
    tables.count = 1;
    gs_add(b, x, gs_table_rows(b, gs_weight_rows(tables, 0, length)));
    const gs_step by_row = {GS_OP_GATHER, .weights = {gs_weight_rows(tables, length, length)},
                            .args.gather = {.by_position = true, .table_scale = 1}};
    gs_add(b, x, gs_emit(b, by_row, b->width));
}

/* (x - offset) * gain. */
static gs_value standardized(gs_builder *b, gs_value x, gs_weight offset, gs_weight gain) {
    const gs_step step = {GS_OP_CLAMP, .in = {x}, .weights = {offset, gain}, .args.clamp = {-INFINITY, INFINITY}};
    return gs_emit(b, step, x.width);
}

static gs_weight repeated(gs_builder *b, float value, int length) {
    float *values = gs_gguf_alloc(b->file, length, sizeof(float));
    if (b->file->failed) return (gs_weight){0};
    for (int i = 0; i < length; i++) values[i] = value;
    return gs_computed_vector(values, length);
}

static float take_bound(gs_builder *b, const char *matrix, const char *side, const char *end, float absent) {
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%s.%s_%s", matrix, side, end);
    const gs_weight bound = gs_take_bare_vector(b->weights, name, 1);
    return bound.rows ? *gs_floats_of(&bound) : absent;
}

/* The small models were trained with each product's input and output held between bounds. */
static gs_clamp_args take_bounds(gs_builder *b, const char *matrix, const char *side) {
    const gs_clamp_args bounds = {take_bound(b, matrix, side, "min", -INFINITY),
                                  take_bound(b, matrix, side, "max", INFINITY)};
    if (!(bounds.lowest <= bounds.highest))
        gs_gguf_fail(b->file, "tensor %s%s.%s_min is not below its maximum." GS_REMEDY_DAMAGED, b->weights->prefix,
                     matrix, side);
    return bounds;
}

static bool is_bounded(gs_clamp_args bounds) { return bounds.lowest > -FLT_MAX || bounds.highest < FLT_MAX; }

static gs_value clamped(gs_builder *b, gs_value x, gs_clamp_args bounds) {
    return is_bounded(bounds) ? gs_emit(b, (gs_step){GS_OP_CLAMP, .in = {x}, .args.clamp = bounds}, x.width) : x;
}

/* A value that later steps fill. It has no name, so it is working memory. */
static gs_value room_for(gs_builder *b, int width) { return gs_input_value(b, NULL, width); }

/* `y` is written, and is a value of its own or some columns of one. */
static void clamped_linear_into(gs_builder *b, gs_value y, gs_value x, const char *name) {
    gs_assign(b, y, gs_linear(b, clamped(b, x, take_bounds(b, name, "input")), name, y.width, GS_IDENTITY));
    const gs_clamp_args bounds = take_bounds(b, name, "output");
    if (is_bounded(bounds)) gs_emit_in_place(b, (gs_step){GS_OP_CLAMP, .in = {y}, .args.clamp = bounds});
}

static gs_value clamped_linear(gs_builder *b, gs_value x, const char *name, int rows) {
    const gs_value y = room_for(b, rows);
    clamped_linear_into(b, y, x, name);
    return y;
}

/* Each half of a head has a RoPE of its own: the first by the patch's column, and the second by its row. */
typedef struct {
    gs_value by_column, by_row;
} axial_angles;

/* Norms the heads, if there is a gain, and turns the first half of each. */
static void rotate(gs_builder *b, gs_value heads, int size, gs_weight gain, gs_value angles) {
    const gs_rope_args args = {heads.width / size, size, gs_norm_epsilon(b, false), .neox_rope = true};
    gs_emit_in_place(b, (gs_step){GS_OP_ROPE, .in = {heads, {0}, angles}, .weights = {gain}, .args.rope = args});
}

static gs_value attention(gs_builder *b, gs_value x, gs_heads h, axial_angles angles, const gs_state *cache) {
    const int size = h.key_size, q_width = h.heads * size, kv_width = h.kv_heads * size;
    const gs_value qkv = room_for(b, q_width + 2 * kv_width), qk = gs_columns(qkv, 0, q_width + kv_width);
    const gs_value q = gs_columns(qkv, 0, q_width), k = gs_columns(qkv, q_width, kv_width);
    const gs_value v = gs_columns(qkv, qk.width, kv_width);
    clamped_linear_into(b, q, x, "attn_q");
    clamped_linear_into(b, k, x, "attn_k");
    clamped_linear_into(b, v, x, "attn_v");
    rotate(b, q, size, gs_take_vector(b->weights, "attn_q_norm", size), angles.by_column);
    rotate(b, k, size, gs_take_vector(b->weights, "attn_k_norm", size), angles.by_column);
    /* Half a head further on, the second halves are the first. The view ends inside V, which it leaves as it is. */
    rotate(b, gs_columns(qkv, size / 2, qk.width), size, (gs_weight){0}, angles.by_row);
    gs_assign(b, v, gs_rms_norm_with(b, v, (gs_weight){0}, size));
    gs_emit_in_place(b, (gs_step){GS_OP_ROPE, .in = {qk, v}, .state = cache, .args.rope = {h.heads, size}});
    const gs_step attend = {GS_OP_ATTENTION, .in = {q}, .state = cache,
                            .args.attention = {h.heads, .score_scale = 1, GS_MASK_WHOLE_IMAGE}};
    return clamped_linear(b, gs_emit(b, attend, q_width), "attn_out", b->width);
}

static gs_value feed_forward(gs_builder *b, gs_value x) {
    const int width = gs_weight_length(b, "ffn_up", 1);
    const gs_value gate = clamped_linear(b, x, "ffn_gate", width), up = clamped_linear(b, x, "ffn_up", width);
    gs_assign(b, up, gs_multiplied(b, up, gate, gs_tower_activation(b, GS_GELU)));
    return clamped_linear(b, up, "ffn_down", b->width);
}

static void encode(gs_builder *b, gs_projector *projector, gs_value patches, gs_value x) {
    const gs_value centered = standardized(b, patches, repeated(b, 0.5f, patches.width), repeated(b, 2, patches.width));
    gs_add(b, x, gs_linear(b, centered, "v.patch_embd", b->width, GS_IDENTITY));
    add_positions(b, projector, x);
    const gs_heads h = gs_read_heads(b);
    const gs_value by_column = gs_patch_angles(b, USUAL_ROPE_BASE, &(gs_patch_axis){GS_BY_COLUMN}, 1);
    const gs_value by_row = gs_patch_angles(b, USUAL_ROPE_BASE, &(gs_patch_axis){GS_BY_ROW}, 1);
    const gs_state *cache = gs_new_cache(b, h, 0); /* no layer needs another's keys */
    while (gs_next_layer(b)) {
        const gs_value attended = attention(b, gs_rms_norm(b, x, "ln1"), h, (axial_angles){by_column, by_row}, cache);
        gs_add(b, x, gs_rms_norm(b, attended, "attn_post_norm"));
        gs_add(b, x, gs_rms_norm(b, feed_forward(b, gs_rms_norm(b, x, "ln2")), "ffn_post_norm"));
    }
}

static gs_value embedded(gs_builder *b, gs_value x) {
    gs_skip_weights(b->weights, "a."); /* other converters put the audio tower in the same file */
    gs_skip_weights(b->weights, "mm.a.");
    return gs_sized_linear(b, gs_rms_norm_with(b, x, (gs_weight){0}, 0), PROJECTION, GS_IDENTITY);
}

static gs_value project(gs_builder *b, gs_projector *projector, gs_value features) {
    (void)projector;
    const gs_value x = gs_pooled(b, features, sqrtf((float)b->width));
    const gs_weight offset = gs_take_bare_vector(b->weights, "v.std_bias", b->width);
    const gs_weight gain = gs_take_bare_vector(b->weights, "v.std_scale", b->width);
    if (offset.rows != gain.rows)
        gs_gguf_fail(b->file, "has only one of the tensors v.std_bias and v.std_scale." GS_REMEDY_DAMAGED);
    return embedded(b, offset.rows ? standardized(b, x, offset, gain) : x);
}

/* These keep torch's epsilon, whatever the config's is. */
static gs_value patch_norm(gs_builder *b, gs_value x, const char *name) {
    return gs_norm_with(b, x, name, (gs_norm_args){1e-5f, .centers = true});
}

static void encode_unified(gs_builder *b, gs_projector *projector, gs_value patches, gs_value x) {
    const gs_value dense =
        gs_linear(b, patch_norm(b, patches, "v.patch_norm.1"), "v.patch_embd", b->width, GS_IDENTITY);
    gs_add(b, x, patch_norm(b, dense, "v.patch_norm.2"));
    add_positions(b, projector, x);
    gs_assign(b, x, patch_norm(b, x, "v.patch_norm.3"));
}

static gs_value project_unified(gs_builder *b, gs_projector *projector, gs_value features) {
    (void)projector;
    return embedded(b, features);
}

const gs_tower gs_tower_gemma4 = {
    .name = "gemma4v",
    .token = "<|image>",
    .read_processor = read_processor,
    .encode = encode,
    .project = project,
};

const gs_tower gs_tower_gemma4_unified = {
    .name = "gemma4uv",
    .token = "<|image>",
    .read_processor = read_unified_processor,
    .encode = encode_unified,
    .project = project_unified,
};
