/* The plans of a vision tower and of its head, made of the steps that text uses. */
#include <math.h>

#include "model/projector.h"

enum { MAX_LAYERS = 256, MAX_WIDTH = 1 << 16, MAX_HEADS = 256, STEPS_PER_LAYER = 8, OTHER_STEPS = 16 };
enum { RESAMPLER_HEAD_SIZE = 128, WINDOW_PIXELS = 112 };
enum { NORMED = GS_WAVES + 1, ANGLES, QKV, ATTENDED, HIDDEN, TOKENS };

typedef struct {
    gs_projector *projector;
    gs_settings *settings;
    gs_weights *weights;
    gs_plan *plan;
    float epsilon;
    bool selected;
} builder;

static void add(builder *b, gs_step step) {
    step.epsilon = b->epsilon;
    step.selected = b->selected;
    b->plan->steps[b->plan->step_count++] = step;
}

static gs_step norm_of(builder *b, int in, int out, const char *name) {
    const int width = b->plan->widths[out] = b->plan->widths[in];
    return (gs_step){GS_STEP_NORM,
                     in,
                     out,
                     .gain = gs_take_vector(b->weights, name, width, true),
                     .shift = gs_take_bias(b->weights, name, width),
                     .centers = !b->projector->kind->norms_by_rms};
}

static gs_matrix matrix_of(builder *b, int in, const char *name, int rows) {
    return gs_take_matrix(b->weights, name, rows, b->plan->widths[in]);
}

/* Converters disagree on the keys for these widths, so the tensors decide. */
static int length_of(builder *b, const char *name, int dimension) {
    const gs_tensor *tensor = gs_find_weight(b->weights, name);
    return tensor ? (int)GS_MIN(GS_MAX(tensor->shape[dimension], 1), MAX_WIDTH) : 1;
}

/* A product into the features adds to them. Any other sets its buffer's width. */
static void add_product(builder *b, int in, int out, const char *name, gs_activation activation) {
    if (out != GS_FEATURES) b->plan->widths[out] = length_of(b, name, 1);
    add(b,
        (gs_step){GS_STEP_MATMUL, in, out, .accumulates = out == GS_FEATURES,
                  .parts = {matrix_of(b, in, name, b->plan->widths[out])}, .part_count = 1, .activation = activation});
}

static void set_attention(builder *b, int width, int heads) {
    const int size = width / GS_MAX(heads, 1), rotates = b->projector->kind->rotates;
    if (size * heads != width || size > GS_MAX_HEAD_SIZE || (rotates && size % 4))
        gs_gguf_fail(b->settings->file, "a width of %d over %d heads cannot be run." GS_REMEDY_DAMAGED, width, heads);
    b->plan->attention = (gs_attention){
        1, heads, heads, size, rotates * size / 2, 1 / sqrtf((float)GS_MAX(size, 1)), .pairs_apart = true};
    b->plan->widths[QKV] = 3 * width;
    b->plan->widths[ATTENDED] = width;
}

/* The first half of the pairs turns with the row, and the second with the column. */
static void add_angles(builder *b) {
    const int half = b->plan->attention.rope_pairs / 2;
    float *frequencies = gs_gguf_alloc(b->settings->file, 2 * half, sizeof(float));
    uint8_t *axes = gs_gguf_alloc(b->settings->file, 2 * half, 1);
    for (int i = 0; i < 2 * half && !b->settings->file->failed; i++)
        frequencies[i] = pow(10000, -(double)(i % half) / half), axes[i] = 1 + i / half;
    b->plan->widths[ANGLES] = 4 * half;
    add(b, (gs_step){GS_STEP_ANGLES, .out = ANGLES, .frequencies = {frequencies}, .axes = axes, .magnitude = 1});
}

static void add_positions(builder *b) {
    gs_projector *p = b->projector;
    p->class_token = gs_take_bare_vector(b->weights, "v.class_embd", p->width);
    if (p->class_token && (p->kind->scheme != GS_ONE_SQUARE || b->plan->steps->parts->bias))
        gs_gguf_fail(&p->file, "has a class token, which this tower cannot have." GS_REMEDY_DAMAGED);
    p->table_side =
        p->processor.queries ? (int)sqrt(length_of(b, "v.position_embd", 1)) : p->processor.side / p->processor.patch;
    const int rows = p->table_side * p->table_side + !!p->class_token;
    add(b, (gs_step){GS_STEP_GATHER, .out = GS_FEATURES, .accumulates = true,
                     .parts = {gs_take_matrices(b->weights, "v.position_embd", 1, rows, p->width)}, .part_count = 1,
                     .scale = 1});
}

