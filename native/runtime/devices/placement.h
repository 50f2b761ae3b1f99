/* Which steps of a model run on a device, and their weights there. */
#pragma once

#include <pthread.h>

#include "model/projector.h"
#include "runtime/devices/upload.h"

enum { GS_WARNING_BYTES = 1200 };

struct gs_placement {
    const gs_model *model;
    const gs_projector *projector;
    gs_placed text, tower, head;
    gs_device_arena weights;
    gs_arena arena;
    char warning[GS_WARNING_BYTES];
    pthread_mutex_t lock; /* of the holders; without any, of all the above too */
    int holders;
};

/* Keeps the weights on the device, for a context. `warning` gets the placement's. */
void gs_hold_placement(const gs_placement *placement, char warning[GS_WARNING_BYTES]);

/* `fallback` is the warning of a context that the CPU took over, or NULL. If no other context holds the placement, its
 * weights then leave the device for good. */
void gs_release_placement(const gs_placement *placement, const char *fallback);

/* Makes a warning of the last error, unless the device was demanded. Returns whether the CPU may take over. */
bool gs_fall_back(bool is_demanded, char warning[GS_WARNING_BYTES]);
