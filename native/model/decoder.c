/* Decoder-only text models: GGUF metadata in, a plan out. */
#include <math.h>

#include "model/families.h"
#include "model/rope.h"

enum { STEPS_PER_LAYER = 11, STEPS_OUTSIDE_LAYERS = 8 };
enum { RESIDUAL, NORMED, ANGLES, WINDOW_ANGLES, QKV, ATTENDED, HIDDEN, BRANCH, SCORES, ROUTES, LOGITS };

typedef struct {
    const gs_family *family;
    gs_model *model;
    gs_plan *plan;
    gs_settings settings;
    gs_weights weights;
    int hidden_width, block;
    float epsilon;
    bool selected; /* whether steps from here on see only the rows whose logits are wanted */
} builder;

static void read_attention(builder *b, gs_attention *a) {
    gs_settings *s = &b->settings;
    a->layers = gs_count(s, "block_count", GS_MAX_LAYERS, GS_REQUIRED);
    a->heads = gs_count(s, "attention.head_count", GS_MAX_HEADS, GS_REQUIRED);
    a->kv_heads = gs_count(s, "attention.head_count_kv", a->heads, a->heads);
    a->head_size = gs_count(s, "attention.key_length", GS_MAX_HEAD_SIZE, b->model->width / a->heads);
    int value_size = gs_count(s, "attention.value_length", GS_MAX_HEAD_SIZE, b->model->width / a->heads);
    int rotated = b->family->learned_positions ? 0 : gs_count(s, "rope.dimension_count", a->head_size, a->head_size);
    if (a->heads % a->kv_heads || !a->head_size || a->head_size > GS_MAX_HEAD_SIZE || value_size != a->head_size ||
        rotated % 2)
        gs_gguf_fail(s->file,
                     "%d heads over %d KV heads, with %d key, %d value and %d rotated dimensions, cannot be "
                     "run." GS_REMEDY_DAMAGED,
                     a->heads, a->kv_heads, a->head_size, value_size, rotated);
    a->rope_pairs = rotated / 2;
    a->pairs_apart = b->family->pairs_apart;
    const int scaled_size = a->layers == b->family->head_width_layers ? b->model->width / a->heads : a->head_size;
    a->scale = gs_positive(s, "attention.scale", 1 / sqrtf((float)GS_MAX(scaled_size, 1)));
}

static void read_sizes(builder *b) {
    gs_settings *s = &b->settings;
    b->model->trained_context = gs_count(s, "context_length", GS_MAX_CONTEXT, GS_REQUIRED);
    b->model->longest_context = b->family->learned_positions ? b->model->trained_context : GS_MAX_CONTEXT;
    b->model->width = gs_count(s, "embedding_length", GS_MAX_WIDTH, GS_REQUIRED);
    b->hidden_width = gs_count(s, "feed_forward_length", GS_MAX_WIDTH, GS_REQUIRED);
    if ((b->plan->experts = gs_optional_count(s, "expert_count", GS_MAX_EXPERTS))) {
        b->plan->experts_used = gs_count(s, "expert_used_count", b->plan->experts, GS_REQUIRED);
        b->hidden_width = gs_count(s, "expert_feed_forward_length", GS_MAX_WIDTH, b->hidden_width);
    }
    const char *epsilon =
        b->family->centers_norms ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon";
    b->epsilon = gs_gguf_real(s->file, gs_key(s, epsilon), 0, 1, GS_REQUIRED);
    read_attention(b, &b->plan->attention);
}

/* The pattern is a flag for each layer, or a period that ends in a layer with no window. */
static int window_of(builder *b, int layer) {
    gs_settings *s = &b->settings;
    const int window = gs_optional_count(s, "attention.sliding_window", INT32_MAX);
    const char *key = gs_key(s, "attention.sliding_window_pattern");
    const gs_entry *flags = gs_gguf_entry(s->file, key);
    if (flags && flags->is_array && flags->type != GS_VALUE_STRING && flags->count > (size_t)layer)
        return gs_entry_number(flags, layer) ? window : 0;
    const int period = gs_gguf_integer(s->file, key, 0, INT32_MAX, b->family->window_period);
    return period && layer % period == period - 1 ? 0 : window;
}

/* A step into the residual stream adds to it, unless it is the first. */
static void add(builder *b, gs_step step) {
    step.selected = b->selected;
    step.accumulates = step.out == RESIDUAL && b->plan->step_count;
    step.epsilon = b->epsilon;
    step.block = b->block;
    b->plan->steps[b->plan->step_count++] = step;
}

