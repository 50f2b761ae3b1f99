/* Hands a file's tensors to a plan, each checked against the shape that the metadata implies. A fault marks the file as
 * failed, and gives an absent weight. */
#pragma once

#include "format/gguf.h"
#include "plan/plan.h"

typedef struct {
    gs_gguf *file;
    bool *taken;     /* [tensor_count] */
    char prefix[32]; /* put before each name, such as "blk.3." */
} gs_weights;

gs_weights gs_weights_of(gs_gguf *file);

/* NAME.weight, without taking it; NULL when absent. */
const gs_tensor *gs_find_weight(const gs_weights *weights, const char *name);

/* Each takes NAME.weight. */
gs_weight gs_take_matrix(gs_weights *weights, const char *name, int rows, int columns);
gs_weight gs_take_stack(gs_weights *weights, const char *name, int count, int rows, int columns);
gs_weight gs_take_vector(gs_weights *weights, const char *name, int length);

/* NAME.bias, where the file has one. */
gs_weight gs_take_bias(gs_weights *weights, const char *name, int length);
gs_weight gs_take_stack_biases(gs_weights *weights, const char *name, int count, int length);

/* For names that do not end in .weight. The vector may be absent. */
gs_weight gs_take_bare_matrix(gs_weights *weights, const char *name, int rows, int columns);
gs_weight gs_take_bare_vector(gs_weights *weights, const char *name, int length);

/* By its whole name, which must be there and be F32. */
gs_weight gs_take_floats(gs_weights *weights, const char *name, int rows, int columns);

/* The same for a small matrix of any type, of which the plan gets a copy in F32. */
gs_weight gs_take_as_floats(gs_weights *weights, const char *name, int rows, int columns);

/* Some rows of a matrix that holds several. */
gs_weight gs_weight_rows(gs_weight matrix, int first, int count);

/* A vector that is no tensor of the file. */
gs_weight gs_computed_vector(const float *values, int length);

/* Lets the file hold tensors that start so, and that llama.cpp does not use either. */
void gs_skip_weights(gs_weights *weights, const char *prefix);

/* A tensor that no step uses would change the answer in an engine that knows it, so it is refused. */
bool gs_all_weights_taken(gs_weights *weights);

/* Of a file that has loaded. It decodes every weight, so it is for finding the cause of a failure. NULL if none. */
const gs_tensor *gs_first_tensor_not_finite(const gs_gguf *file);
