/* A projector file: a vision tower, a head that turns its patches into the text model's tokens, and how pictures are
 * prepared for them. */
#pragma once

#include "model/model.h"
#include "model/settings.h"
#include "model/weights.h"
#include "pictures/arrange.h"

/* The buffers that are filled before a plan runs. */
enum {
    GS_PATCHES = 0,  /* the tower's: [channel][row][column] of each patch's pixels */
    GS_FEATURES = 1, /* what the tower adds to, and the head reads: there a row is a token's patches, side by side */
    GS_WAVES = 2,    /* a resampler's: sines and cosines of each patch's column and row */
};

typedef struct {
    const char *name; /* in clip.projector_type */
    gs_scheme scheme;
    bool rotates;      /* RoPE by row and column, in place of learned positions */
    bool norms_by_rms; /* and not LayerNorm */
    const char *token; /* one that its text model must have */
} gs_projector_kind;

struct gs_projector {
    gs_gguf file;
    const gs_model *model;
    const gs_projector_kind *kind;
    gs_processor_settings processor;
    gs_plan tower, head;
    int width;                /* the tower's */
    int table_side;           /* learned positions along a view */
    int window;               /* tokens along a window of attention; 0 if there are none */
    const float *class_token; /* [width], or NULL. It is the tower's last row, and the first of the positions */
    const float *row_end;     /* [the model's width], or NULL */
};

/* Builds both plans, once the kind and the processor's settings are known. */
void gs_plan_tower(gs_projector *projector, gs_settings *settings, gs_weights *weights);
