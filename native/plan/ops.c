#include "plan/ops.h"

#define NAME_OF(NAME) #NAME,
static const char *const ACTIVATIONS[] = {GS_EACH_ACTIVATION(NAME_OF)};
static const char *const MASKS[] = {GS_EACH_MASK(NAME_OF)};

#define FLAG(op, field) {#field, GS_ARG_FLAG, offsetof(gs_args, op.field)}
#define INTEGER(op, field) {#field, GS_ARG_INTEGER, offsetof(gs_args, op.field)}
#define REAL(op, field) {#field, GS_ARG_REAL, offsetof(gs_args, op.field)}
#define CHOICE(op, field, names) {#field, GS_ARG_CHOICE, offsetof(gs_args, op.field), names}

#define PRODUCT_ARGS                                                                                                   \
    {CHOICE(product, activation, ACTIVATIONS), REAL(product, cap), FLAG(product, is_batch_invariant),                  \
     REAL(product, logit_weight_size)}

static const gs_op_description OF_GATHER = {
    .can_accumulate = true,
    .weights = {"table"},
    .args = {FLAG(gather, by_position), REAL(gather, table_scale), INTEGER(gather, embedding_part)},
};

static const gs_op_description OF_NGRAMS = {
    .weights = {"table", "multipliers", "head_offsets", "head_sizes"},
    .args = {INTEGER(ngrams, longest), INTEGER(ngrams, heads_per_ngram), INTEGER(ngrams, end_token),
             INTEGER(ngrams, image_token)},
};

static const gs_op_description OF_ANGLES = {
    .weights = {"frequencies", "long_frequencies", "axes"},
    .args = {REAL(angles, magnitude)},
};

static const gs_op_description OF_NORM = {
    .can_accumulate = true,
    .weights = {"gain", "shift"},
    .args = {REAL(norm, epsilon), FLAG(norm, centers), INTEGER(norm, group)},
};

static const gs_op_description OF_MULTIPLY = {.can_accumulate = true, .args = PRODUCT_ARGS};

static const gs_op_description OF_SIMILARITY = {0};

static const gs_op_description OF_JOIN = {
    .args = {INTEGER(join, first_size), INTEGER(join, first_step), INTEGER(join, second_size),
             INTEGER(join, second_step)},
};

static const gs_op_description OF_CLAMP = {
    .weights = {"offset", "gain"},
    .args = {REAL(clamp, lowest), REAL(clamp, highest)},
};

static const gs_op_description OF_MATMUL = {
    .can_accumulate = true,
    .weights = {"first", "second", "third", "first_bias", "second_bias", "third_bias"},
    .args = PRODUCT_ARGS,
};

static const gs_op_description OF_GATED = {
    .can_accumulate = true,
    .weights = {"gate", "up", [GS_BIASES] = "gate_bias", "up_bias"},
    .args = PRODUCT_ARGS,
};

static const gs_op_description OF_EXPERTS = {
    .can_accumulate = true,
    .weights = {"gate", "up", "down", "gate_bias", "up_bias", "down_bias"},
    .args = PRODUCT_ARGS,
};

static const gs_op_description OF_ROPE = {
    .weights = {"q_gain", "k_gain"},
    .args = {INTEGER(rope, heads), INTEGER(rope, head_size), REAL(rope, epsilon), FLAG(rope, neox_rope),
             FLAG(rope, is_gated), INTEGER(rope, unrotated)},
};

static const gs_op_description OF_INDEXER = {.args = {INTEGER(indexer, block_tokens)}};

static const gs_op_description OF_ATTENTION = {
    .weights = {"sinks"},
    .args = {INTEGER(attention, heads), REAL(attention, score_scale), CHOICE(attention, mask, MASKS),
             FLAG(attention, is_gated), REAL(attention, score_cap), REAL(attention, temperature_scale),
             INTEGER(attention, temperature_length), INTEGER(attention, block_tokens)},
};

static const gs_op_description OF_CONVOLUTION = {
    .weights = {"taps", "biases"},
    .args = {CHOICE(convolution, activation, ACTIVATIONS), INTEGER(convolution, dilation)},
};

#define RECURRENT_ARGS                                                                                                 \
    {INTEGER(recurrent, key_heads), INTEGER(recurrent, value_heads), INTEGER(recurrent, key_size),                     \
     INTEGER(recurrent, value_size), FLAG(recurrent, is_grouped)}

static const gs_op_description OF_DELTA_NET = {.weights = {"decay_rates", "time_biases"}, .args = RECURRENT_ARGS};

static const gs_op_description OF_SELECTIVE_SCAN = {
    .weights = {"decay_rates", "time_biases", "skips"},
    .args = RECURRENT_ARGS,
};

static const gs_op_description OF_SELECT = {0};

static const gs_op_description OF_ROUTE = {
    .weights = {"scales", "biases"},
    .args = {FLAG(route, is_sigmoid), FLAG(route, is_unnormalized), INTEGER(route, groups),
             INTEGER(route, groups_used)},
};

#define ROW(NAME, name) {#name, &OF_##NAME},
static const struct {
    const char *name;
    const gs_op_description *description;
} OPS[] = {GS_EACH_OP(ROW)};

const char *gs_op_name(gs_op op) { return OPS[op].name; }

const gs_op_description *gs_describe_op(gs_op op) { return OPS[op].description; }
