/* Encodes a picture: cuts it into views, runs the tower and the head on each, and puts their tokens in order. */
#include "runtime/images/encode.h"

#include <math.h>

#include "base/error.h"
#include "format/finite.h"
#include "runtime/eval.h"

typedef struct {
    const gs_projector *projector;
    const gs_processor_settings *processor;
    gs_arrangement arrangement;
    gs_bitmap overview, tiled;
    gs_arena arena;
    gs_runner tower, head;
    gs_rows patches; /* the tower's input */
    gs_batch *batches;
    int *places;   /* of the head's tokens, in their view's grid */
    float *tokens; /* the head's output */
} encoder;

/* View -1 is the overview, and the tiles follow row by row. */
typedef struct {
    const uint8_t *corner;
    size_t stride;
    gs_size size;
} view;

static view view_of(const encoder *e, int index) {
    if (index < 0) return (view){e->overview.rgb, 3 * (size_t)e->overview.width, e->arrangement.overview.canvas};
    const gs_size size = gs_tile_size(&e->arrangement);
    const size_t stride = 3 * (size_t)e->tiled.width, row = index / e->arrangement.columns,
                 column = index % e->arrangement.columns;
    return (view){e->tiled.rgb + row * size.height * stride + 3 * column * size.width, stride, size};
}

static bool prepare(encoder *e, const gs_projector *projector, const gs_bitmap *image) {
    *e = (encoder){projector, .processor = &projector->processor};
    const gs_arrangement *a = &e->arrangement;
    const gs_filter filter = e->processor->filter;
    gs_bitmap picture = *image;
    if (!gs_arrange(e->processor, (gs_size){image->width, image->height}, &e->arrangement)) return false;
    for (int i = 0; i < a->first_count; i++)
        if (!gs_frame_bitmap(&picture, &a->first[i], filter, &e->arena, &picture)) return false;
    return gs_frame_bitmap(&picture, &a->overview, filter, &e->arena, &e->overview) &&
           (!a->columns || gs_frame_bitmap(&picture, &a->tiled, filter, &e->arena, &e->tiled));
}

/* Writes [channel][row][column] of a part of a view, and returns its end. */
static float *normalize(const encoder *e, const view *v, int left, int top, gs_size size, float *out) {
    for (int c = 0; c < 3; c++)
        for (int y = top; y < top + size.height; y++)
            for (int x = left; x < left + size.width; x++)
                *out++ =
                    (v->corner[y * v->stride + 3 * x + c] / 255.f - e->processor->mean[c]) / e->processor->deviation[c];
    return out;
}

bool gs_prepare_image(const gs_projector *projector, const gs_bitmap *image, float *pixels) {
    encoder e;
    const bool done = prepare(&e, projector, image);
    if (done) {
        for (int i = -1; i < gs_tile_count(&e.arrangement); i++) {
            const view v = view_of(&e, i);
            pixels = normalize(&e, &v, 0, 0, v.size, pixels);
        }
    }
    gs_arena_free(&e.arena);
    return done;
}

static gs_size patches_of(const encoder *e, gs_size size) {
    return (gs_size){size.width / e->processor->patch, size.height / e->processor->patch};
}

static gs_row *row_at(const encoder *e, int index) {
    return &e->batches[index / GS_MAX_BATCH].rows[index % GS_MAX_BATCH];
}

static void add_patch(const encoder *e, const view *v, gs_row row, int x, int y) {
    const gs_size patches = patches_of(e, v->size);
    const int side = e->projector->table_side, patch = e->processor->patch;
    /* Learned positions are stretched over a view of any shape. */
    row.token = (int)((int64_t)y * side / patches.height * side + (int64_t)x * side / patches.width) +
                !!e->projector->class_token;
    row.position[1] = y;
    row.position[2] = x;
    *row_at(e, row.index) = row;
    normalize(e, v, x * patch, y * patch, (gs_size){patch, patch}, gs_row_at(e->patches, row.index));
}

