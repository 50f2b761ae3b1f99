/* Puts the weights of a plan's steps on a device. */
#pragma once

#include "runtime/devices/devices.h"

/* A plan's steps. Those that run on the device have its addresses. */
typedef struct {
    const gs_device *device; /* NULL if all run on the CPU */
    bool is_demanded;        /* so that the CPU may not take over */
    gs_step *steps;
    bool *on_device; /* the same for all steps that name one state */
} gs_placed;

/* Fills in `steps` and `device` from `on_device`. A weight that several steps read is copied once. */
bool gs_upload_plan(const gs_plan *plan, gs_placed *placed, gs_device_arena *weights, gs_arena *arena);

/* `base` has the same plan without its low-rank terms. Gives a copy that has them too, or NULL. */
const gs_placed *gs_upload_adapters(const gs_plan *plan, const gs_placed *base, gs_device_arena *memory,
                                    gs_arena *arena);
