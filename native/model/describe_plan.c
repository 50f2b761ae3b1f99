/* A text model's plan as JSON, so that calibration runs any family without knowing it. */
#include "base/json.h"
#include "model/model.h"

static const char *const KINDS[GS_STEP_KINDS] = {"gather", "angles",    "norm",   "matmul", "gated",
                                                 "rope",   "attention", "select", "route",  "experts"};
static const char *const ACTIVATIONS[] = {"identity", "silu", "gelu", "exact_gelu", "quick_gelu", "soft_cap"};

/* Writes the name of the tensor that holds this address, and returns how far into it that lies. */
static size_t write_tensor(gs_json *json, const gs_gguf *file, const char *key, const void *address) {
    for (const gs_tensor *tensor = file->tensors; address && tensor < file->tensors + file->tensor_count; tensor++) {
        const size_t offset = (uintptr_t)address - (uintptr_t)tensor->data;
        if (offset >= tensor->bytes) continue;
        gs_json_next(json);
        gs_json_printf(json, "\"%s\":", key);
        gs_json_string(json, tensor->name);
        return offset;
    }
    return 0;
}

static void write_real(gs_json *json, const char *key, float value) {
    gs_json_printf(json, ",\"%s\":", key);
    gs_json_real(json, value);
}

static void write_parts(gs_json *json, const gs_gguf *file, const gs_step *step) {
    gs_json_printf(json, ",\"activation\":\"%s\",\"by_position\":%d,\"routes\":%d", ACTIVATIONS[step->activation],
                   step->by_position, step->routes);
    write_real(json, "scale", step->scale);
    gs_json_printf(json, ",\"parts\":[");
    for (const gs_matrix *part = step->parts; part < step->parts + step->part_count; part++) {
        gs_json_next(json);
        gs_json_printf(json, "{");
        const size_t first = write_tensor(json, file, "name", part->data) / gs_row_bytes(part);
        write_tensor(json, file, "bias", part->bias);
        gs_json_printf(json, ",\"first\":%zu,\"rows\":%d}", first, part->rows);
    }
    gs_json_printf(json, "]");
}

static void write_angles(gs_json *json, const gs_step *step, int pairs) {
    write_real(json, "magnitude", step->magnitude);
    for (int is_long = 0; is_long < 2 && step->frequencies[is_long]; is_long++) {
        gs_json_printf(json, ",\"%sfrequencies\":[", is_long ? "long_" : "");
        for (int i = 0; i < pairs; i++) gs_json_next(json), gs_json_real(json, step->frequencies[is_long][i]);
        gs_json_printf(json, "]");
    }
}

static void write_step(gs_json *json, const gs_model *model, const gs_step *step) {
    const gs_gguf *file = &model->file;
    gs_json_next(json);
    gs_json_printf(json, "{\"kind\":\"%s\",\"source\":%d,\"target\":%d,\"block\":%d,\"accumulates\":%d",
                   KINDS[step->kind], step->in, step->out, step->block, step->accumulates);
    write_real(json, "epsilon", step->epsilon);
    switch (step->kind) {
    case GS_STEP_ANGLES: write_angles(json, step, model->plan.attention.rope_pairs); break;
    case GS_STEP_NORM:
        gs_json_printf(json, ",\"centers\":%d", step->centers);
        write_tensor(json, file, "gain", step->gain), write_tensor(json, file, "shift", step->shift);
        break;
    case GS_STEP_ROPE:
        write_tensor(json, file, "q_gain", step->q_gain), write_tensor(json, file, "k_gain", step->k_gain);
        break;
    case GS_STEP_ATTENTION: gs_json_printf(json, ",\"window\":%d", step->window); break;
    case GS_STEP_SELECT:
    case GS_STEP_ROUTE: break;
    default: write_parts(json, file, step);
    }
    gs_json_printf(json, "}");
}

char *gs_describe_plan(const gs_model *model) {
    const gs_plan *plan = &model->plan;
    const gs_attention *a = &plan->attention;
    gs_json json = {0};
    gs_json_printf(
        &json,
        "{\"heads\":%d,\"kv_heads\":%d,\"rope_pairs\":%d,\"pairs_apart\":%d,\"experts_used\":%d,\"short_context\":%d",
        a->heads, a->kv_heads, a->rope_pairs, a->pairs_apart, plan->experts_used, model->short_context);
    write_real(&json, "scale", a->scale);
    gs_json_printf(&json, ",\"steps\":[");
    for (int i = 0; i < plan->step_count; i++) write_step(&json, model, &plan->steps[i]);
    gs_json_printf(&json, "]}");
    return gs_json_finish(&json);
}
