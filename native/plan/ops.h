/* The kinds of step: what each computes, the slots of its weights, and its arguments. reference.c is the exact
 * meaning. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* The one list of ops. The enum, the descriptions and every back end's table come from it. */
#define GS_EACH_OP(X)                                                                                                  \
    X(GATHER, gather)                                                                                                  \
    X(NGRAMS, ngrams)                                                                                                  \
    X(ANGLES, angles)                                                                                                  \
    X(NORM, norm)                                                                                                      \
    X(MULTIPLY, multiply)                                                                                              \
    X(SIMILARITY, similarity)                                                                                          \
    X(JOIN, join)                                                                                                      \
    X(CLAMP, clamp)                                                                                                    \
    X(MATMUL, matmul)                                                                                                  \
    X(GATED, gated)                                                                                                    \
    X(ROPE, rope)                                                                                                      \
    X(INDEXER, indexer)                                                                                                \
    X(ATTENTION, attention)                                                                                            \
    X(CONVOLUTION, convolution)                                                                                        \
    X(DELTA_NET, delta_net)                                                                                            \
    X(SELECTIVE_SCAN, selective_scan)                                                                                  \
    X(SELECT, select)                                                                                                  \
    X(ROUTE, route)                                                                                                    \
    X(EXPERTS, experts)

#define GS_OP_CONSTANT(NAME, name) GS_OP_##NAME,
typedef enum { GS_EACH_OP(GS_OP_CONSTANT) GS_OP_COUNT } gs_op;

enum { GS_MAX_INPUTS = 4, GS_MAX_WEIGHTS = 8 };

/* gather: out = table_scale * the table's row that the token, or its position, names. Without a table it is 0. */
enum { GS_TABLE };

typedef struct {
    bool by_position;
    float table_scale;
    int embedding_part; /* for a step that takes embeddings: which of a row's, each as wide as `out` */
} gs_gather_args;

/* ngrams: each head of `out` is the table's row that a hash of the latest tokens names. The first heads hash two
 * tokens, as many more hash three, and so on. With token i being i places back, a head's row is
 *     offset + (token 0 * multiplier 0 xor token 1 * multiplier 1 ...) modulo size
 * in signed 64-bit arithmetic. end_token stands for the tokens before the sequence's start, and for those before an
 * earlier end_token. image_token stands for a picture's. The three other weights are whole numbers, as in ngrams.h. */
enum { GS_MULTIPLIERS = GS_TABLE + 1, GS_HEAD_OFFSETS, GS_HEAD_SIZES };
enum { GS_MAX_NGRAM = 8 };

typedef struct {
    int longest, heads_per_ngram, end_token, image_token;
} gs_ngrams_args;

/* angles: out = magnitude * the cosine and the sine of each RoPE pair's angle, interleaved. The weights have a value
 * for each pair: its radians per position, the same in a long sequence, and the part of the position that turns it. */
enum { GS_FREQUENCIES, GS_LONG_FREQUENCIES, GS_AXES };

typedef struct {
    float magnitude;
} gs_angles_args;

/* norm: out = in / rms(in) * gain + shift. The gain and the shift may be absent, and `in` may be `out`. */
enum { GS_GAIN, GS_SHIFT };

typedef struct {
    float epsilon;
    bool centers; /* takes off the mean first, as LayerNorm does */
    int group;    /* each run of this many columns is normed by itself; 0 is the whole row. A short gain repeats */
} gs_norm_args;

/* similarity: `out` has a column for each head of in[0] and in[1]. With d their dot product over the root of their
 * size, it is sign(d) * sqrt(max(|d|, GS_LEAST_SIMILARITY)). */
#define GS_LEAST_SIMILARITY 1e-6f

/* join: each head of `out` is some columns of in[0], and then some of in[1], which may be absent. From head to head,
 * an input moves on by its step. So a step of 0 gives every head the same columns. */
typedef struct {
    int first_size, first_step, second_size, second_step;
} gs_join_args;

/* clamp: out = (in - offset) * gain, held between the bounds. The two weights may both be absent, and `in` may be
 * `out`. */
