/* Which steps of a model run on a device, and their weights there. */
#pragma once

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
};

/* Makes a warning of the last error, unless the device was demanded. Returns whether the CPU may take over. */
bool gs_fall_back(bool is_demanded, char warning[GS_WARNING_BYTES]);