/* Patches go window by window, and within a window token by token. Both are then runs of rows. Returns their count. */
static int add_patches(const encoder *e, const view *v) {
    const gs_size patches = patches_of(e, v->size);
    const int merge = e->processor->merge, columns = patches.width / merge, rows = patches.height / merge;
    const int window = e->projector->window ? e->projector->window : GS_MAX(columns, rows);
    gs_row row = {.groups = {{0, patches.width * patches.height + !!e->projector->class_token}}};
    for (int top = 0; top < rows; top += window)
        for (int left = 0; left < columns; left += window) {
            const int width = GS_MIN(window, columns - left), tokens = width * GS_MIN(window, rows - top);
            row.groups[GS_MASK_IMAGE_WINDOW - 1] = (gs_range){row.index, row.index + tokens * merge * merge};
            for (int token = 0; token < tokens; token++) {
                const int x = left + token % width, y = top + token / width;
                e->places[row.index / (merge * merge)] = y * columns + x;
                for (int i = 0; i < merge * merge; i++, row.index++)
                    add_patch(e, v, row, x * merge + i % merge, y * merge + i / merge);
            }
        }
    *row_at(e, row.index) = row; /* for a class token, whose patch is zeros */
    memset(gs_row_at(e->patches, row.index), 0, e->patches.stride * sizeof(float));
    return row.index;
}

static bool run(const encoder *e, gs_runner *runner, int rows, float *output) {
    const int count = GS_CEIL_DIV(rows, GS_MAX_BATCH);
    for (int i = 0; i < count; i++) {
        e->batches[i].count = GS_MIN(rows - i * GS_MAX_BATCH, GS_MAX_BATCH);
        e->batches[i].selected_count = i ? 0 : e->processor->queries;
    }
    return gs_runner_run(runner, e->batches, count, output);
}

/* A quarter each for the sines and the cosines of the column, and then of the row. */
static void prepare_resampler(const encoder *e, int patches) {
    const gs_rows sinusoidal = gs_runner_input(&e->head, GS_SINUSOIDAL);
    const int quarter = (int)sinusoidal.stride / 4;
    for (int i = 0; i < quarter; i++) {
        const float frequency = (float)pow(10000, -(double)i / quarter);
        for (int patch = 0; patch < patches; patch++)
            for (int half = 0; half < 2; half++) {
                float *sine = gs_row_at(sinusoidal, patch) + 2 * half * quarter + i;
                const float angle = (float)row_at(e, patch)->position[2 - half] * frequency;
                sine[0] = sinf(angle);
                sine[quarter] = cosf(angle);
            }
    }
    for (int i = 0; i < e->processor->queries; i++) {
        *row_at(e, i) = (gs_row){.token = i, .index = i, .groups = {{0, patches}}};
        e->places[i] = i;
    }
}

static bool encode_view(encoder *e, const view *v) {
    const gs_projector *p = e->projector;
    const int patches = add_patches(e, v);
    float *features = gs_runner_input(&e->head, GS_FEATURES).first;
    memset(features, 0, (size_t)patches * p->width * sizeof(float));
    if (p->class_token) memcpy(features + (size_t)patches * p->width, p->class_token, p->width * sizeof(float));
    if (!run(e, &e->tower, patches + !!p->class_token, features)) return false;
    if (e->processor->queries) prepare_resampler(e, patches);
    return run(e, &e->head, patches / (e->processor->merge * e->processor->merge), e->tokens);
}

/* Where a view's token goes among the picture's; -1 in the margin. */
static int place_of(const encoder *e, int index, gs_size grid, int place) {
    const gs_arrangement *a = &e->arrangement;
    const int each = grid.width * grid.height;
    if (e->processor->scheme == GS_TILES) return (index < 0 ? gs_tile_count(a) : index) * each + place;
    if (index < 0 || !e->processor->ends_rows) return (index + 1) * each + place;
    const gs_size joined = gs_joined_grid(e->processor, a);
    const int x = index % a->columns * grid.width + place % grid.width - a->margin.width;
    const int y = index / a->columns * grid.height + place / grid.width - a->margin.height;
    return x < 0 || x >= joined.width || y < 0 || y >= joined.height ? -1 : each + y * (joined.width + 1) + x;
}

