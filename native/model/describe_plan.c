/* A text model's plan as JSON, so that calibration runs any family without knowing it. */
#include "base/json.h"
#include "model/model.h"

static void write_key(gs_json *json, const char *key) {
    gs_json_next(json);
    gs_json_printf(json, "\"%s\":", key);
}

static void write_view(gs_json *json, gs_view view) {
    if (view.width)
        gs_json_printf(json, "{\"buffer\":%d,\"column\":%d,\"width\":%d,\"stride\":%d}", view.buffer, view.column,
                       view.width, view.stride);
    else gs_json_printf(json, "null");
}

/* A tensor's rows by its name, or else the values themselves. */
static void write_weight(gs_json *json, const gs_weight *weight) {
    if (weight->tensor) {
        gs_json_printf(json, "{\"name\":");
        gs_json_string(json, weight->tensor->name);
        gs_json_printf(json, ",\"first\":%d,\"rows\":%d,\"experts\":%d}", weight->first_row, weight->rows,
                       weight->count);
        return;
    }
    gs_json_printf(json, "[");
    for (int i = 0; i < weight->columns; i++) {
        gs_json_next(json);
        gs_json_real(json, gs_floats_of(weight)[i]);
    }
    gs_json_printf(json, "]");
}

static void write_arg(gs_json *json, const gs_arg *arg, const gs_args *args) {
    const void *field = (const char *)args + arg->offset;
    switch (arg->type) {
    case GS_ARG_FLAG: gs_json_printf(json, "%s", *(const bool *)field ? "true" : "false"); break;
    case GS_ARG_INTEGER: gs_json_printf(json, "%d", *(const int *)field); break;
    case GS_ARG_REAL: gs_json_real(json, *(const float *)field); break;
    case GS_ARG_CHOICE: gs_json_printf(json, "\"%s\"", arg->choices[*(const int *)field]); break;
    }
}

static void write_step(gs_json *json, const gs_step *step) {
    const gs_op_description *op = gs_describe_op(step->op);
    gs_json_printf(json, "{\"op\":\"%s\",\"layer\":%d,\"accumulates\":%s,\"scale\":", gs_op_name(step->op), step->layer,
                   step->accumulates ? "true" : "false");
    gs_json_real(json, step->scale);
    if (step->state) gs_json_printf(json, ",\"state\":%d", step->state->number);
    gs_json_printf(json, ",\"in\":[");
    for (int i = 0; i < GS_MAX_INPUTS; i++) {
        gs_json_next(json);
        write_view(json, step->in[i]);
    }
    gs_json_printf(json, "],\"out\":");
    write_view(json, step->out);
    gs_json_printf(json, ",\"weights\":{");
    for (int i = 0; i < GS_MAX_WEIGHTS; i++) {
        if (!step->weights[i].rows) continue;
        write_key(json, op->weights[i]);
        write_weight(json, &step->weights[i]);
    }
    gs_json_printf(json, "},\"args\":{");
    for (const gs_arg *arg = op->args; arg < op->args + GS_MAX_ARGS && arg->name; arg++) {
        write_key(json, arg->name);
        write_arg(json, arg, &step->args);
    }
    gs_json_printf(json, "}}");
}

static void write_state(gs_json *json, const gs_state *state) {
    gs_json_printf(json, "{\"kv_heads\":%d,\"key_size\":%d,\"value_size\":%d,\"window\":%d,\"floats\":%d}",
                   state->kv_heads, state->head_sizes[GS_KEYS], state->head_sizes[GS_VALUES], state->window,
                   state->floats);
}

char *gs_describe_plan(const gs_model *model) {
    if (!gs_check_weights(model)) return NULL;
    const gs_plan *plan = &model->plan;
    gs_json json = {0};
    gs_json_printf(&json,
                   "{\"short_context\":%d,\"window_radius\":%d,\"pooling\":\"%s\",\"type_rows\":", model->short_context,
                   model->embedder.window_radius, gs_pooling_name(model->embedder.poolings[0]));
    write_view(&json, gs_named_view(plan, GS_TYPE_ROWS));
    gs_json_printf(&json, ",\"states\":[");
    for (int i = 0; i < plan->state_count; i++) {
        gs_json_next(&json);
        write_state(&json, plan->states[i]);
    }
    gs_json_printf(&json, "],\"steps\":[");
    for (int i = 0; i < plan->step_count; i++) {
        gs_json_next(&json);
        write_step(&json, &plan->steps[i]);
    }
    gs_json_printf(&json, "]}");
    return gs_json_finish(&json);
}
