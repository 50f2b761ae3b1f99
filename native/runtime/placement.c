#include "runtime/placement.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/error.h"
#include "runtime/overrides.h"

bool gs_fall_back(bool is_demanded, char warning[GS_WARNING_BYTES]) {
    if (!is_demanded)
        snprintf(warning, GS_WARNING_BYTES, "%.1100s The CPU runs instead; -ngl 0 chooses it outright.", gs_error());
    return !is_demanded;
}

typedef struct {
    gs_placement_options options;
    gs_rules rules;
    const gs_gguf *files[2]; /* the model's and the projector's */
    const gs_rule **matches[2];
    const gs_device *device;
    bool is_demanded;
} request;

static bool names_cpu(const char *name) { return !strcasecmp(name, "CPU") || !strcasecmp(name, "none"); }

static bool refuse_absent(const gs_devices *devices, const char *wish) {
    if (!devices->has_backend)
        return gs_fail(
            "%s, but this build has no GPU back end. Build one with `scons cuda=1` or `sycl=1`, or use the CPU.", wish);
    char names[GS_COUNT(devices->all) * (sizeof devices->all->name + 2) + 1] = "";
    for (int i = 0; i < devices->count; i++) strcat(strcat(names, ", "), devices->all[i].name);
    return gs_fail("%s, but there is only: CPU%s. %s", wish, names,
                   *devices->faults ? devices->faults : "Use one of those.");
}

static bool name_device(request *r, const char *what, const char *name) {
    const gs_devices *devices = gs_find_devices();
    const gs_device *named = devices->all;
    while (named < devices->all + devices->count && strcasecmp(named->name, name)) named++;
    r->is_demanded = true;
    char wish[160];
    snprintf(wish, sizeof wish, "%s \"%.100s\"", what, name);
    if (named == devices->all + devices->count) return refuse_absent(devices, wish);
    if (r->device && r->device != named)
        return gs_fail("%s, but the model is on %s. Use one device and the CPU.", wish, r->device->name);
    return (r->device = named);
}

/* Leaves no device if the CPU is to run it all. A device that is no GPU is slower than our own kernels. */
static bool choose_device(request *r) {
    const char *name = r->options.device && *r->options.device ? r->options.device : "auto";
    if (names_cpu(name)) r->options.gpu_layers = 0;
    else if (strcmp(name, "auto") && !name_device(r, "--device names", name)) return false;
    for (const gs_rule *rule = r->rules.all; rule < r->rules.all + r->rules.count; rule++)
        if (!names_cpu(rule->buffer) && !name_device(r, "-ot names the buffer", rule->buffer)) return false;
    if (r->device || !r->options.gpu_layers) return true;
    const gs_devices *devices = gs_find_devices();
    r->is_demanded = r->options.gpu_layers > 0;
    for (int i = 0; !r->device && i < devices->count; i++)
        if (devices->all[i].facts.is_gpu) r->device = &devices->all[i];
    if (!r->device && r->is_demanded && devices->count) r->device = devices->all;
    if (!r->device && r->is_demanded) return refuse_absent(devices, "-ngl asks for a GPU");
    return r->device || !*devices->faults || gs_fail("%s", devices->faults);
}

/* A step's tensors stay together. They follow any rule that matches one of them, and the CPU wins a tie. */
static bool follow_rules(const request *r, int file, const gs_plan *plan, gs_step step, bool on_device) {
    const gs_arrays own = gs_arrays_of(plan, &step);
    for (size_t i = 0; own.count && i < r->files[file]->tensor_count; i++) {
        const gs_tensor *tensor = &r->files[file]->tensors[i];
        for (int k = 0; r->matches[file][i] && k < own.count; k++) {
            if ((uintptr_t)own.all[k].data - (uintptr_t)tensor->data >= tensor->bytes) continue;
            if (names_cpu(r->matches[file][i]->buffer)) return false;
            on_device = true;
        }
    }
    return on_device;
}

/* -ngl counts from the last layer. What lies outside the layers comes after them all. */
static bool follow_layers(const request *r, int file, const gs_plan *plan, const gs_step *step) {
    const int32_t wanted = r->options.gpu_layers < 0 ? INT32_MAX : r->options.gpu_layers;
    return wanted > (file ? 0 : plan->attention.layers - step->block);
}

static bool place_plan(gs_placement *p, const request *r, int file, const gs_plan *plan, gs_placed *placed) {
    *placed = (gs_placed){.is_demanded = r->is_demanded, .on_device = GS_NEW(&p->arena, bool, plan->step_count)};
    bool cache_on_device = false;
    for (int i = 0; placed->on_device && i < plan->step_count; i++) {
        const gs_step *step = &plan->steps[i];
        placed->on_device[i] = step->kind == GS_STEP_ATTENTION
                                   ? cache_on_device
                                   : follow_rules(r, file, plan, *step, follow_layers(r, file, plan, step));
        if (step->kind == GS_STEP_ROPE) cache_on_device = placed->on_device[i];
    }
    return placed->on_device && gs_upload_plan(plan, placed, &p->weights, &p->arena);
}

static bool use_device(gs_placement *p, const request *r) {
    return gs_device_open(&p->weights, r->device) && place_plan(p, r, 0, &p->model->plan, &p->text) &&
           (!p->projector || (place_plan(p, r, 1, &p->projector->tower, &p->tower) &&
                              place_plan(p, r, 1, &p->projector->head, &p->head)));
}

static bool read_request(gs_placement *p, request *r) {
    if (r->options.size != sizeof r->options)
        return gs_fail("placement options must start from GS_PLACEMENT_DEFAULTS.");
    if (r->options.gpu_layers < -1)
        return gs_fail("the number of GPU layers is %d; it must be 0 or more, or -1.", r->options.gpu_layers);
    if (p->projector && p->projector->model != p->model)
        return gs_fail("the projector was opened against another model.");
    for (int i = 0; i < 2; i++)
        if (r->files[i] && !(r->matches[i] = GS_NEW(&p->arena, const gs_rule *, r->files[i]->tensor_count)))
            return false;
    return gs_parse_rules(r->options.overrides, &r->rules, &p->arena) &&
           gs_match_rules(&r->rules, r->files, r->matches);
}

gs_placement *gs_place(const gs_model *model, const gs_projector *projector, const gs_placement_options *options) {
    gs_placement *p = calloc(1, sizeof *p);
    if (!p) return gs_fail("out of memory."), NULL;
    p->model = model, p->projector = projector;
    request r = {options ? *options : (gs_placement_options)GS_PLACEMENT_DEFAULTS,
                 .files = {&model->file, projector ? &projector->file : NULL}};
    const bool is_understood = read_request(p, &r);
    if (is_understood && choose_device(&r) && (!r.device || use_device(p, &r))) return p;
    gs_device_close(&p->weights);
    p->text = p->tower = p->head = (gs_placed){0};
    if (is_understood && gs_fall_back(r.is_demanded, p->warning)) return p;
    gs_placement_free(p);
    return NULL;
}

void gs_placement_free(gs_placement *placement) {
    if (!placement) return;
    gs_device_close(&placement->weights);
    gs_arena_free(&placement->arena);
    free(placement);
}