enum { GS_CLAMP_OFFSET, GS_CLAMP_GAIN };

typedef struct {
    float lowest, highest;
} gs_clamp_args;

/* matmul:  out = activation(matrix * in + bias) for up to three matrices, side by side. Or it has one stack, with a
 *          matrix for each head of `in` and of `out`.
 * gated:   out = activation(gate * in + bias) * (up * in + bias).
 * experts: out = the sum, over the routes in in[1], of share * down * the gated product. Its weights are stacks.
 *          Without `up`, each matrix of `gate` has the gate's rows and then the up's.
 *          Without `gate`, the activation is applied to `up` alone.
 * The bias of the matrix in slot i is in slot GS_BIASES + i, and may be absent. A stack's has a row for each matrix.
 * multiply: out = in * activation(in[1]), value by value. in[1] may be one column, or absent. `in` may be `out`. */
enum { GS_GATE, GS_UP, GS_DOWN, GS_BIASES, GS_MAX_MATRICES = GS_BIASES };

/* GELU is the tanh form. The soft cap is cap * tanh(x / cap). Clamped SwiGLU is only for a gate: it is quick GELU of
 * min(gate, cap), times one more than the up value clamped to the cap on both sides. */
#define GS_EACH_ACTIVATION(X)                                                                                          \
    X(IDENTITY) X(SILU) X(GELU) X(EXACT_GELU) X(QUICK_GELU) X(SOFT_CAP) X(SIGMOID) X(CLAMPED_SWIGLU) X(SQUARED_RELU)
#define GS_ACTIVATION_CONSTANT(NAME) GS_##NAME,
typedef enum { GS_EACH_ACTIVATION(GS_ACTIVATION_CONSTANT) } gs_activation;

typedef struct {
    gs_activation activation;
    float cap;
    bool is_batch_invariant; /* F32 weights must give a token the same bits in any batch, as a router's must */
    /* In a product that gives logits, the root mean square of its one quantized matrix; else 0. From it a back end can
     * tell how far the rounding of a token's input would move them. */
    float logit_weight_size;
} gs_product_args;

/* rope: in[0] is also `out`, and holds the heads of Q and then those of K. Each is normed, if it has a gain, and turned
 * by the angles in in[2], if there are any. K, and V from in[1], then go to the cache. A layer that reads another's
 * cache has only Q here, and no state. A cache of keys alone needs no in[1]. */
enum { GS_Q_GAIN, GS_K_GAIN };

typedef struct {
    int heads, head_size; /* of Q */
    float epsilon;
    bool neox_rope; /* pair i is values i and i + pairs of a head, and not 2i and 2i + 1 */
    bool is_gated;  /* each head of Q is followed by as many values of a gate, which stay as they are */
    int unrotated;  /* the values of a head that come before its pairs */
} gs_rope_args;

/* indexer: chooses the blocks of tokens that attention reads. in[0] has heads of queries. in[1] is the key of the block
 * that the token ends, if it ends one, and goes to the state. A block's score is the sum, over the heads, of
 * max(query . key, 0). out = the numbers of the best among the blocks that have ended, ascending. An earlier block wins
 * a tie. While there are too few to choose from, out = 0, 1, 2 and so on. */
typedef struct {
    int block_tokens;
} gs_indexer_args;

/* attention: out = the attention of each head of Q, in `in`, over the cached tokens that the mask allows. A head's
 * sink, if there are any, is one more score in its softmax, with no value. The last mask is the causal one, except that
 * a picture's tokens see the later ones of that picture too. in[1], which goes only with the causal mask and no window,
 * is absent or an indexer's choice. A token then sees only those blocks, and its own if that has not ended. */
enum { GS_SINKS };

#define GS_EACH_MASK(X) X(CAUSAL) X(WHOLE_IMAGE) X(IMAGE_WINDOW) X(CAUSAL_OUTSIDE_IMAGES)
#define GS_MASK_CONSTANT(NAME) GS_MASK_##NAME,
typedef enum { GS_EACH_MASK(GS_MASK_CONSTANT) GS_MASK_COUNT } gs_mask;