static bool take_memory(encoder *e, gs_context *context) {
    const gs_size overview = patches_of(e, e->arrangement.overview.canvas),
                  tile = patches_of(e, gs_tile_size(&e->arrangement));
    const int patches = GS_MAX(overview.width * overview.height, tile.width * tile.height) + 1;
    const int tokens = GS_MAX(GS_CEIL_DIV(patches, e->processor->merge * e->processor->merge), e->processor->queries);
    const gs_cache_types types = {{GS_F32, GS_F32}}; /* a tower's keys and values may outgrow F16 */
    const gs_projector *p = e->projector;
    if (!gs_open_vision(context, p, &p->tower, (gs_extent){1, patches, patches, types}, &e->tower) ||
        !gs_open_vision(context, p, &p->head, (gs_extent){1, patches, tokens, types}, &e->head))
        return false;
    e->patches = gs_runner_input(&e->tower, GS_PATCHES);
    e->batches = GS_NEW(&e->arena, gs_batch, GS_CEIL_DIV(patches, GS_MAX_BATCH));
    e->places = GS_NEW(&e->arena, int, tokens);
    e->tokens = GS_NEW(&e->arena, float, (size_t)tokens * p->model->width);
    return e->batches && e->places && e->tokens;
}

static bool is_wanted(const encoder *e, int index, gs_size grid, gs_range wanted) {
    for (int i = 0; i < grid.width * grid.height; i++) {
        const int place = place_of(e, index, grid, i);
        if (place >= wanted.first && place < wanted.end) return true;
    }
    return false;
}

static bool encode_views(encoder *e, gs_range wanted, float *embeddings) {
    const size_t width = e->projector->model->width;
    wanted.end = GS_MIN(wanted.end, gs_token_count(e->processor, &e->arrangement));
    if (e->processor->ends_rows) /* the rows' ends are the tokens that no view fills */
        for (int i = wanted.first; i < wanted.end; i++)
            memcpy(embeddings + i * width, e->projector->row_end, width * sizeof(float));
    for (int index = -1; index < gs_tile_count(&e->arrangement); index++) {
        const view v = view_of(e, index);
        const gs_size grid = gs_token_grid(e->processor, v.size);
        if (!is_wanted(e, index, grid, wanted)) continue;
        if (!encode_view(e, &v)) return false;
        for (int i = 0; i < grid.width * grid.height; i++) {
            const int place = place_of(e, index, grid, e->places[i]);
            if (place >= 0) memcpy(embeddings + place * width, e->tokens + i * width, width * sizeof(float));
        }
    }
    return gs_are_finite(embeddings + wanted.first * width, (wanted.end - wanted.first) * width) ||
           gs_fail("%s: a picture's tokens are not finite, so its weights are damaged." GS_REMEDY_DAMAGED,
                   e->projector->file.path);
}

bool gs_encode_tokens(gs_context *context, const gs_projector *projector, const gs_bitmap *image, gs_range wanted,
                      float *embeddings) {
    encoder e;
    const bool done = prepare(&e, projector, image) && take_memory(&e, context) && encode_views(&e, wanted, embeddings);
    gs_runner_close(&e.tower);
    gs_runner_close(&e.head);
    gs_arena_free(&e.arena);
    return done;
}

bool gs_encode_image(gs_context *context, const gs_projector *projector, const gs_bitmap *image, float *embeddings) {
    return gs_check_projector(context, projector) &&
           gs_encode_tokens(context, projector, image, (gs_range){0, INT32_MAX}, embeddings);
}
