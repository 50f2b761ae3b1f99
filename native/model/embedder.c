#include "model/embedder.h"

#include <stdio.h>

#include "model/layers/layers.h"
#include "model/model.h"

/* The values of llama.cpp's pooling_type. The three in the middle are ours, plus one. */
enum { POOLING_NONE, POOLING_MEAN, POOLING_CLS, POOLING_LAST, POOLING_RANK };

enum { FIRST_DENSE_NUMBER = 2, MOST_DENSE_LAYERS = 16 };

static const char *const POOLING_NAMES[GS_POOLINGS] = {
    "mean", "cls", "lasttoken", "max", "mean_sqrt_len_tokens", "weightedmean",
};

static const float TORCH_NORM_EPSILON = 1e-5f;
static const gs_product_args TANH = {GS_SOFT_CAP, .cap = 1};

static const struct {
    const char *name;
    gs_product_args args;
} DENSE_ACTIVATIONS[] = {
    {"identity", {GS_IDENTITY}}, {"tanh", {GS_SOFT_CAP, .cap = 1}}, {"gelu", {GS_EXACT_GELU}},
    {"silu", {GS_SILU}},         {"sigmoid", {GS_SIGMOID}},
};

const char *gs_pooling_name(gs_pooling pooling) { return POOLING_NAMES[pooling]; }

static int read_pooling_type(gs_settings *settings) {
    return gs_optional_count(settings, "pooling_type", POOLING_RANK);
}

bool gs_has_pooling(gs_settings *settings) { return read_pooling_type(settings) != POOLING_NONE; }

static const gs_entry *read_strings(gs_builder *b, const char *name) {
    return gs_gguf_array(b->file, gs_key(b->settings, name), true, false);
}

static gs_text read_string(gs_builder *b, const char *name, const char *fallback) {
    return gs_gguf_string(b->file, gs_key(b->settings, name), fallback);
}

static void refuse_name(gs_builder *b, const char *key, gs_text name) {
    gs_gguf_fail(b->file, "its key %s asks for \"%.*s\", which this engine does not have. Use a newer ggsmith.",
                 gs_key(b->settings, key), GS_SHOW(name));
}

static void read_text_keys(gs_builder *b, gs_embedder *e) {
    const gs_model *model = b->model;
    e->max_length = gs_count(b->settings, "ggsmith.max_length", model->trained_context, model->trained_context);
    e->prompt_names = read_strings(b, "ggsmith.prompt_names");
    e->prompts = read_strings(b, "ggsmith.prompts");
    if (!e->prompts != !e->prompt_names || (e->prompts && e->prompts->count != e->prompt_names->count))
        gs_gguf_fail(b->file, "%s should have a text for each name." GS_REMEDY_DAMAGED, b->settings->key);
    e->default_prompt_name = read_string(b, "ggsmith.default_prompt_name", "");
    e->plain_template = read_string(b, "ggsmith.template", "");
    e->prompted_template = read_string(b, "ggsmith.prompted_template", "");
    if (model->purpose == GS_RERANKS && !e->plain_template.length)
        e->plain_template = gs_gguf_string(b->file, "tokenizer.chat_template.rerank", "");
    if (!e->plain_template.length) return;
    for (const gs_token *token = model->vocab.tokens; token < model->vocab.tokens + model->vocab.size; token++)
        if (token->is_added && token->is_control && token->bytes.length)
            e->starts_control_token[(uint8_t)*token->bytes.bytes] = true;
}

