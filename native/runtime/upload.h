/* Puts what a plan's steps read on a device. */
#pragma once

#include "runtime/devices.h"

enum { GS_MAX_ARRAYS = 2 * GS_MAX_MATRICES };

/* Something that a step reads, and the step's field that points to it. */
typedef struct {
    void *field;
    const void *data;
    size_t bytes;
} gs_array;

typedef struct {
    int count;
    gs_array all[GS_MAX_ARRAYS];
} gs_arrays;

gs_arrays gs_arrays_of(const gs_plan *plan, gs_step *step);

/* A plan's steps. Those that run on the device have its addresses. */
typedef struct {
    const gs_device *device; /* NULL if all run on the CPU */
    bool is_demanded;        /* so that the CPU may not take over */
    gs_step *steps;
    bool *on_device;
} gs_placed;

/* Fills in `steps` and `device` from `on_device`. An array that several steps read is copied once. */
bool gs_upload_plan(const gs_plan *plan, gs_placed *placed, gs_device_arena *weights, gs_arena *arena);
