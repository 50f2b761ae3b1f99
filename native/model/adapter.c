/* Opens an adapter, and checks that it is the model's. */
#include "model/adapter.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "model/weights.h"

#define REMEDY_OTHER_MODEL " Give the model that the adapter was trained on."
#define REMEDY_DAMAGED " Download or convert the adapter again."
#define REMEDY_MERGE " Merge the adapter into its base: `ggsmith convert` takes its folder, as PEFT saved it."
#define LARGEST_ALPHA 1e9f

enum { NAME_BYTES = 128 };

static bool is_embedding(const gs_tensor *tensor) { return gs_text_is(tensor->name, "token_embd.weight"); }

bool gs_is_adaptable(const gs_step *step, int slot) {
    const gs_tensor *tensor = step->weights[slot].tensor;
    if (!tensor) return false;
    if (is_embedding(tensor)) return step->op == GS_OP_GATHER;
    return step->op == GS_OP_MATMUL || step->op == GS_OP_GATED || step->op == GS_OP_EXPERTS;
}

static bool check_kind(gs_gguf *file) {
    if (!gs_text_is(gs_gguf_string(file, "general.type", "model"), "adapter"))
        return gs_gguf_fail(file, "is not an adapter. Make one with `ggsmith convert ADAPTER --adapter`.");
    const gs_text type = gs_gguf_string(file, "adapter.type", "");
    if (!gs_text_is(type, "lora"))
        return gs_gguf_fail(file, "its adapter.type is \"%.*s\". Give a LoRA adapter.", GS_SHOW(type));
    if (gs_gguf_entry(file, "adapter.alora.invocation_tokens"))
        return gs_gguf_fail(file, "is an activated LoRA, which this engine does not run. Give a plain LoRA adapter.");
    if (!file->tensor_count) return gs_gguf_fail(file, "has no tensors." REMEDY_DAMAGED);
    return !file->failed;
}

/* Our converter records the base's number of layers. Without it, an adapter for a shallower model would fit. */
static bool check_model(gs_gguf *file, const gs_model *model) {
    gs_text wanted;
    wanted.bytes = gs_model_string(model, "general.architecture", &wanted.length);
    const gs_text own = gs_gguf_string(file, "general.architecture", NULL);
    if (gs_text_compare(own, wanted))
        return gs_gguf_fail(file, "is an adapter for the architecture %.*s, but %s is %.*s." REMEDY_OTHER_MODEL,
                            GS_SHOW(own), model->file.path, GS_SHOW(wanted));
    char key[NAME_BYTES];
    snprintf(key, sizeof key, "%.*s.block_count", GS_SHOW(wanted));
    const int layers = gs_gguf_integer(file, key, 1, GS_MAX_LAYERS, model->plan.layer_count);
    if (layers != model->plan.layer_count)
        return gs_gguf_fail(file, "is an adapter for a model of %d layers, but %s has %d." REMEDY_OTHER_MODEL, layers,
                            model->file.path, model->plan.layer_count);
    return !file->failed;
}

static bool join_pair(gs_adapter *adapter, const gs_tensor *tensor) {
    gs_gguf *file = &adapter->file;
    const gs_gguf *base_file = &adapter->model->file;
    const size_t stem = tensor->name.length - GS_MIN(tensor->name.length, strlen(".lora_a"));
    const bool is_a = gs_has_at(tensor->name, stem, ".lora_a");
    if (!is_a && !gs_has_at(tensor->name, stem, ".lora_b"))
        return gs_gguf_fail(file, "its tensor %.*s is not one of a LoRA's two matrices." REMEDY_MERGE,
                            GS_SHOW(tensor->name));
    if (!gs_layout_of(tensor->type).values)
        return gs_gguf_fail(file, "its tensor %.*s has the type %s, which this engine does not run. Convert it to F16.",
                            GS_SHOW(tensor->name), tensor->type_name);
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%.*s", GS_SHOW(gs_slice(tensor->name, 0, stem)));
    const gs_tensor *base = gs_gguf_tensor(base_file, name);
    if (!base || base->name.length != stem)
        return gs_gguf_fail(file, "adapts %s, which %s does not have." REMEDY_OTHER_MODEL, name, base_file->path);
    gs_pair *pair = &adapter->pairs[base - base_file->tensors];
    *(is_a ? &pair->a : &pair->b) = tensor;
    return true;
}

