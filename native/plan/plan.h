/* A model as back ends see it: a flat list of fused steps over buffers of floats, with one row for each token.
 *
 * A step says all that it reads and writes, so only its kernels need to know its op. */
#pragma once

#include <math.h>

#include "format/matrix.h"
#include "plan/batch.h"
#include "plan/state.h"

typedef struct {
    int width;        /* floats in a row */
    const char *name; /* of an input or an output of the plan; NULL for working memory */
} gs_buffer;

/* Some columns of a buffer, whose width is the stride. An absent operand has no width. */
typedef struct {
    int buffer, column, width, stride;
} gs_view;

/* A stack of `count` matrices, as in the file, row after row. A vector is one row of F32. An absent weight has no
 * rows. */
typedef struct {
    gs_type type;
    int count, rows, columns;
    const uint8_t *data;
    const struct gs_tensor *tensor; /* that holds it; NULL if it was computed from the metadata */
    int first_row;                  /* in that tensor */
    gs_low_rank low_rank;           /* in a context with adapters, on a product's matrix or a gather's table */
} gs_weight;

enum { GS_NO_LAYER = -1 };

typedef struct {
    gs_op op;
    int layer;
    gs_view in[GS_MAX_INPUTS], out;
    gs_weight weights[GS_MAX_WEIGHTS];
    const gs_state *state; /* or NULL */
    gs_args args;
    float scale;           /* of the result */
    bool accumulates;      /* the result is added to `out` */
    bool takes_embeddings; /* a row's embedding, if it has one, stands for the result before the scale */
    bool selected;         /* runs on the rows that a select step kept, or on a resampler's queries */
} gs_step;

typedef struct {
    gs_step *steps;
    gs_buffer *buffers;
    gs_state **states;
    int step_count, buffer_count, state_count, layer_count;
    int output;        /* the buffer that the last step writes. Its memory is the caller's */
    bool has_adapters; /* so that its weights may have low-rank terms */
} gs_plan;

/* The float weights whose products with many tokens may be rounded to int16, for speed. */
typedef enum { GS_ROUNDS_NO_FLOATS, GS_ROUNDS_BF16, GS_ROUNDS_F16_AND_BF16 } gs_float_rounding;

static inline int gs_step_rows(const gs_step *step, const gs_batch *batch) {
    return step->selected ? batch->selected_count : batch->count;
}

static inline const gs_row *gs_step_row(const gs_step *step, const gs_batch *batch, int number) {
    return &batch->rows[step->selected ? batch->selected[number] : number];
}

/* What stands for a step's result in this row, or NULL. */
static inline const float *gs_embedding_for(const gs_step *step, const gs_row *row) {
    if (!step->takes_embeddings || !row->embedding) return NULL;
    return row->embedding + (size_t)step->args.gather.embedding_part * step->out.width;
}

/* What attention multiplies this row's scores by. */
GS_ANYWHERE float gs_score_scale(const gs_attention_args *args, const gs_row *row) {
    if (!args->temperature_length) return args->score_scale;
    const int periods = row->position[0] / args->temperature_length;
    return args->score_scale * (1 + args->temperature_scale * logf((float)(1 + periods)));
}

static inline gs_view gs_columns(gs_view view, int first, int width) {
    return (gs_view){view.buffer, view.column + first, width, view.stride};
}

/* The whole of an input or an output. It is absent if the plan has none of that name. */
static inline gs_view gs_named_view(const gs_plan *plan, const char *name) {
    for (int i = 0; i < plan->buffer_count; i++) {
        const gs_buffer *buffer = &plan->buffers[i];
        if (buffer->name && !strcmp(buffer->name, name)) return (gs_view){i, 0, buffer->width, buffer->width};
    }
    return (gs_view){0};
}

/* A view in a back end's memory. */
typedef struct {
    float *first;
    size_t stride;
} gs_rows;

static inline gs_rows gs_rows_in(float *const *buffers, gs_view view, size_t first_row) {
    if (!view.width) return (gs_rows){0};
    return (gs_rows){buffers[view.buffer] + first_row * view.stride + view.column, (size_t)view.stride};
}

GS_ANYWHERE float *gs_row_at(gs_rows rows, size_t row) { return rows.first + row * rows.stride; }

/* Of an F32 weight. NULL if it is absent. */
GS_ANYWHERE const float *gs_floats_of(const gs_weight *weight) { return (const float *)weight->data; }

/* Where a norm's gain or shift has the values for the group that starts at this column. NULL if it is absent. */
GS_ANYWHERE const float *gs_floats_for_group(const gs_weight *weight, int column) {
    return weight->rows ? gs_floats_of(weight) + column % (weight->rows * weight->columns) : NULL;
}

GS_ANYWHERE size_t gs_weight_bytes(const gs_weight *weight) {
    return (size_t)weight->count * weight->rows * gs_bytes_of(weight->type, weight->columns);
}

GS_ANYWHERE const uint8_t *gs_weight_row(const gs_weight *weight, size_t row) {
    return weight->data + row * gs_bytes_of(weight->type, weight->columns);
}
