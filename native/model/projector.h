/* A projector file: a vision tower, a head that turns its patches into the text model's tokens, and how pictures are
 * prepared for them. */
#pragma once

#include "model/builder.h"
#include "model/model.h"
#include "pictures/arrange.h"

/* The plans' named buffers. The features are also the tower's output: it adds to what the caller puts there. Any other
 * input of the head's that the tower has too is copied from there. */
#define GS_PATCHES "patches"       /* the tower's: [channel][row][column] of each patch's pixels */
#define GS_FEATURES "features"     /* in the head, a row is a token's patches, side by side */
#define GS_SINUSOIDAL "sinusoidal" /* a resampler's: sines and cosines of each patch's column and row */
#define GS_TOKENS "tokens"         /* the head's output */

/* A kind of projector. The build lists each `const gs_tower gs_tower_NAME =` that it finds in towers/. */
typedef struct {
    const char *name;  /* in clip.projector_type */
    const char *token; /* one that its text model must have, or NULL */
    bool has_sections; /* its text model must have M-RoPE */
    /* Sets the scheme, and whatever else differs from the settings that all kinds have. */
    void (*read_processor)(gs_settings *s, gs_processor_settings *processor);
    void (*encode)(gs_builder *b, gs_projector *projector, gs_value patches, gs_value features);
    gs_value (*project)(gs_builder *b, gs_projector *projector, gs_value features);
} gs_tower;

struct gs_projector {
    gs_gguf file;
    const gs_model *model;
    const gs_tower *kind;
    gs_processor_settings processor;
    gs_plan tower, head;
    int width;                        /* the tower's */
    int table_side;                   /* learned positions along a view */
    int window;                       /* tokens along a window of attention; 0 if there are none */
    const float *class_token;         /* [width], or NULL. It is the tower's last row, and the first of the positions */
    const float *row_end;             /* [the model's width], or NULL */
    gs_weight interpolated_positions; /* a table that is stretched over a view before the tower runs; may be absent */
    const char *warning;
};
