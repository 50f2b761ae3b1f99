#include "runtime/images/views.h"

#include <stdlib.h>

#include "base/error.h"

/* Keeps a copy of the result alone. What led to it stays in the scratch, and may be as large as the picture. */
static bool keep_framed(gs_views *views, const gs_bitmap *picture, const gs_framing *framing, gs_arena *scratch,
                        gs_bitmap *kept) {
    if (!gs_frame_bitmap(picture, framing, views->projector->processor.filter, scratch, kept)) return false;
    const size_t bytes = 3 * (size_t)kept->width * kept->height;
    uint8_t *copy = GS_NEW(&views->arena, uint8_t, bytes);
    if (!copy) return false;
    kept->rgb = memcpy(copy, kept->rgb, bytes);
    return true;
}

static void copy_rows(uint8_t *to, size_t to_stride, const uint8_t *from, size_t from_stride, gs_size size) {
    for (int y = 0; y < size.height; y++) memcpy(to + y * to_stride, from + y * from_stride, 3 * (size_t)size.width);
}

/* Each crop is resized by itself, so the filter reads nothing of its neighbours. */
static bool keep_crops(gs_views *views, const gs_bitmap *picture, gs_arena *scratch) {
    const gs_arrangement *a = &views->arrangement;
    const gs_size all = a->tiled.canvas, tile = gs_tile_size(a);
    uint8_t *tiles = GS_NEW(&views->arena, uint8_t, 3 * (size_t)all.width * all.height);
    uint8_t *part = GS_NEW(scratch, uint8_t, 3 * (size_t)a->crop.width * a->crop.height);
    if (!tiles || !part) return false;
    views->tiled = (gs_bitmap){all.width, all.height, tiles};
    const size_t stride = 3 * (size_t)picture->width;
    for (int i = 0; i < gs_tile_count(a); i++) {
        const int left = i % a->columns * a->crop.width, top = i / a->columns * a->crop.height;
        const gs_size size = {GS_MIN(a->crop.width, picture->width - left),
                              GS_MIN(a->crop.height, picture->height - top)};
        copy_rows(part, 3 * (size_t)size.width, picture->rgb + top * stride + 3 * (size_t)left, stride, size);
        gs_bitmap resized;
        if (!gs_frame_bitmap(&(gs_bitmap){size.width, size.height, part}, &(gs_framing){tile, tile},
                             views->projector->processor.filter, scratch, &resized))
            return false;
        const gs_picture_view place = gs_view_at(views, i);
        copy_rows(tiles + (place.corner - tiles), place.stride, resized.rgb, 3 * (size_t)tile.width, tile);
    }
    return true;
}

static bool resize(gs_views *views, gs_bitmap picture, gs_arena *scratch) {
    const gs_arrangement *a = &views->arrangement;
    for (int i = 0; i < a->first_count; i++)
        if (!gs_frame_bitmap(&picture, &a->first[i], views->projector->processor.filter, scratch, &picture))
            return false;
    if (!keep_framed(views, &picture, &a->overview, scratch, &views->overview)) return false;
    if (a->crop.width) return keep_crops(views, &picture, scratch);
    return !a->columns || keep_framed(views, &picture, &a->tiled, scratch, &views->tiled);
}

bool gs_views_open(gs_views *views, const gs_projector *projector, const gs_bitmap *image) {
    *views = (gs_views){projector};
    gs_arena scratch = {0};
    const bool done = gs_measure_image(projector, image->width, image->height, &views->shape) &&
                      gs_arrange(&projector->processor, (gs_size){image->width, image->height}, &views->arrangement) &&
                      resize(views, *image, &scratch);
    gs_arena_free(&scratch);
    return done;
}

