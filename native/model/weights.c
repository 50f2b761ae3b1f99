#include "model/weights.h"

#include <inttypes.h>
#include <stdio.h>

#include "format/finite.h"

enum { NAME_BYTES = 128 };

gs_weights gs_weights_of(gs_gguf *file) {
    return (gs_weights){.file = file, .taken = gs_gguf_alloc(file, file->tensor_count, sizeof(bool))};
}

static const gs_tensor *find(const gs_weights *weights, const char *name, const char *suffix, bool required) {
    char full[NAME_BYTES];
    snprintf(full, sizeof full, "%s%s%s", weights->prefix, name, suffix);
    const gs_tensor *tensor = gs_gguf_tensor(weights->file, full);
    if (!tensor && required) gs_gguf_fail(weights->file, "tensor %s is missing." GS_REMEDY_DAMAGED, full);
    return tensor;
}

const gs_tensor *gs_find_weight(const gs_weights *weights, const char *name) {
    return find(weights, name, ".weight", false);
}

/* The kernel of a convolution is [rows][channels][height][width], which is laid out as a matrix. */
static bool has_shape(const gs_tensor *tensor, int count, int rows, int columns) {
    const uint64_t *shape = tensor->shape;
    if (tensor->rank == 4 && count == 1 && shape[3] == (uint64_t)rows)
        return tensor->values == (uint64_t)rows * columns;
    return shape[0] == (uint64_t)columns && shape[1] == (uint64_t)rows && shape[2] == (uint64_t)count && shape[3] == 1;
}

static bool take(gs_weights *weights, const gs_tensor *tensor, int count, int rows, int columns) {
    if (!tensor || weights->file->failed) return false;
    if (!has_shape(tensor, count, rows, columns))
        return gs_gguf_fail(weights->file,
                            "tensor %.*s is %" PRIu64 " x %" PRIu64 ", but the metadata implies %d x %" PRIu64
                            "." GS_REMEDY_DAMAGED,
                            GS_SHOW(tensor->name), tensor->shape[0], tensor->values / tensor->shape[0], columns,
                            (uint64_t)count * rows);
    weights->taken[tensor - weights->file->tensors] = true;
    return true;
}

static gs_weight take_stack(gs_weights *weights, const gs_tensor *tensor, int count, int rows, int columns) {
    if (!take(weights, tensor, count, rows, columns)) return (gs_weight){0};
    if (gs_layout_of(tensor->type).values) return (gs_weight){tensor->type, count, rows, columns, tensor->data, tensor};
    gs_gguf_fail(
        weights->file,
        "tensor %.*s has the type %s, which this engine does not run. Use a file of another type, such as Q4_K_M.",
        GS_SHOW(tensor->name), tensor->type_name);
    return (gs_weight){0};
}

static gs_weight take_floats(gs_weights *weights, const gs_tensor *tensor, int rows, int length) {
    if (!take(weights, tensor, 1, rows, length)) return (gs_weight){0};
    if (tensor->type == GS_F32) return (gs_weight){GS_F32, 1, rows, length, tensor->data, tensor};
    gs_gguf_fail(weights->file, "tensor %.*s is %s, but must be F32. Convert the checkpoint with `ggsmith convert`.",
                 GS_SHOW(tensor->name), tensor->type_name);
    return (gs_weight){0};
}

static gs_weight take_vector(gs_weights *weights, const gs_tensor *tensor, int length) {
    return take_floats(weights, tensor, 1, length);
}

gs_weight gs_take_stack(gs_weights *weights, const char *name, int count, int rows, int columns) {
    return take_stack(weights, find(weights, name, ".weight", true), count, rows, columns);
}

gs_weight gs_take_matrix(gs_weights *weights, const char *name, int rows, int columns) {
    return gs_take_stack(weights, name, 1, rows, columns);
}

gs_weight gs_take_vector(gs_weights *weights, const char *name, int length) {
    return take_vector(weights, find(weights, name, ".weight", true), length);
}

gs_weight gs_take_bias(gs_weights *weights, const char *name, int length) {
    return take_vector(weights, find(weights, name, ".bias", false), length);
}

gs_weight gs_take_stack_biases(gs_weights *weights, const char *name, int count, int length) {
    return take_floats(weights, find(weights, name, ".bias", false), count, length);
}

gs_weight gs_take_bare_matrix(gs_weights *weights, const char *name, int rows, int columns) {
    return take_stack(weights, find(weights, name, "", true), 1, rows, columns);
}

gs_weight gs_take_bare_vector(gs_weights *weights, const char *name, int length) {
    return take_vector(weights, find(weights, name, "", false), length);
}

gs_weight gs_take_floats(gs_weights *weights, const char *name, int rows, int columns) {
    return take_floats(weights, find(weights, name, "", true), rows, columns);
}

gs_weight gs_take_as_floats(gs_weights *weights, const char *name, int rows, int columns) {
    const gs_weight stored = gs_take_bare_matrix(weights, name, rows, columns);
    float *values = stored.rows ? gs_gguf_alloc(weights->file, rows, columns * sizeof *values) : NULL;
    if (!values) return (gs_weight){0};
    gs_dequantize(stored.type, stored.data, (size_t)rows * columns, values);
    return (gs_weight){GS_F32, 1, rows, columns, (const uint8_t *)values, stored.tensor};
}

gs_weight gs_weight_rows(gs_weight matrix, int first, int count) {
    if (!matrix.rows) return matrix;
    matrix.data = gs_weight_row(&matrix, first);
    matrix.first_row += first;
    matrix.rows = count;
    return matrix;
}

gs_weight gs_computed_vector(const float *values, int length) {
    return (gs_weight){GS_F32, 1, 1, length, (const uint8_t *)values};
}

void gs_skip_weights(gs_weights *weights, const char *prefix) {
    if (weights->file->failed) return;
    for (size_t i = 0; i < weights->file->tensor_count; i++)
        weights->taken[i] |= gs_has_at(weights->file->tensors[i].name, 0, prefix);
}

bool gs_all_weights_taken(gs_weights *weights) {
    gs_gguf *file = weights->file;
    if (file->failed) return false;
    for (size_t i = 0; i < file->tensor_count; i++)
        if (!weights->taken[i])
            return gs_gguf_fail(file,
                                "tensor %.*s is not part of the model that the metadata describes. Run the file in the "
                                "engine that it was made for, or convert its checkpoint with `ggsmith convert`.",
                                GS_SHOW(file->tensors[i].name));
    return true;
}

const gs_tensor *gs_first_tensor_not_finite(const gs_gguf *file) {
    enum { AT_ONCE = 4096 }; /* whole blocks of every type */
    float values[AT_ONCE];
    for (const gs_tensor *tensor = file->tensors; tensor < file->tensors + file->tensor_count; tensor++) {
        const gs_layout layout = gs_layout_of(tensor->type);
        for (uint64_t done = 0; layout.values && done < tensor->values; done += AT_ONCE) {
            const size_t count = GS_MIN(tensor->values - done, AT_ONCE);
            gs_dequantize(tensor->type, tensor->data + done / layout.values * layout.bytes, count, values);
            if (!gs_are_finite(values, count)) return tensor;
        }
    }
    return NULL;
}
