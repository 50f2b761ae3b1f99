/* A model as back ends see it: a flat list of fused steps over a few buffers of floats, one row per token. */
#pragma once

#include "format/matrix.h"
#include "ggsmith.h"

enum { GS_MAX_BATCH = 512, GS_MAX_BUFFERS = 12, GS_MAX_MATRICES = 3, GS_POSITION_AXES = 3 };

typedef enum {
    GS_STEP_GATHER,    /* out = scale * the row of parts[0] that the token or its position names, or a given row */
    GS_STEP_ANGLES,    /* out = magnitude * the cosine and sine of each RoPE pair's angle, interleaved */
    GS_STEP_NORM,      /* out = in / rms(in) * gain + shift, after taking off the mean if it `centers` */
    GS_STEP_MATMUL,    /* out = activation(each part times `in`, plus its bias), side by side */
    GS_STEP_GATED,     /* out = activation(parts[0] * in + bias) * (parts[1] * in + bias) */
    GS_STEP_ROPE,      /* in `out` = [Q K V], norms and rotates Q and K, and caches K and V; `in` has the angles */
    GS_STEP_ATTENTION, /* out = attention of Q in `in` over the part of its sequence's cache that it sees */
    GS_STEP_SELECT,    /* moves the rows of `out` whose logits are wanted to its top */
    GS_STEP_ROUTE,     /* out = the experts with the highest scores in `in`, best first, then those scores' softmax */
    GS_STEP_EXPERTS,   /* out += each routed expert's share of parts[2] * the gated product of parts[0] and [1] */
    GS_STEP_KINDS,
} gs_step_kind;

/* GELU is the tanh form. The soft cap is scale * tanh(x / scale). */
typedef enum { GS_IDENTITY, GS_SILU, GS_GELU, GS_EXACT_GELU, GS_QUICK_GELU, GS_SOFT_CAP } gs_activation;

/* Text sees up to and including itself. A patch of a picture sees its group. */
typedef enum { GS_SEES_EARLIER, GS_SEES_PICTURE, GS_SEES_WINDOW, GS_SIGHTS } gs_sight;

/* RoPE's pair i is values 2i and 2i + 1 of each head, or with `pairs_apart` values i and i + rope_pairs. */
typedef struct {
    int layers, heads, kv_heads, head_size, rope_pairs;
    float scale;
    bool pairs_apart;
} gs_attention;

/* The KV cache. In Q8_0, each 32 values of a head, or the fewer at its end, are the multiples of an F16 scale that lie
 * nearest to them. The scale is their largest magnitude over 127. */
typedef struct {
    int length;       /* tokens per sequence */
    gs_type types[2]; /* of the keys and of the values: F32, F16 or Q8_0 */
} gs_cache_shape;

typedef struct {
    gs_step_kind kind;
    int in, out;
    int block;        /* of a text model: its layer, counted from 1. 0 before and after the layers */
    bool selected;    /* runs on the rows that a select step kept, or on a resampler's queries */
    bool accumulates; /* a gather, norm or matmul adds its result to `out` */
    float epsilon;    /* of a norm, also of those in RoPE */
    union {
        struct {
            gs_matrix parts[GS_MAX_MATRICES]; /* of experts: the first one's, which the others follow */
            int part_count;
            gs_activation activation;
            float scale;
            bool by_position;
            int column; /* where in `out` a matmul starts */
            int routes; /* the buffer that a route step filled */
        };
        struct {
            const float *frequencies[2]; /* [is_long][rope_pairs] radians per position */
            const uint8_t *axes;         /* [rope_pairs] the part of the position that turns each pair */
            float magnitude;
        };
        struct {
            const float *gain, *shift; /* shift may be NULL */
            bool centers;
        };
        struct {
            int layer;  /* whose cache RoPE and attention use */
            int window; /* the most tokens that one sees, with itself; 0 is all */
            gs_sight sight;
            const float *q_gain, *k_gain; /* [head_size] of an RMS norm on each head, or NULL */
        };
    };
} gs_step;

typedef struct {
    gs_step *steps;
    int step_count;
    int widths[GS_MAX_BUFFERS]; /* floats per row; 0 for an unused buffer */
    int output;                 /* the buffer that ends with the logits */
    gs_attention attention;
    int experts, experts_used; /* in a layer, and by a token */
} gs_plan;

typedef struct {
    int32_t token, sequence;
    int32_t index; /* order in the sequence: the place in the cache, and the causal mask */
    int32_t position[GS_POSITION_AXES];
    bool is_long;                   /* its sequence has outgrown LongRoPE's short frequencies */
    const float *embedding;         /* of a picture's token, in place of the table's row */
    gs_range groups[GS_SIGHTS - 1]; /* what a patch sees, for each sight past the first */
} gs_row;

/* One pass over the plan. */
typedef struct {
    int count, selected_count;
    gs_row rows[GS_MAX_BATCH];
    int selected[GS_MAX_BATCH]; /* ascending */
} gs_batch;

static inline int gs_step_rows(const gs_step *step, const gs_batch *batch) {
    return step->selected ? batch->selected_count : batch->count;
}

/* The cached tokens that a row's attention covers. Neither end falls from one row of a sequence to the next. */
GS_ANYWHERE gs_range gs_seen_by(const gs_step *step, const gs_row *row) {
    if (step->sight != GS_SEES_EARLIER) return row->groups[step->sight - 1];
    const int32_t end = row->index + 1;
    return (gs_range){step->window && step->window < end ? end - step->window : 0, end};
}

/* One of an expert's two products, as a step of its own: the gated one, or the one that follows it. */
static inline gs_step gs_expert_step(const gs_step *experts, int expert, bool is_gated) {
    gs_step step = {is_gated ? GS_STEP_GATED : GS_STEP_MATMUL};
    step.part_count = is_gated ? 2 : 1;
    step.activation = is_gated ? experts->activation : GS_IDENTITY;
    for (int i = 0; i < step.part_count; i++) {
        gs_matrix *part = &step.parts[i];
        *part = experts->parts[is_gated ? i : 2];
        part->data += (size_t)expert * part->rows * gs_row_bytes(part);
    }
    return step;
}
