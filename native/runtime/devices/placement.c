#include "runtime/devices/placement.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/error.h"
#include "runtime/devices/overrides.h"
#include "runtime/devices/self_check.h"
#include "runtime/options.h"

bool gs_fall_back(bool is_demanded, char warning[GS_WARNING_BYTES]) {
    if (!is_demanded)
        snprintf(warning, GS_WARNING_BYTES, "%.1100s The CPU runs instead; -ngl 0 chooses it outright.", gs_error());
    return !is_demanded;
}

enum { MODEL, PROJECTOR, FILES };

typedef struct {
    gs_placement_options options;
    gs_rules rules;
    const gs_gguf *files[FILES];
    const gs_rule **matches[FILES]; /* for each tensor */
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
    r->device = named;
    return true;
}

static const gs_device *first_gpu(const gs_devices *devices) {
    for (int i = 0; i < devices->count; i++)
        if (devices->all[i].facts.is_gpu) return &devices->all[i];
    return NULL;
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
    r->device = first_gpu(devices);
    if (!r->device && r->is_demanded && devices->count) r->device = devices->all;
    if (!r->device && r->is_demanded) return refuse_absent(devices, "-ngl asks for a GPU");
    return r->device || !*devices->faults || gs_fail("%s", devices->faults);
}

/* A step's tensors stay together. They follow any rule that matches one of them, and the CPU wins a tie. */
static bool follow_rules(const request *r, int file, const gs_step *step, bool on_device) {
    for (const gs_weight *weight = step->weights; weight < step->weights + GS_MAX_WEIGHTS; weight++) {
        const gs_rule *rule = weight->tensor ? r->matches[file][weight->tensor - r->files[file]->tensors] : NULL;
        if (!rule) continue;
        if (names_cpu(rule->buffer)) return false;
        on_device = true;
    }
    return on_device;
}

/* -ngl counts from the last layer. What lies outside the layers comes after them all. A projector goes as a whole. */
static bool follow_layers(const request *r, int file, const gs_plan *plan, const gs_step *step) {
    const int32_t wanted = r->options.gpu_layers < 0 ? INT32_MAX : r->options.gpu_layers;
    if (file == PROJECTOR) return wanted > 0;
    return wanted > (step->layer == GS_NO_LAYER ? plan->layer_count : plan->layer_count - 1 - step->layer);
}

/* A state never moves, so the first step that names it decides for the others. */
static bool place_plan(gs_placement *p, const request *r, int file, const gs_plan *plan, gs_placed *placed) {
    *placed = (gs_placed){.is_demanded = r->is_demanded, .on_device = GS_NEW(&p->arena, bool, plan->step_count)};
    const bool **side_of_state = GS_NEW(&p->arena, const bool *, plan->state_count);
    if (!placed->on_device || !side_of_state) return false;
    for (int i = 0; i < plan->step_count; i++) {
        const gs_step *step = &plan->steps[i];
        placed->on_device[i] = follow_rules(r, file, step, follow_layers(r, file, plan, step));
        if (!step->state) continue;
        const bool **side = &side_of_state[step->state->number];
        if (*side) placed->on_device[i] = **side;
        else *side = &placed->on_device[i];
    }
    return gs_upload_plan(plan, placed, &p->weights, &p->arena);
}

static bool use_device(gs_placement *p, const request *r) {
    if (!gs_check_device(r->device) || !gs_device_open(&p->weights, r->device) ||
        !place_plan(p, r, MODEL, &p->model->plan, &p->text))
        return false;
    return !p->projector || (place_plan(p, r, PROJECTOR, &p->projector->tower, &p->tower) &&
                             place_plan(p, r, PROJECTOR, &p->projector->head, &p->head));
}

static bool read_request(gs_placement *p, request *r, const gs_placement_options *given) {
    if (!gs_read_options(&r->options, given, "GS_PLACEMENT_DEFAULTS")) return false;
    if (r->options.gpu_layers < -1)
        return gs_fail("the number of GPU layers is %d; it must be 0 or more, or -1.", r->options.gpu_layers);
    if (p->projector && p->projector->model != p->model)
        return gs_fail("the projector was opened against another model.");
    for (int i = 0; i < FILES; i++) {
        if (!r->files[i]) continue;
        r->matches[i] = GS_NEW(&p->arena, const gs_rule *, r->files[i]->tensor_count);
        if (!r->matches[i]) return false;
    }
    return gs_parse_rules(r->options.overrides, &r->rules, &p->arena) &&
           gs_match_rules(&r->rules, r->files, r->matches);
}

static void leave_device(gs_placement *p) {
    gs_device_close(&p->weights);
    p->text = p->tower = p->head = (gs_placed){0};
}

gs_placement *gs_place(const gs_model *model, const gs_projector *projector, const gs_placement_options *options) {
    if (!gs_check_weights(model)) return NULL;
    gs_placement *p = calloc(1, sizeof *p);
    if (!p) {
        gs_fail("out of memory.");
        return NULL;
    }
    pthread_mutex_init(&p->lock, NULL);
    p->model = model;
    p->projector = projector;
    request r = {GS_PLACEMENT_DEFAULTS, .files = {&model->file, projector ? &projector->file : NULL}};
    const bool is_understood = read_request(p, &r, options);
    if (is_understood && choose_device(&r) && (!r.device || use_device(p, &r))) return p;
    leave_device(p);
    if (is_understood && gs_fall_back(r.is_demanded, p->warning)) return p;
    gs_placement_free(p);
    return NULL;
}

void gs_placement_free(gs_placement *placement) {
    if (!placement) return;
    gs_device_close(&placement->weights);
    gs_arena_free(&placement->arena);
    pthread_mutex_destroy(&placement->lock);
    free(placement);
}

void gs_hold_placement(const gs_placement *placement, char warning[GS_WARNING_BYTES]) {
    gs_placement *p = (gs_placement *)placement;
    pthread_mutex_lock(&p->lock);
    p->holders++;
    strcpy(warning, p->warning);
    pthread_mutex_unlock(&p->lock);
}

void gs_release_placement(const gs_placement *placement, const char *fallback) {
    gs_placement *p = (gs_placement *)placement;
    pthread_mutex_lock(&p->lock);
    if (!--p->holders && fallback) {
        leave_device(p);
        strcpy(p->warning, fallback);
    }
    pthread_mutex_unlock(&p->lock);
}
