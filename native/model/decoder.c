/* Decoder-only text models: GGUF metadata in, a plan out. */
#include <float.h>
#include <math.h>
#include <stdio.h>

#include "model/model.h"
#include "model/weights.h"

/* A family is a row: its name in GGUF, then switches for how it differs from Llama. */
typedef struct {
    const char *architecture;
} family;

static const family FAMILIES[] = {
    {"llama"},
};

enum { MAX_LAYERS = 1024, MAX_WIDTH = 1 << 18, MAX_HEADS = 1024 };
enum { STEPS_PER_LAYER = 8, STEPS_OUTSIDE_LAYERS = 6 };
enum { RESIDUAL, NORMED, ANGLES, QKV, ATTENDED, HIDDEN, LOGITS };

typedef struct {
    const family *family;
    gs_gguf *file;
    gs_plan *plan;
    gs_weights weights;
    int width, hidden_width;
    float epsilon;
    bool selected; /* whether steps from here on see only the rows whose logits are wanted */
    char key[96];
} builder;

/* Valid until the next call. */
static const char *key(builder *b, const char *name) {
    snprintf(b->key, sizeof b->key, "%s.%s", b->family->architecture, name);
    return b->key;
}

static int count(builder *b, const char *name, int highest, int fallback) {
    return gs_gguf_integer(b->file, key(b, name), 1, highest, fallback);
}

static void add(builder *b, gs_step step) {
    step.selected = b->selected;
    b->plan->steps[b->plan->step_count++] = step;
}

static void read_attention(builder *b, gs_attention *a) {
    a->layers = count(b, "block_count", MAX_LAYERS, GS_REQUIRED);
    a->heads = count(b, "attention.head_count", MAX_HEADS, GS_REQUIRED);
    a->kv_heads = count(b, "attention.head_count_kv", a->heads, a->heads);
    a->head_size = count(b, "attention.key_length", GS_MAX_HEAD_SIZE, b->width / a->heads);
    int value_size = count(b, "attention.value_length", GS_MAX_HEAD_SIZE, b->width / a->heads);
    int rotated = count(b, "rope.dimension_count", a->head_size, a->head_size);
    if (a->heads % a->kv_heads || !a->head_size || a->head_size > GS_MAX_HEAD_SIZE || value_size != a->head_size ||
        rotated % 2)
        gs_gguf_fail(b->file,
                     "%d heads over %d KV heads, with %d key, %d value and %d rotated dimensions, cannot be "
                     "run." GS_REMEDY_DAMAGED,
                     a->heads, a->kv_heads, a->head_size, value_size, rotated);
    a->rope_pairs = rotated / 2;
    a->scale = gs_gguf_real(b->file, key(b, "attention.scale"), 0, FLT_MAX, 0);
    if (!a->scale) a->scale = 1 / sqrtf((float)GS_MAX(a->head_size, 1));
}

static void refuse_unsupported(builder *b) {
    if (gs_gguf_integer(b->file, key(b, "expert_count"), 0, INT32_MAX, 0))
        gs_gguf_fail(b->file, "mixtures of experts are not supported. Use a dense model.");
    if (gs_gguf_integer(b->file, "split.count", 0, INT32_MAX, 0) > 1)
        gs_gguf_fail(b->file, "one part of a split model. Join the parts with `llama-gguf-split --merge`.");
}

/* How much slower than trained the positions turn. */
static float rope_stretch(builder *b) {
    gs_text scaling = gs_gguf_string(b->file, key(b, "rope.scaling.type"), "linear");
    if (gs_text_is(scaling, "none")) return 1;
    if (!gs_text_is(scaling, "linear"))
        gs_gguf_fail(b->file, "%.*s RoPE scaling is not supported. Use a model with linear, Llama 3 or no scaling.",
                     GS_SHOW(scaling));
    float older = gs_gguf_real(b->file, key(b, "rope.scale_linear"), 0, FLT_MAX, 0);
    float factor = gs_gguf_real(b->file, key(b, "rope.scaling.factor"), 0, FLT_MAX, older);
    return factor ? factor : 1;
}

static void add_angles(builder *b) {
    int pairs = b->plan->attention.rope_pairs;
    float base = gs_gguf_real(b->file, key(b, "rope.freq_base"), FLT_MIN, FLT_MAX, 10000), stretch = rope_stretch(b);
    const float *divisors = gs_take_vector(&b->weights, "rope_freqs", pairs, false);
    float *frequencies = gs_gguf_alloc(b->file, pairs, sizeof(float));
    for (int i = 0; frequencies && i < pairs; i++)
        frequencies[i] = pow(base, -(double)i / pairs) / stretch / (divisors ? divisors[i] : 1);
    add(b,
        (gs_step){GS_STEP_ANGLES, .out = ANGLES, .frequencies = frequencies, .axes = gs_gguf_alloc(b->file, pairs, 1)});
}

static void add_norm(builder *b, const char *name) {
    const float *gain = gs_take_vector(&b->weights, name, b->width, true);
    add(b, (gs_step){GS_STEP_NORM, RESIDUAL, NORMED, .gain = gain, .epsilon = b->epsilon});
}

