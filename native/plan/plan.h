/* A model as back ends see it: a flat list of fused steps over a few buffers of floats, one row per token. */
#pragma once

#include "format/blocks.h"

enum { GS_MAX_BATCH = 512, GS_MAX_BUFFERS = 8, GS_MAX_PARTS = 3, GS_MAX_HEAD_SIZE = 512, GS_POSITION_AXES = 3 };

typedef struct {
    gs_type type;
    int rows, columns;
    const uint8_t *data; /* as in the file, row after row */
    const float *bias;   /* [rows], or NULL */
} gs_matrix;

static inline size_t gs_row_bytes(const gs_matrix *matrix) { return gs_bytes_of(matrix->type, matrix->columns); }

typedef enum {
    GS_STEP_GATHER,    /* out = the token's row of parts[0] */
    GS_STEP_ANGLES,    /* out = the cosine and sine of each RoPE pair's angle, interleaved */
    GS_STEP_NORM,      /* out = in / rms(in) * gain */
    GS_STEP_MATMUL,    /* out = (or +=) each part times `in`, plus its bias, side by side */
    GS_STEP_GATED,     /* out = silu(parts[0] * in + bias) * (parts[1] * in + bias) */
    GS_STEP_ROPE,      /* in `out` = [Q K V], rotates Q in place, and caches V and the rotated K; `in` has the angles */
    GS_STEP_ATTENTION, /* out = attention of Q in `in` over its sequence's cache, up to and including the token */
    GS_STEP_SELECT,    /* moves the rows of `out` whose logits are wanted to its top */
    GS_STEP_KINDS,
} gs_step_kind;

/* RoPE turns values 2i and 2i + 1 of each head, for i below rope_pairs. */
typedef struct {
    int layers, heads, kv_heads, head_size, rope_pairs;
    float scale;
} gs_attention;

typedef struct {
    gs_step_kind kind;
    int in, out;
    bool selected; /* runs on the rows that a select step kept */
    union {
        struct {
            gs_matrix parts[GS_MAX_PARTS];
            int part_count;
            bool accumulates;
        };
        struct {
            const float *frequencies; /* [rope_pairs] radians per position */
            const uint8_t *axes;      /* [rope_pairs] the part of the position that turns each pair */
        };
        struct {
            const float *gain;
            float epsilon;
        };
        int layer; /* whose cache RoPE and attention use */
    };
} gs_step;

typedef struct {
    gs_step *steps;
    int step_count;
    int widths[GS_MAX_BUFFERS]; /* floats per row; 0 for an unused buffer */
    int output;                 /* the buffer that ends with the logits */
    gs_attention attention;
} gs_plan;

typedef struct {
    int32_t token, sequence;
    int32_t index; /* order in the sequence: the place in the cache, and the causal mask */
    int32_t position[GS_POSITION_AXES];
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
