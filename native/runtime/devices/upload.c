#include "runtime/devices/upload.h"

typedef struct {
    const void *data;
    size_t bytes;
    void *copy;
} upload;

typedef struct {
    upload *all;
    size_t count;
} uploads;

static void *room_for(const gs_weight *weight, uploads *planned, gs_device_arena *weights) {
    const size_t bytes = gs_weight_bytes(weight);
    for (const upload *u = planned->all; u < planned->all + planned->count; u++)
        if (u->data == weight->data && u->bytes == bytes) return u->copy;
    void *copy = gs_device_alloc(weights, bytes);
    planned->all[planned->count++] = (upload){weight->data, bytes, copy};
    return copy;
}

/* All room is taken first, so that a model which does not fit is refused at once. */
bool gs_upload_plan(const gs_plan *plan, gs_placed *placed, gs_device_arena *weights, gs_arena *arena) {
    uploads planned = {GS_NEW(arena, upload, (size_t)plan->step_count * GS_MAX_WEIGHTS), 0};
    placed->steps = GS_NEW(arena, gs_step, plan->step_count);
    if (!planned.all || !placed->steps) return false;
    for (int i = 0; i < plan->step_count; i++) {
        gs_step *step = &placed->steps[i];
        *step = plan->steps[i];
        if (!placed->on_device[i]) continue;
        placed->device = weights->device;
        for (gs_weight *weight = step->weights; weight < step->weights + GS_MAX_WEIGHTS; weight++)
            if (weight->rows) weight->data = room_for(weight, &planned, weights);
    }
    if (!gs_device_had_room(weights, "the weights", "Put fewer layers on it with -ngl, or use a smaller type."))
        return false;
    for (const upload *u = planned.all; u < planned.all + planned.count; u++)
        if (!gs_device_copy(weights, u->copy, u->data, u->bytes)) return false;
    return true;
}
