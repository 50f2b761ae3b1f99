#include "model/weights.h"

#include <inttypes.h>
#include <stdio.h>

enum { NAME_BYTES = 128 };

gs_weights gs_weights_of(gs_gguf *file) {
    return (gs_weights){.file = file, .taken = gs_gguf_alloc(file, file->tensor_count, sizeof(bool))};
}

/* The kernel of a convolution is [rows][channels][height][width], which is laid out as a matrix. */
static bool has_shape(const gs_tensor *tensor, int count, int rows, int columns) {
    const uint64_t *shape = tensor->shape;
    if (tensor->rank == 4 && count == 1 && shape[3] == (uint64_t)rows)
        return tensor->values == (uint64_t)rows * columns;
    return shape[0] == (uint64_t)columns && shape[1] == (uint64_t)rows && shape[2] == (uint64_t)count && shape[3] == 1;
}

static const gs_tensor *take(gs_weights *weights, const char *name, const char *suffix, int count, int rows,
                             int columns, bool required) {
    char full[NAME_BYTES];
    snprintf(full, sizeof full, "%s%s%s", weights->prefix, name, suffix);
    const gs_tensor *tensor = gs_gguf_tensor(weights->file, full);
    if (!tensor && required) gs_gguf_fail(weights->file, "tensor %s is missing." GS_REMEDY_DAMAGED, full);
    if (!tensor || weights->file->failed) return NULL;
    if (!has_shape(tensor, count, rows, columns)) {
        gs_gguf_fail(weights->file,
                     "tensor %s is %" PRIu64 " x %" PRIu64 ", but the metadata implies %d x %" PRIu64
                     "." GS_REMEDY_DAMAGED,
                     full, tensor->shape[0], tensor->values / tensor->shape[0], columns, (uint64_t)count * rows);
        return NULL;
    }
    weights->taken[tensor - weights->file->tensors] = true;
    return tensor;
}

static const float *as_vector(gs_weights *weights, const gs_tensor *tensor) {
    if (tensor && tensor->type != GS_F32)
        gs_gguf_fail(weights->file, "tensor %.*s is %s, but vectors must be F32." GS_REMEDY_DAMAGED,
                     GS_SHOW(tensor->name), tensor->type_name);
    return tensor && !weights->file->failed ? (const float *)tensor->data : NULL;
}

const float *gs_take_vector(gs_weights *weights, const char *name, int length, bool required) {
    return as_vector(weights, take(weights, name, ".weight", 1, 1, length, required));
}

const float *gs_take_bias(gs_weights *weights, const char *name, int length) {
    return as_vector(weights, take(weights, name, ".bias", 1, 1, length, false));
}

const gs_tensor *gs_find_weight(const gs_weights *weights, const char *name) {
    char full[NAME_BYTES];
    snprintf(full, sizeof full, "%s%s.weight", weights->prefix, name);
    return gs_gguf_tensor(weights->file, full);
}

static gs_matrix as_matrix(gs_weights *weights, const gs_tensor *tensor, int rows, int columns) {
    if (!tensor) return (gs_matrix){0};
    if (!gs_layout_of(tensor->type).values)
        gs_gguf_fail(
            weights->file,
            "tensor %.*s has the type %s, which this engine does not run. Use a file of another type, such as Q4_K_M.",
            GS_SHOW(tensor->name), tensor->type_name);
    return (gs_matrix){tensor->type, rows, columns, tensor->data, NULL};
}

gs_matrix gs_take_matrices(gs_weights *weights, const char *name, int count, int rows, int columns) {
    return as_matrix(weights, take(weights, name, ".weight", count, rows, columns, true), rows, columns);
}

gs_matrix gs_take_bare_matrix(gs_weights *weights, const char *name, int rows, int columns) {
    return as_matrix(weights, take(weights, name, "", 1, rows, columns, true), rows, columns);
}

const float *gs_take_bare_vector(gs_weights *weights, const char *name, int length) {
    return as_vector(weights, take(weights, name, "", 1, 1, length, false));
}

void gs_skip_weights(gs_weights *weights, const char *prefix) {
    for (size_t i = 0; !weights->file->failed && i < weights->file->tensor_count; i++)
        weights->taken[i] |= gs_has_at(weights->file->tensors[i].name, 0, prefix);
}

gs_matrix gs_take_matrix(gs_weights *weights, const char *name, int rows, int columns) {
    gs_matrix matrix = gs_take_matrices(weights, name, 1, rows, columns);
    matrix.bias = gs_take_bias(weights, name, rows);
    return matrix;
}

bool gs_all_weights_taken(gs_weights *weights) {
    gs_gguf *file = weights->file;
    for (size_t i = 0; i < file->tensor_count && !file->failed; i++)
        if (!weights->taken[i])
            gs_gguf_fail(file, "tensor %.*s is not part of the model that the metadata describes." GS_REMEDY_DAMAGED,
                         GS_SHOW(file->tensors[i].name));
    return !file->failed;
}
