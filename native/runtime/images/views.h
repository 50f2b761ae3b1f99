/* A picture as the tower sees it. View -1 is the overview, and the tiles follow row by row. */
#pragma once

#include "model/projector.h"

enum { GS_NO_VIEW = -2 };

struct gs_views {
    const gs_projector *projector;
    gs_arrangement arrangement;
    gs_bitmap overview, tiled;
    gs_image_shape shape;
    float *embeddings; /* [tokens][the model's image_width] */
    int *missing_view; /* for each token, the view that has yet to give it; GS_NO_VIEW once it is there */
    gs_arena arena;
};

typedef struct {
    const uint8_t *corner;
    size_t stride;
    gs_size size;
} gs_picture_view;

/* Resizes the picture. Free the arena whether or not it worked. */
bool gs_views_open(gs_views *views, const gs_projector *projector, const gs_bitmap *image);

/* Makes them ready for encoding, into these embeddings. */
bool gs_views_prepare_tokens(gs_views *views, float *embeddings);

gs_picture_view gs_view_at(const gs_views *views, int index);

/* Where a view's token goes among the picture's; -1 in the margin. */
int gs_place_of(const gs_views *views, int index, int token);

/* Writes [channel][row][column] of a part of a view, and returns its end. */
float *gs_normalize(const gs_processor_settings *processor, const gs_picture_view *v, int left, int top, gs_size size,
                    float *out);