gs_picture_view gs_view_at(const gs_views *views, int index) {
    const gs_arrangement *a = &views->arrangement;
    if (index < 0) return (gs_picture_view){views->overview.rgb, 3 * (size_t)views->overview.width, a->overview.canvas};
    const gs_size size = gs_tile_size(a);
    const size_t stride = 3 * (size_t)views->tiled.width, row = index / a->columns, column = index % a->columns;
    return (gs_picture_view){views->tiled.rgb + row * size.height * stride + 3 * column * size.width, stride, size};
}

int gs_place_of(const gs_views *views, int index, int token) {
    const gs_processor_settings *processor = &views->projector->processor;
    const gs_arrangement *a = &views->arrangement;
    const gs_size grid = gs_token_grid(processor, gs_view_at(views, index).size);
    const int each = grid.width * grid.height;
    if (processor->scheme == GS_TILES) return (index < 0 ? gs_tile_count(a) : index) * each + token;
    if (index < 0 || !processor->ends_rows) return (index + 1) * each + token;
    const gs_size joined = gs_joined_grid(processor, a);
    const int x = index % a->columns * grid.width + token % grid.width - a->margin.width;
    const int y = index / a->columns * grid.height + token / grid.width - a->margin.height;
    return x < 0 || x >= joined.width || y < 0 || y >= joined.height ? -1 : each + y * (joined.width + 1) + x;
}

bool gs_views_prepare_tokens(gs_views *views, float *embeddings) {
    const gs_projector *projector = views->projector;
    views->embeddings = embeddings;
    views->missing_view = GS_NEW(&views->arena, int, views->shape.tokens);
    if (!views->missing_view) return false;
    for (int i = 0; i < views->shape.tokens; i++) views->missing_view[i] = GS_NO_VIEW;
    for (int index = -1; index < gs_tile_count(&views->arrangement); index++) {
        const gs_size grid = gs_token_grid(&projector->processor, gs_view_at(views, index).size);
        for (int i = 0; i < grid.width * grid.height; i++) {
            const int place = gs_place_of(views, index, i);
            if (place >= 0) views->missing_view[place] = index;
        }
    }
    if (!projector->processor.ends_rows) return true;
    const size_t width = projector->model->image_width;
    for (int i = 0; i < views->shape.tokens; i++) /* the rows' ends are the tokens that no view fills */
        if (views->missing_view[i] == GS_NO_VIEW)
            memcpy(embeddings + i * width, projector->row_end, width * sizeof(float));
    return true;
}

gs_views *gs_views_create(const gs_projector *projector, const gs_bitmap *image) {
    gs_views *views = malloc(sizeof *views);
    if (!views) {
        gs_fail("out of memory.");
        return NULL;
    }
    if (gs_views_open(views, projector, image)) {
        float *embeddings =
            gs_arena_alloc(&views->arena, views->shape.tokens, projector->model->image_width * sizeof(float));
        if (embeddings && gs_views_prepare_tokens(views, embeddings)) return views;
    }
    gs_views_free(views);
    return NULL;
}

void gs_views_free(gs_views *views) {
    if (!views) return;
    gs_arena_free(&views->arena);
    free(views);
}

float *gs_normalize(const gs_processor_settings *processor, const gs_picture_view *v, int left, int top, gs_size size,
                    float *out) {
    for (int c = 0; c < 3; c++)
        for (int y = top; y < top + size.height; y++)
            for (int x = left; x < left + size.width; x++)
                *out++ = (v->corner[y * v->stride + 3 * x + c] / 255.f - processor->mean[c]) / processor->deviation[c];
    return out;
}

bool gs_prepare_image(const gs_projector *projector, const gs_bitmap *image, float *pixels) {
    gs_views views;
    const bool done = gs_views_open(&views, projector, image);
    if (done) {
        for (int i = -1; i < gs_tile_count(&views.arrangement); i++) {
            const gs_picture_view v = gs_view_at(&views, i);
            pixels = gs_normalize(&projector->processor, &v, 0, 0, v.size, pixels);
        }
    }
    gs_arena_free(&views.arena);
    return done;
}