static void add_norm(builder *b, int in, int out, const char *name) {
    add(b, (gs_step){GS_STEP_NORM, in, out, .gain = gs_take_vector(&b->weights, name, b->model->width, true),
                     .shift = gs_take_bias(&b->weights, name, b->model->width), .centers = b->family->centers_norms});
}

typedef struct {
    const char *name;
    int rows;
} part;

static gs_step product_of(builder *b, gs_step_kind kind, int in, int out, const part parts[GS_MAX_MATRICES]) {
    gs_step step = {kind, in, out, .part_count = 0};
    for (int i = 0; i < GS_MAX_MATRICES && parts[i].name; i++)
        step.parts[step.part_count++] = gs_take_matrix(&b->weights, parts[i].name, parts[i].rows, b->plan->widths[in]);
    return step;
}

#define PARTS(...) ((const part[GS_MAX_MATRICES]){__VA_ARGS__})

static void end_branch(builder *b, int in, const char *matrix, const char *norm) {
    add(b, product_of(b, GS_STEP_MATMUL, in, b->family->norms_branches ? BRANCH : RESIDUAL,
                      PARTS({matrix, b->model->width})));
    if (b->family->norms_branches) add_norm(b, BRANCH, RESIDUAL, norm);
}

static void add_attention(builder *b, int layer) {
    const gs_attention *a = &b->plan->attention;
    const int q = a->heads * a->head_size, kv = a->kv_heads * a->head_size, window = window_of(b, layer);
    add_norm(b, RESIDUAL, NORMED, "attn_norm");
    add(b, product_of(b, GS_STEP_MATMUL, NORMED, QKV,
                      gs_find_weight(&b->weights, "attn_qkv") ? PARTS({"attn_qkv", q + 2 * kv})
                                                              : PARTS({"attn_q", q}, {"attn_k", kv}, {"attn_v", kv})));
    gs_step rope = {GS_STEP_ROPE, window && b->family->windows_own_rope ? WINDOW_ANGLES : ANGLES, QKV, .layer = layer};
    if (b->family->norms_heads) {
        rope.q_gain = gs_take_vector(&b->weights, "attn_q_norm", a->head_size, true);
        rope.k_gain = gs_take_vector(&b->weights, "attn_k_norm", a->head_size, true);
    }
    add(b, rope);
    add(b, (gs_step){GS_STEP_ATTENTION, QKV, ATTENDED, .layer = layer, .window = window});
    if (layer == a->layers - 1) { /* past the last attention, no token affects another */
        b->selected = true;
        add(b, (gs_step){GS_STEP_SELECT, .out = ATTENDED});
        add(b, (gs_step){GS_STEP_SELECT, .out = RESIDUAL});
    }
    end_branch(b, ATTENDED, "attn_output", "post_attention_norm");
}

static void add_experts(builder *b, gs_activation activation) {
    const int count = b->plan->experts;
    add(b, product_of(b, GS_STEP_MATMUL, NORMED, SCORES, PARTS({"ffn_gate_inp", count})));
    add(b, (gs_step){GS_STEP_ROUTE, SCORES, .out = ROUTES});
    gs_step step = {GS_STEP_EXPERTS, NORMED, RESIDUAL, .part_count = 3, .activation = activation, .routes = ROUTES};
    step.parts[0] = gs_take_matrices(&b->weights, "ffn_gate_exps", count, b->hidden_width, b->model->width);
    step.parts[1] = gs_take_matrices(&b->weights, "ffn_up_exps", count, b->hidden_width, b->model->width);
    step.parts[2] = gs_take_matrices(&b->weights, "ffn_down_exps", count, b->model->width, b->hidden_width);
    add(b, step);
}

static gs_step up_product(builder *b) {
    const int rows = b->hidden_width;
    if (b->family->gate == GS_NO_GATE) return product_of(b, GS_STEP_MATMUL, NORMED, HIDDEN, PARTS({"ffn_up", rows}));
    if (b->family->gate == GS_GATE_APART)
        return product_of(b, GS_STEP_GATED, NORMED, HIDDEN, PARTS({"ffn_gate", rows}, {"ffn_up", rows}));
    gs_matrix gate = gs_take_matrices(&b->weights, "ffn_up", 1, 2 * rows, b->model->width);
    gate.rows = rows;
    gs_matrix up = gate;
    if (!b->settings.file->failed) up.data += rows * gs_row_bytes(&gate);
    return (gs_step){GS_STEP_GATED, NORMED, HIDDEN, .parts = {gate, up}, .part_count = 2};
}