/* Ours come before llama.cpp's one. */
static void read_poolings(gs_builder *b, gs_embedder *e, int pooling_type) {
    e->pools_prompt = gs_flag(b->settings, "ggsmith.pools_prompt", true);
    e->poolings[0] = pooling_type - POOLING_MEAN;
    e->pooling_count = 1;
    const gs_entry *names = read_strings(b, "ggsmith.poolings");
    if (!names) return;
    if (!names->count || names->count > GS_POOLINGS) {
        gs_gguf_fail(b->file, "%s should have 1 to %d names." GS_REMEDY_DAMAGED, b->settings->key, GS_POOLINGS);
        return;
    }
    const uint8_t *cursor = names->items;
    for (e->pooling_count = 0; e->pooling_count < (int)names->count; e->pooling_count++) {
        const gs_text name = gs_next_string(&cursor);
        gs_pooling pooling = 0;
        while (pooling < GS_POOLINGS && !gs_text_is(name, POOLING_NAMES[pooling])) pooling++;
        if (pooling == GS_POOLINGS) refuse_name(b, "ggsmith.poolings", name);
        e->poolings[e->pooling_count] = pooling;
    }
}

static int rows_of(const gs_tensor *tensor) { return (int)GS_MIN(GS_MAX(tensor->shape[1], 1), GS_MAX_WIDTH); }

static gs_value dense(gs_builder *b, gs_value x, const char *name, gs_product_args args) {
    const gs_linear_weights weights = gs_take_linear(b, name, rows_of(gs_find_weight(b->weights, name)), x.width);
    args.is_batch_invariant = true;
    return gs_products(b, x, &weights, 1, args);
}

static gs_product_args dense_activation(gs_builder *b, gs_text name) {
    for (int i = 0; i < GS_COUNT(DENSE_ACTIVATIONS); i++)
        if (gs_text_is(name, DENSE_ACTIVATIONS[i].name)) return DENSE_ACTIVATIONS[i].args;
    refuse_name(b, "ggsmith.dense_activations", name);
    return (gs_product_args){GS_IDENTITY};
}

static gs_value dense_norm(gs_builder *b, gs_value x, const char *name) {
    gs_step step = {GS_OP_NORM, .in = {x}, .args.norm = {TORCH_NORM_EPSILON, .centers = true}};
    step.weights[GS_GAIN] = gs_take_vector(b->weights, name, x.width);
    step.weights[GS_SHIFT] = gs_take_bias(b->weights, name, x.width);
    return gs_emit(b, step, x.width);
}

/* llama.cpp names them after their places among EmbeddingGemma's modules, and gives them no activation. */
static gs_value dense_layers(gs_builder *b, gs_value x) {
    const gs_entry *activations = read_strings(b, "ggsmith.dense_activations");
    const uint8_t *cursor = activations ? activations->items : NULL;
    for (size_t i = 0; i < MOST_DENSE_LAYERS; i++) {
        char name[16], key[32];
        snprintf(name, sizeof name, "dense_%zu", FIRST_DENSE_NUMBER + i);
        if (!gs_find_weight(b->weights, name)) break;
        for (int side = 0; side < 2; side++) { /* the tensor shows these */
            snprintf(key, sizeof key, "%s_feat_%s", name, side ? "out" : "in");
            gs_optional_count(b->settings, key, GS_MAX_WIDTH);
        }
        const bool is_named = activations && i < activations->count;
        x = dense(b, x, name, is_named ? dense_activation(b, gs_next_string(&cursor)) : (gs_product_args){GS_IDENTITY});
        snprintf(key, sizeof key, "%s_norm", name);
        if (gs_find_weight(b->weights, key)) x = dense_norm(b, x, key);
    }
    return x;
}

static gs_value vector_head(gs_builder *b, gs_embedder *e, gs_value pooled) {
    gs_skip_weights(b->weights, "cls.");
    const gs_value vector = dense_layers(b, pooled);
    e->vector_width = gs_count(b->settings, "ggsmith.vector_length", vector.width, vector.width);
    e->normalizes = gs_flag(b->settings, "ggsmith.normalizes", true);
    return vector;
}

/* llama.cpp's converter drops it from BERT's rerankers. */
static const char *warning_of_lost_pooler(gs_gguf *file) {
    enum { WARNING_BYTES = 1200 };
    char *warning = gs_gguf_alloc(file, WARNING_BYTES, 1);
    if (warning)
        snprintf(warning, WARNING_BYTES,
                 "%.1024s: lacks the classifier's first layer, cls.weight, so its scores are wrong. Convert the "
                 "checkpoint with `ggsmith convert`.",
                 file->path);
    return warning;
}

