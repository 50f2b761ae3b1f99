/* RoPE's frequencies, with their scaling, as angle steps. */
#pragma once

#include "model/model.h"
#include "model/settings.h"
#include "model/weights.h"

/* Also sets the model's short_context. */
gs_step gs_scaled_angles(gs_model *model, gs_settings *settings, gs_weights *weights);

gs_step gs_plain_angles(gs_model *model, float base);

/* Gives each pair of such a step the axis that rope.dimension_sections says. */
void gs_share_out_axes(gs_model *model, gs_settings *settings, gs_step *angles);