static void add_feed_forward(builder *b) {
    const gs_activation activation = b->family->uses_gelu ? GS_GELU : GS_SILU;
    add_norm(b, RESIDUAL, NORMED, "ffn_norm");
    if (b->plan->experts) {
        add_experts(b, activation);
        return;
    }
    gs_step up = up_product(b);
    up.activation = activation;
    add(b, up);
    end_branch(b, HIDDEN, "ffn_down", "post_ffw_norm");
}

static void add_gather(builder *b, const char *name, int rows, float scale, bool by_position) {
    add(b, (gs_step){GS_STEP_GATHER, .out = RESIDUAL,
                     .parts = {gs_take_matrices(&b->weights, name, 1, rows, b->model->width)}, .part_count = 1,
                     .scale = scale, .by_position = by_position});
}

static void add_angles(builder *b, int out, gs_step step) {
    step.out = out;
    if ((b->model->has_sections = b->family->has_sections)) gs_share_out_axes(b->model, &b->settings, &step);
    add(b, step);
}

static void set_widths(builder *b) {
    int *widths = b->plan->widths;
    const gs_attention *a = &b->plan->attention;
    widths[RESIDUAL] = widths[NORMED] = widths[BRANCH] = b->model->width;
    widths[ANGLES] = widths[WINDOW_ANGLES] = 2 * a->rope_pairs;
    widths[QKV] = (a->heads + 2 * a->kv_heads) * a->head_size;
    widths[ATTENDED] = a->heads * a->head_size;
    widths[HIDDEN] = b->hidden_width;
    widths[SCORES] = b->plan->experts;
    widths[ROUTES] = 2 * b->plan->experts_used;
    widths[b->plan->output = LOGITS] = b->model->vocab.size;
}

static void add_steps(builder *b) {
    const int vocab_size = b->model->vocab.size;
    add_gather(b, "token_embd", vocab_size, b->family->scales_embedding ? sqrtf((float)b->model->width) : 1, false);
    if (b->family->learned_positions) add_gather(b, "position_embd", b->model->trained_context, 1, true);
    else add_angles(b, ANGLES, gs_scaled_angles(b->model, &b->settings, &b->weights));
    if (b->family->windows_own_rope)
        add_angles(b, WINDOW_ANGLES, gs_plain_angles(b->model, gs_positive(&b->settings, "rope.freq_base_swa", 10000)));
    for (int layer = 0; layer < b->plan->attention.layers; layer++) {
        snprintf(b->weights.prefix, sizeof b->weights.prefix, "blk.%d.", layer);
        b->block = layer + 1;
        add_attention(b, layer);
        add_feed_forward(b);
    }
    b->weights.prefix[0] = 0, b->block = 0;
    add_norm(b, RESIDUAL, NORMED, "output_norm");
    const char *output = gs_find_weight(&b->weights, "output") ? "output" : "token_embd";
    gs_step logits = product_of(b, GS_STEP_MATMUL, NORMED, LOGITS, PARTS({output, vocab_size}));
    if ((logits.scale = gs_positive(&b->settings, "final_logit_softcapping", 0))) logits.activation = GS_SOFT_CAP;
    add(b, logits);
}

bool gs_load_decoder(gs_model *model) {
    gs_gguf *file = &model->file;
    builder b = {.model = model, .plan = &model->plan, .weights = gs_weights_of(file)};
    gs_text architecture = gs_gguf_string(file, "general.architecture", NULL);
    for (int i = 0; i < GS_COUNT(GS_FAMILIES); i++)
        if (gs_text_is(architecture, GS_FAMILIES[i].architecture)) b.family = &GS_FAMILIES[i];
    if (gs_text_is(architecture, "clip"))
        return gs_gguf_fail(file, "is a projector. Give the text model here, and this file with --mmproj.");
    if (!b.family)
        return gs_gguf_fail(file,
                            "the architecture \"%.*s\" is not supported. Use a model that `ggsmith convert` takes.",
                            GS_SHOW(architecture));
    b.settings = (gs_settings){.file = file, .architecture = b.family->architecture};
    read_sizes(&b);
    b.plan->steps =
        gs_gguf_alloc(file, b.plan->attention.layers * STEPS_PER_LAYER + STEPS_OUTSIDE_LAYERS, sizeof(gs_step));
    if (file->failed || !gs_vocab_load(&model->vocab, file)) return false;
    set_widths(&b);
    add_steps(&b);
    return gs_all_weights_taken(&b.weights);
}