typedef struct {
    const char *name;
    int rows;
} part;

/* A product into the residual stream adds to it. */
static void add_product(builder *b, gs_step_kind kind, int in, int out, const part parts[GS_MAX_PARTS]) {
    gs_step step = {kind, in, out, .accumulates = out == RESIDUAL};
    for (int i = 0; i < GS_MAX_PARTS && parts[i].name; i++)
        step.parts[step.part_count++] = gs_take_matrix(&b->weights, parts[i].name, parts[i].rows, b->plan->widths[in]);
    add(b, step);
}

#define PARTS(...) ((const part[GS_MAX_PARTS]){__VA_ARGS__})

static void add_layer(builder *b, int layer) {
    const gs_attention *a = &b->plan->attention;
    const int q = a->heads * a->head_size, kv = a->kv_heads * a->head_size;
    snprintf(b->weights.prefix, sizeof b->weights.prefix, "blk.%d.", layer);
    add_norm(b, "attn_norm");
    add_product(b, GS_STEP_MATMUL, NORMED, QKV, PARTS({"attn_q", q}, {"attn_k", kv}, {"attn_v", kv}));
    add(b, (gs_step){GS_STEP_ROPE, ANGLES, QKV, .layer = layer});
    add(b, (gs_step){GS_STEP_ATTENTION, QKV, ATTENDED, .layer = layer});
    if (layer == a->layers - 1) { /* past the last attention, no token affects another */
        b->selected = true;
        add(b, (gs_step){GS_STEP_SELECT, .out = ATTENDED});
        add(b, (gs_step){GS_STEP_SELECT, .out = RESIDUAL});
    }
    add_product(b, GS_STEP_MATMUL, ATTENDED, RESIDUAL, PARTS({"attn_output", b->width}));
    add_norm(b, "ffn_norm");
    add_product(b, GS_STEP_GATED, NORMED, HIDDEN, PARTS({"ffn_gate", b->hidden_width}, {"ffn_up", b->hidden_width}));
    add_product(b, GS_STEP_MATMUL, HIDDEN, RESIDUAL, PARTS({"ffn_down", b->width}));
    b->weights.prefix[0] = 0;
}

static void add_steps(builder *b, int vocab_size) {
    gs_plan *plan = b->plan;
    const gs_attention *a = &plan->attention;
    plan->widths[RESIDUAL] = plan->widths[NORMED] = b->width;
    plan->widths[ANGLES] = 2 * a->rope_pairs;
    plan->widths[QKV] = (a->heads + 2 * a->kv_heads) * a->head_size;
    plan->widths[ATTENDED] = a->heads * a->head_size;
    plan->widths[HIDDEN] = b->hidden_width;
    plan->widths[plan->output = LOGITS] = vocab_size;

    gs_matrix embedding = gs_take_matrix(&b->weights, "token_embd", vocab_size, b->width);
    add(b, (gs_step){GS_STEP_GATHER, .out = RESIDUAL, .parts = {embedding}, .part_count = 1});
    add_angles(b);
    for (int layer = 0; layer < a->layers; layer++) add_layer(b, layer);
    add_norm(b, "output_norm");
    const char *output = gs_gguf_tensor(b->file, "output.weight") ? "output" : "token_embd";
    add_product(b, GS_STEP_MATMUL, NORMED, LOGITS, PARTS({output, vocab_size}));
}

bool gs_load_decoder(gs_model *model) {
    builder b = {.file = &model->file, .plan = &model->plan, .weights = gs_weights_of(&model->file)};
    gs_text architecture = gs_gguf_string(b.file, "general.architecture", NULL);
    for (int i = 0; i < GS_COUNT(FAMILIES); i++)
        if (gs_text_is(architecture, FAMILIES[i].architecture)) b.family = &FAMILIES[i];
    if (!b.family)
        return gs_gguf_fail(b.file, "the architecture \"%.*s\" is not supported. Use a Llama model.",
                            GS_SHOW(architecture));
    refuse_unsupported(&b);
    model->trained_context = count(&b, "context_length", GS_MAX_CONTEXT, GS_REQUIRED);
    b.width = count(&b, "embedding_length", MAX_WIDTH, GS_REQUIRED);
    b.hidden_width = count(&b, "feed_forward_length", MAX_WIDTH, GS_REQUIRED);
    b.epsilon = gs_gguf_real(b.file, key(&b, "attention.layer_norm_rms_epsilon"), 0, 1, GS_REQUIRED);
    read_attention(&b, &b.plan->attention);
    b.plan->steps =
        gs_gguf_alloc(b.file, b.plan->attention.layers * STEPS_PER_LAYER + STEPS_OUTSIDE_LAYERS, sizeof(gs_step));
    if (b.file->failed || !gs_vocab_load(&model->vocab, b.file)) return false;
    add_steps(&b, model->vocab.size);
    return gs_all_weights_taken(&b.weights);
}
