/* Builds a plan from values, for text models and towers alike. Once the file has failed, every call is harmless and
 * adds nothing, so a family needs no checks of its own. */
#pragma once

#include "model/settings.h"
#include "model/weights.h"

/* What a step gives, or some columns of it. Each has a buffer of its own until the plan is finished. */
typedef gs_view gs_value;

typedef struct {
    gs_gguf *file;
    gs_settings *settings;
    gs_weights *weights;
    gs_plan *plan;
    struct gs_model *model;   /* NULL in a projector */
    int width;                /* embedding_length */
    const char *layer_prefix; /* of a layer's tensors, before its number */
    const char *epsilon_key;  /* of every norm; NULL if each kind has its usual one */
    int layer;                /* the one that is being built, or GS_NO_LAYER */
    bool selected;            /* for the steps from here on */
    int step_capacity, buffer_capacity, state_capacity;
} gs_builder;

gs_builder gs_start_plan(gs_plan *plan, gs_settings *settings, gs_weights *weights);

/* Goes through the plan's layer_count layers, as in `while (gs_next_layer(b))`. Names then mean that layer's tensors.
 */
bool gs_next_layer(gs_builder *b);

/* A buffer that the caller fills before the plan runs. */
gs_value gs_input_value(gs_builder *b, const char *name, int width);

const gs_state *gs_new_state(gs_builder *b, gs_state state);

/* Appends a step whose result is a new value of this width, or one that works in place on in[0]. */
gs_value gs_emit(gs_builder *b, gs_step step, int width);
void gs_emit_in_place(gs_builder *b, gs_step step);

/* These three cost no step: they change the last one, whose result `y` must be. Only gs_scaled leaves `y` usable. */
gs_value gs_scaled(gs_builder *b, gs_value y, float scale);
void gs_add(gs_builder *b, gs_value x, gs_value y);    /* x += y */
void gs_assign(gs_builder *b, gs_value x, gs_value y); /* x = y */

/* Once all state is written, no token affects another. From there on, only the rows that are wanted go on. */
void gs_drop_unwanted_rows(gs_builder *b);

/* Values that are not needed at the same time then share a buffer. The output must be the last step's. */
void gs_finish_plan(gs_builder *b, gs_value output, const char *name);