static void add_embedding(builder *b) {
    const int columns = b->plan->widths[GS_PATCHES] = 3 * b->projector->processor.patch * b->projector->processor.patch;
    add_product(b, GS_PATCHES, GS_FEATURES, "v.patch_embd", GS_IDENTITY);
    if (b->projector->kind->rotates) { /* a picture counts as two equal frames of a video */
        gs_step second = *b->plan->steps;
        *second.parts = gs_take_bare_matrix(b->weights, "v.patch_embd.weight.1", b->projector->width, columns);
        add(b, second);
        add_angles(b);
    } else add_positions(b);
    if (gs_find_weight(b->weights, "v.pre_ln")) add(b, norm_of(b, GS_FEATURES, GS_FEATURES, "v.pre_ln"));
}

static gs_activation activation_of(gs_gguf *file) {
    if (gs_gguf_integer(file, "clip.use_gelu", 0, 1, false))
        return gs_gguf_integer(file, "clip.ggsmith.exact_gelu", 0, 1, false) ? GS_EXACT_GELU : GS_GELU;
    return gs_gguf_integer(file, "clip.use_silu", 0, 1, false) ? GS_SILU : GS_QUICK_GELU;
}

static void add_feed_forward(builder *b, bool is_first) {
    const bool is_swapped =
        length_of(b, "ffn_down", 0) == b->projector->width; /* as in old files, and as llama.cpp tells */
    const char *up = is_swapped ? "ffn_down" : "ffn_up", *down = is_swapped ? "ffn_up" : "ffn_down";
    if (is_first) b->plan->widths[HIDDEN] = length_of(b, up, 1);
    gs_step step = {GS_STEP_MATMUL, NORMED, HIDDEN, .activation = activation_of(b->settings->file)};
    if (gs_find_weight(b->weights, "ffn_gate"))
        step.kind = GS_STEP_GATED,
        step.parts[step.part_count++] = matrix_of(b, NORMED, "ffn_gate", b->plan->widths[HIDDEN]);
    step.parts[step.part_count++] = matrix_of(b, NORMED, up, b->plan->widths[HIDDEN]);
    add(b, norm_of(b, GS_FEATURES, NORMED, "ln2"));
    add(b, step);
    add_product(b, HIDDEN, GS_FEATURES, down, GS_IDENTITY);
}

static void add_attention(builder *b, gs_sight sight) {
    static const char *const NAMES[] = {"attn_q", "attn_k", "attn_v"};
    add(b, norm_of(b, GS_FEATURES, NORMED, "ln1"));
    gs_step qkv = {GS_STEP_MATMUL, NORMED, QKV, .part_count = 3};
    for (int i = 0; i < 3; i++) qkv.parts[i] = matrix_of(b, NORMED, NAMES[i], b->projector->width);
    add(b, qkv);
    add(b, (gs_step){GS_STEP_ROPE, ANGLES, .out = QKV}); /* no layer needs another's keys, so all share one cache */
    add(b, (gs_step){GS_STEP_ATTENTION, QKV, ATTENDED, .sight = sight});
    add_product(b, ATTENDED, GS_FEATURES, "attn_out", GS_IDENTITY);
}

/* LLaVA reads the tower before its last layer, unless the file says where. */
static int layers_used(builder *b, int stored) {
    if (b->projector->kind->scheme != GS_ONE_SQUARE) return stored;
    const gs_entry *chosen = gs_gguf_array(b->settings->file, "clip.vision.feature_layer", false, false);
    if (!chosen || !chosen->count) return stored - 1;
    const double layer = gs_entry_number(chosen, 0);
    if (chosen->count == 1 && layer >= 0 && layer <= stored) return (int)layer;
    return gs_gguf_fail(b->settings->file,
                        "clip.vision.feature_layer should name one layer. Use a model that reads one.");
}

static void add_layers(builder *b, int stored) {
    const int used = layers_used(b, stored), period = gs_optional_count(b->settings, "n_wa_pattern", MAX_LAYERS + 1);
    const gs_processor_settings *processor = &b->projector->processor;
    b->projector->window =
        period && b->projector->kind->rotates ? GS_MAX(WINDOW_PIXELS / processor->patch / processor->merge, 1) : 0;
    for (int layer = 0; layer < stored; layer++) {
        snprintf(b->weights->prefix, sizeof b->weights->prefix, "v.blk.%d.", layer);
        if (layer >= used) {
            gs_skip_weights(b->weights, b->weights->prefix);
            continue;
        }
        add_attention(b, period && (layer + 1) % period ? GS_SEES_WINDOW : GS_SEES_PICTURE);
        add_feed_forward(b, !layer);
    }
    b->weights->prefix[0] = 0;
    if (gs_find_weight(b->weights, "v.post_ln")) add(b, norm_of(b, GS_FEATURES, GS_FEATURES, "v.post_ln"));
}