/* ModernBERT's has GELU and a norm, where BERT's has tanh. Qwen3's has only the output, with rows for yes and no.
 * A head that is made of sentence-transformers' modules has only dense layers. */
static gs_value score_head(gs_builder *b, gs_embedder *e, gs_value x, bool is_causal) {
    const bool has_norm = gs_find_weight(b->weights, "cls.norm");
    const gs_text activation = read_string(b, "classifier.activation", "");
    if (activation.length && !gs_text_is(activation, has_norm ? "gelu" : "tanh"))
        refuse_name(b, "classifier.activation", activation);
    if (gs_find_weight(b->weights, "cls")) x = dense(b, x, "cls", has_norm ? (gs_product_args){GS_EXACT_GELU} : TANH);
    else if (e->token_types.rows && gs_find_weight(b->weights, "cls.output"))
        b->model->warning = warning_of_lost_pooler(b->file);
    if (has_norm) x = gs_layer_norm(b, x, "cls.norm");
    if (gs_find_weight(b->weights, "cls.output")) x = dense(b, x, "cls.output", (gs_product_args){GS_IDENTITY});
    x = dense_layers(b, x);
    if (x.width != 1 && !(is_causal && x.width == 2))
        gs_gguf_fail(b->file, "gives %d values for a text, where a reranker gives one score. Use a reranker's file.",
                     x.width);
    if (!gs_flag(b->settings, "ggsmith.uses_token_types", true)) e->token_types.rows = GS_MIN(e->token_types.rows, 1);
    e->has_sigmoid = gs_flag(b->settings, "ggsmith.score_has_sigmoid", x.width == 2);
    return x;
}

/* As llama.cpp chooses, where no key says. */
static int ranking_pooling(gs_builder *b, bool is_causal) {
    const int usual = is_causal ? POOLING_LAST : gs_find_weight(b->weights, "cls.norm") ? POOLING_MEAN : POOLING_CLS;
    return gs_count(b->settings, "classifier.pooling_type", POOLING_LAST, usual);
}

static bool has_causal_attention(const gs_plan *plan) {
    for (const gs_step *step = plan->steps; step < plan->steps + plan->step_count; step++)
        if (step->op == GS_OP_ATTENTION) return step->args.attention.mask == GS_MASK_CAUSAL;
    return false;
}

void gs_finish_embedder(gs_builder *b, gs_value states) {
    gs_model *model = b->model;
    gs_embedder *e = &model->embedder;
    gs_skip_weights(b->weights, "output.");
    gs_finish_plan(b, states, "states");
    if (b->file->failed) return;

    /* llama.cpp's converter gives no pooling_type to a checkpoint without sentence-transformers' files. */
    int pooling_type = read_pooling_type(b->settings);
    if (pooling_type == POOLING_NONE)
        pooling_type = gs_find_weight(b->weights, "cls.output") ? POOLING_RANK : POOLING_MEAN;
    const bool ranks = pooling_type == POOLING_RANK, is_causal = has_causal_attention(b->plan);
    model->purpose = ranks ? GS_RERANKS : GS_EMBEDS;
    read_text_keys(b, e);
    read_poolings(b, e, ranks ? ranking_pooling(b, is_causal) : pooling_type);

    gs_builder head = gs_start_plan(&e->head, b->settings, b->weights);
    head.model = model;
    const gs_value pooled = gs_input_value(&head, GS_POOLED, e->pooling_count * model->width);
    if (b->file->failed) return;
    const gs_value result = ranks ? score_head(&head, e, pooled, is_causal) : vector_head(&head, e, pooled);
    e->head_width = result.width;
    if (e->head.step_count) gs_finish_plan(&head, result, "result");
}
