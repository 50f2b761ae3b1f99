/* Resizing, cropping and padding RGB bitmaps, with the bytes that Pillow gives. */
#pragma once

#include "base/memory.h"
#include "ggsmith.h"

typedef enum { GS_LANCZOS = 1, GS_BILINEAR, GS_BICUBIC } gs_filter; /* by Pillow's numbers */

typedef struct {
    int width, height;
} gs_size;

/* A picture is resized, and then laid on a canvas, which crops it or pads it. */
typedef struct {
    gs_size resized, canvas;
    int left, top; /* of the resized picture, on the canvas */
    uint8_t fill[3];
} gs_framing;

/* Computes only what the canvas shows. The result is the source itself if nothing changes, and else is in the arena. */
bool gs_frame_bitmap(const gs_bitmap *source, const gs_framing *framing, gs_filter filter, gs_arena *arena,
                     gs_bitmap *result);
