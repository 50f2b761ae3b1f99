#pragma once

#include "model/projector.h"

/* Adds a patch's position to its features: the projector's table, stretched bilinearly so that its corners are the
 * view's. `patches` is the view's size. */
void gs_add_interpolated_position(const gs_projector *projector, gs_size patches, int x, int y, float *features);