typedef struct {
    int heads;
    float score_scale;
    gs_mask mask;
    bool is_gated;           /* as in rope. The sigmoid of a head's gate multiplies its result */
    float score_cap;         /* a soft cap on the scaled scores; 0 is none */
    float temperature_scale; /* Q is multiplied by 1 + this * log(1 + floor(position / temperature_length)) */
    int temperature_length;  /* 0 for no such factor */
    int block_tokens;        /* of the indexer */
} gs_attention_args;

/* convolution: out = activation(each column's latest values in `in`, weighted, + bias). The weights are F32, with a row
 * of taps for each column; the last tap is for this token. The state has the earlier tokens' values. The bias may be
 * absent. */
enum { GS_TAPS, GS_TAP_BIASES };
enum { GS_MAX_TAPS = 16 }; /* also of the tokens from the first tap to the last */

typedef struct {
    gs_activation activation;
    int dilation; /* tokens from one tap to the next */
} gs_convolution_args;

/* delta_net: in[0] has the heads of Q, of K and of V, and in[1] a beta and an alpha for each head of V. Such a head
 * has a state S, [key_size][value_size]. With k of length 1, and q of length 1 / sqrt(key_size), a token does:
 *     S *= exp(decay_rate * softplus(alpha + time_bias))
 *     S += k (v - k S) * sigmoid(beta)
 *     out = q S
 *
 * selective_scan, of Mamba-2: in[0] has the heads of V, of K and of Q, which its paper calls x, B and C. in[1] has an
 * alpha for each head of V. With step = softplus(alpha + time_bias), a token does:
 *     S = S * exp(decay_rate * step) + k v * step
 *     out = q S + skip * v                                                                                         */
enum { GS_DECAY_RATES, GS_TIME_BIASES, GS_SKIPS };
#define GS_DELTA_EPSILON 1e-6f /* is added to the squared length of q and of k */

typedef struct {
    int key_heads, value_heads, key_size, value_size;
    /* The heads of V go by key head, 0 0 1 1, and each key head has its betas and then its alphas. Otherwise they go
     * 0 1 0 1, and all betas come first. */
    bool is_grouped;
} gs_recurrent_heads;

/* select: `in` is also `out`. The rows whose logits are wanted move to its top. */

/* route: out = the experts with the highest scores, best first, and then their shares. A score is the softmax of `in`,
 * or its sigmoid. A share is the score over the sum of the chosen ones, times its expert's scale if there are any.
 * Biases and groups, which go only with the sigmoid, change the choice and not the shares. */
enum { GS_EXPERT_SCALES, GS_CHOICE_BIASES };
#define GS_ROUTE_EPSILON 1e-20f /* is added to that sum */

typedef struct {
    bool is_sigmoid;
    bool is_unnormalized; /* a share is not divided by the sum */
    int groups,
        groups_used; /* only the groups with the highest sum of their two best scores may be chosen; 0 is none */
} gs_route_args;

typedef union {
    gs_gather_args gather;
    gs_ngrams_args ngrams;
    gs_angles_args angles;
    gs_norm_args norm;
    gs_join_args join;
    gs_clamp_args clamp;
    gs_product_args product;
    gs_rope_args rope;
    gs_indexer_args indexer;
    gs_attention_args attention;
    gs_convolution_args convolution;
    gs_recurrent_heads recurrent;
    gs_route_args route;
} gs_args;

/* An op as data, for code that serves all of them. */

typedef enum { GS_ARG_FLAG, GS_ARG_INTEGER, GS_ARG_REAL, GS_ARG_CHOICE } gs_arg_type;

typedef struct {
    const char *name;
    gs_arg_type type;
    size_t offset;              /* in gs_args */
    const char *const *choices; /* the names of an enum's values */
} gs_arg;

enum { GS_MAX_ARGS = 8 };

typedef struct {
    bool can_accumulate; /* its kernels honour a step's `scale` and `accumulates` */
    const char *weights[GS_MAX_WEIGHTS];
    gs_arg args[GS_MAX_ARGS]; /* up to the first without a name */
} gs_op_description;

const char *gs_op_name(gs_op op);
const gs_op_description *gs_describe_op(gs_op op);
