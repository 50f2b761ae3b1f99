#include "runtime/devices/upload.h"

typedef struct {
    const void *data;
    size_t bytes;
    void *copy;
} upload;

typedef struct {
    upload *all;
    size_t count;
    gs_device_arena *memory;
} uploads;

static void *room_for(const void *data, size_t bytes, uploads *planned) {
    for (const upload *u = planned->all; u < planned->all + planned->count; u++)
        if (u->data == data && u->bytes == bytes) return u->copy;
    void *copy = gs_device_alloc(planned->memory, bytes);
    planned->all[planned->count++] = (upload){data, bytes, copy};
    return copy;
}

/* All room is taken first, so that a model which does not fit is refused at once. */
static bool send(const uploads *planned, const char *what) {
    if (!gs_device_had_room(planned->memory, what, "Put fewer layers on it with -ngl, or use a smaller type."))
        return false;
    for (const upload *u = planned->all; u < planned->all + planned->count; u++)
        if (!gs_device_copy(planned->memory, u->copy, u->data, u->bytes)) return false;
    return true;
}

bool gs_upload_plan(const gs_plan *plan, gs_placed *placed, gs_device_arena *weights, gs_arena *arena) {
    uploads planned = {GS_NEW(arena, upload, (size_t)plan->step_count * GS_MAX_WEIGHTS), 0, weights};
    placed->steps = GS_NEW(arena, gs_step, plan->step_count);
    if (!planned.all || !placed->steps) return false;
    for (int i = 0; i < plan->step_count; i++) {
        gs_step *step = &placed->steps[i];
        *step = plan->steps[i];
        if (!placed->on_device[i]) continue;
        placed->device = weights->device;
        for (gs_weight *weight = step->weights; weight < step->weights + GS_MAX_WEIGHTS; weight++)
            if (weight->rows) weight->data = room_for(weight->data, gs_weight_bytes(weight), &planned);
    }
    return send(&planned, "the weights");
}

enum { ARRAYS_IN_TERM = 3 };

static gs_low_rank room_for_term(const gs_weight *weight, uploads *planned) {
    gs_low_rank term = weight->low_rank;
    const size_t rank = term.rank;
    if (!rank) return term;
    term.scales = room_for(term.scales, rank * sizeof *term.scales, planned);
    term.a = room_for(term.a, gs_bytes_of(term.type, weight->count * rank * weight->columns), planned);
    term.b = room_for(term.b, gs_bytes_of(term.type, rank * term.b_stride), planned);
    return term;
}

const gs_placed *gs_upload_adapters(const gs_plan *plan, const gs_placed *base, gs_device_arena *memory,
                                    gs_arena *arena) {
    uploads planned = {GS_NEW(arena, upload, (size_t)plan->step_count * GS_MAX_MATRICES * ARRAYS_IN_TERM), 0, memory};
    gs_placed *placed = GS_NEW(arena, gs_placed, 1);
    gs_step *steps = GS_NEW(arena, gs_step, plan->step_count);
    if (!planned.all || !placed || !steps) return NULL;
    for (int i = 0; i < plan->step_count; i++) {
        steps[i] = base->steps[i];
        for (int slot = 0; slot < GS_MAX_MATRICES && base->on_device[i]; slot++)
            steps[i].weights[slot].low_rank = room_for_term(&plan->steps[i].weights[slot], &planned);
    }
    *placed = *base;
    placed->steps = steps;
    return send(&planned, "the adapters") ? placed : NULL;
}