static bool check_pair(gs_adapter *adapter, const gs_tensor *base, gs_pair pair) {
    gs_gguf *file = &adapter->file;
    if (!pair.a || !pair.b)
        return gs_gguf_fail(file, "its tensor %.*s.lora_%c is missing." REMEDY_DAMAGED, GS_SHOW(base->name),
                            pair.a ? 'b' : 'a');
    const uint64_t *a = pair.a->shape, *b = pair.b->shape, rank = b[0];
    const bool is_table = is_embedding(base);
    if (!rank || a[is_table ? 0 : 1] != rank || a[2] != b[2] || a[3] != 1 || b[3] != 1)
        return gs_gguf_fail(file, "its two matrices for %.*s do not fit each other." REMEDY_DAMAGED,
                            GS_SHOW(base->name));
    if (rank > GS_MAX_RANK)
        return gs_gguf_fail(file, "its rank for %.*s is %" PRIu64 "; the limit is %d." REMEDY_MERGE,
                            GS_SHOW(base->name), rank, GS_MAX_RANK);
    const uint64_t columns = is_table ? b[1] : a[0], rows = is_table ? a[1] : b[1], *own = base->shape;
    if (columns == own[0] && rows == own[1] && a[2] == own[2] && own[3] == 1) return true;
    return gs_gguf_fail(file,
                        "adapts %.*s as %" PRIu64 " x %" PRIu64 " x %" PRIu64 ", but in %s that is %" PRIu64
                        " x %" PRIu64 " x %" PRIu64 "." REMEDY_OTHER_MODEL,
                        GS_SHOW(base->name), columns, rows, a[2], adapter->model->file.path, own[0], own[1], own[2]);
}

static bool check_pairs(gs_adapter *adapter) {
    const gs_plan *plan = &adapter->model->plan;
    const gs_gguf *base_file = &adapter->model->file;
    bool *is_adaptable = gs_gguf_alloc(&adapter->file, base_file->tensor_count, sizeof *is_adaptable);
    if (!is_adaptable) return false;
    for (const gs_step *step = plan->steps; step < plan->steps + plan->step_count; step++)
        for (int slot = 0; slot < GS_MAX_MATRICES; slot++)
            if (gs_is_adaptable(step, slot)) is_adaptable[step->weights[slot].tensor - base_file->tensors] = true;
    for (size_t i = 0; i < base_file->tensor_count; i++) {
        const gs_tensor *base = &base_file->tensors[i];
        if (!adapter->pairs[i].a && !adapter->pairs[i].b) continue;
        if (!check_pair(adapter, base, adapter->pairs[i])) return false;
        if (!is_adaptable[i])
            return gs_gguf_fail(&adapter->file, "adapts %.*s, which takes no adapter in this engine." REMEDY_MERGE,
                                GS_SHOW(base->name));
    }
    return true;
}

static bool load(gs_adapter *adapter, const char *path) {
    gs_gguf *file = &adapter->file;
    if (!gs_gguf_open(file, path) || !check_kind(file) || !check_model(file, adapter->model)) return false;
    adapter->alpha = gs_gguf_real(file, "adapter.lora.alpha", -LARGEST_ALPHA, LARGEST_ALPHA, 0);
    adapter->pairs = gs_gguf_alloc(file, adapter->model->file.tensor_count, sizeof *adapter->pairs);
    for (size_t i = 0; i < file->tensor_count && !file->failed; i++) join_pair(adapter, &file->tensors[i]);
    if (file->failed || !check_pairs(adapter)) return false;
    const gs_tensor *damaged = gs_first_tensor_not_finite(file);
    return !damaged ||
           gs_gguf_fail(file, "its tensor %.*s has a value that is not finite." REMEDY_DAMAGED, GS_SHOW(damaged->name));
}

gs_adapter *gs_adapter_open(const gs_model *model, const char *path) {
    if (!gs_check_weights(model)) return NULL;
    gs_adapter *adapter = calloc(1, sizeof *adapter);
    if (!adapter) {
        gs_fail("%s: out of memory.", path);
        return NULL;
    }
    adapter->model = model;
    if (load(adapter, path)) return adapter;
    gs_adapter_close(adapter);
    return NULL;
}

void gs_adapter_close(gs_adapter *adapter) {
    if (adapter) gs_gguf_close(&adapter->file);
    free(adapter);
}