static void add_to_qkv(builder *b, int in, const char *name, int third) {
    const int width = b->plan->widths[ATTENDED];
    add(b, (gs_step){GS_STEP_MATMUL, in, QKV, .parts = {matrix_of(b, in, name, width)}, .part_count = 1,
                     .column = third * width});
}

/* Learned queries attend to the patches. Only the keys know where those are. */
static void add_resampler(builder *b) {
    add_product(b, GS_FEATURES, HIDDEN, "resampler.kv", GS_IDENTITY);
    const int width = b->plan->widths[GS_WAVES] = b->plan->widths[HIDDEN];
    set_attention(b, width, width / RESAMPLER_HEAD_SIZE);
    gs_step norm = norm_of(b, HIDDEN, NORMED, "resampler.ln_kv");
    add(b, norm);
    add_to_qkv(b, NORMED, "resampler.attn.v", 2);
    norm.out = GS_WAVES, norm.accumulates = true;
    add(b, norm);
    add_to_qkv(b, GS_WAVES, "resampler.attn.k", 1);
    add(b, (gs_step){GS_STEP_ROPE, ANGLES, .out = QKV});
    b->selected = true;
    add(b, (gs_step){
               GS_STEP_GATHER, .out = HIDDEN, .part_count = 1, .scale = 1,
               .parts = {gs_take_bare_matrix(b->weights, "resampler.query", b->projector->processor.queries, width)}});
    add(b, norm_of(b, HIDDEN, NORMED, "resampler.ln_q"));
    add_to_qkv(b, NORMED, "resampler.attn.q", 0);
    add(b, (gs_step){GS_STEP_ATTENTION, QKV, ATTENDED, .sight = GS_SEES_PICTURE});
    add(b, (gs_step){GS_STEP_MATMUL, ATTENDED, HIDDEN, .parts = {matrix_of(b, ATTENDED, "resampler.attn.out", width)},
                     .part_count = 1});
    add(b, norm_of(b, HIDDEN, NORMED, "resampler.ln_post"));
    add_product(b, NORMED, TOKENS, "resampler.proj", GS_IDENTITY);
    gs_skip_weights(b->weights, "resampler.pos_embed");
}

static void add_head(builder *b) {
    const gs_processor_settings *processor = &b->projector->processor;
    b->plan->widths[GS_FEATURES] = b->projector->width * processor->merge * processor->merge;
    b->plan->output = TOKENS;
    if (processor->scheme == GS_SLICES) add_resampler(b);
    else if (processor->scheme == GS_TILES) add_product(b, GS_FEATURES, TOKENS, "mm.model.fc", GS_IDENTITY);
    else {
        add_product(b, GS_FEATURES, HIDDEN, "mm.0", GS_EXACT_GELU);
        add_product(b, HIDDEN, TOKENS, "mm.2", GS_IDENTITY);
    }
}

void gs_plan_tower(gs_projector *projector, gs_settings *s, gs_weights *weights) {
    builder b = {projector, s, weights, &projector->tower,
                 .epsilon = gs_gguf_real(s->file, gs_key(s, "attention.layer_norm_epsilon"), 0, 1, GS_REQUIRED)};
    const int layers = gs_count(s, "block_count", MAX_LAYERS, GS_REQUIRED);
    projector->width = b.plan->widths[b.plan->output = GS_FEATURES] =
        gs_count(s, "embedding_length", MAX_WIDTH, GS_REQUIRED);
    set_attention(&b, projector->width, gs_count(s, "attention.head_count", MAX_HEADS, GS_REQUIRED));
    projector->tower.steps = gs_gguf_alloc(s->file, layers * STEPS_PER_LAYER + OTHER_STEPS, sizeof(gs_step));
    projector->head.steps = gs_gguf_alloc(s->file, OTHER_STEPS, sizeof(gs_step));
    if (s->file->failed) return;
    add_embedding(&b);
    add_layers(&b, layers);
    b.plan = &projector->head;
    add_head(&b);
}
