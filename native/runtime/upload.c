#include "runtime/upload.h"

static void add(gs_arrays *to, gs_array array) {
    if (array.data) to->all[to->count++] = array;
}

gs_arrays gs_arrays_of(const gs_plan *plan, gs_step *step) {
    gs_arrays a = {0};
#define ADD(field, items) add(&a, (gs_array){&step->field, step->field, (items) * sizeof *step->field})
    switch (step->kind) {
    case GS_STEP_GATHER:
    case GS_STEP_MATMUL:
    case GS_STEP_GATED:
    case GS_STEP_EXPERTS:
        for (int i = 0; i < step->part_count; i++) {
            const size_t rows = (size_t)step->parts[i].rows * (step->kind == GS_STEP_EXPERTS ? plan->experts : 1);
            ADD(parts[i].data, rows * gs_row_bytes(&step->parts[i])), ADD(parts[i].bias, rows);
        }
        break;
    case GS_STEP_ANGLES:
        for (int i = 0; i < 2; i++) ADD(frequencies[i], plan->attention.rope_pairs);
        ADD(axes, plan->attention.rope_pairs);
        break;
    case GS_STEP_NORM: ADD(gain, plan->widths[step->in]), ADD(shift, plan->widths[step->in]); break;
    case GS_STEP_ROPE: ADD(q_gain, plan->attention.head_size), ADD(k_gain, plan->attention.head_size); break;
    default: break;
    }
    return a;
}

typedef struct {
    gs_array host;
    void *copy;
} upload;

/* All room is taken first, so that a model which does not fit is refused at once. */
bool gs_upload_plan(const gs_plan *plan, gs_placed *placed, gs_device_arena *weights, gs_arena *arena) {
    upload *uploads = GS_NEW(arena, upload, (size_t)plan->step_count * GS_MAX_ARRAYS), *end = uploads;
    if (!uploads || !(placed->steps = GS_NEW(arena, gs_step, plan->step_count))) return false;
    for (int i = 0; i < plan->step_count; i++) {
        placed->steps[i] = plan->steps[i];
        if (!placed->on_device[i]) continue;
        placed->device = weights->device;
        const gs_arrays own = gs_arrays_of(plan, &placed->steps[i]);
        for (const gs_array *a = own.all; a < own.all + own.count; a++) {
            upload *same = uploads;
            while (same < end && (same->host.data != a->data || same->host.bytes != a->bytes)) same++;
            if (same == end) *end++ = (upload){*a, gs_device_alloc(weights, a->bytes)};
            memcpy(a->field, &same->copy, sizeof same->copy);
        }
    }
    bool done = gs_device_had_room(weights, "the weights", "Put fewer layers on it with -ngl, or use a smaller type.");
    for (const upload *u = uploads; done && u < end; u++)
        done = gs_device_copy(weights, u->copy, u->host.data, u->host.bytes);
    return done;
}
