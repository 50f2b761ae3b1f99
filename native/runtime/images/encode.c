/* Encodes a picture: runs the tower and the head on its views. */
#include "runtime/images/encode.h"

#include <math.h>

#include "base/error.h"
#include "format/finite.h"
#include "runtime/eval.h"
#include "runtime/images/positions.h"

typedef struct {
    const gs_projector *projector;
    const gs_processor_settings *processor;
    const gs_views *views;
    gs_arena arena;
    gs_runner tower, head;
    gs_rows patches; /* the tower's input */
    gs_batch *batches;
    int *places;   /* of the head's tokens, in their view's grid */
    float *tokens; /* the head's output */
} encoder;

static gs_size patches_of(const encoder *e, gs_size size) {
    return (gs_size){size.width / e->processor->patch, size.height / e->processor->patch};
}

static gs_row *row_at(const encoder *e, int index) {
    return &e->batches[index / GS_MAX_BATCH].rows[index % GS_MAX_BATCH];
}

static void add_patch(const encoder *e, const gs_picture_view *v, gs_row row, int x, int y) {
    const gs_size patches = patches_of(e, v->size);
    const int side = e->projector->table_side, patch = e->processor->patch;
    /* Learned positions are stretched over a view of any shape. */
    row.token = (int)((int64_t)y * side / patches.height * side + (int64_t)x * side / patches.width) +
                !!e->projector->class_token;
    if (!side) row.token = x; /* Gemma 4 has one table for a patch's column, and one for its row */
    row.position[0] = row.position[1] = y;
    row.position[2] = x;
    *row_at(e, row.index) = row;
    gs_normalize(e->processor, v, x * patch, y * patch, (gs_size){patch, patch}, gs_row_at(e->patches, row.index));
}

/* Patches go window by window, and within a window token by token. Both are then runs of rows. Returns their count. */
static int add_patches(const encoder *e, const gs_picture_view *v) {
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
    for (int i = 0; i < e->processor->queries; i++) e->batches->selected[i] = i;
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

/* Patches lie token by token, so the head's wider rows are the same floats in the same order. */
static bool hand_over_to_head(encoder *e, int patches) {
    const gs_plan *tower = &e->projector->tower;
    for (int i = 0; i < tower->buffer_count; i++) {
        const gs_buffer *buffer = &tower->buffers[i];
        float *input = buffer->name && i != tower->output ? gs_runner_input(&e->head, buffer->name).first : NULL;
        if (!input) continue;
        if (!gs_runner_fetch(&e->tower, i)) return false;
        memcpy(input, gs_runner_input(&e->tower, buffer->name).first, (size_t)patches * buffer->width * sizeof(float));
    }
    return true;
}

static bool encode_view(encoder *e, const gs_picture_view *v) {
    const gs_projector *p = e->projector;
    const int patches = add_patches(e, v);
    float *features = gs_runner_input(&e->head, GS_FEATURES).first;
    memset(features, 0, (size_t)patches * p->width * sizeof(float));
    if (p->class_token) memcpy(features + (size_t)patches * p->width, p->class_token, p->width * sizeof(float));
    if (p->interpolated_positions.rows) {
        for (int i = 0; i < patches; i++) {
            const int32_t *position = row_at(e, i)->position;
            gs_add_interpolated_position(p, patches_of(e, v->size), position[2], position[1],
                                         features + (size_t)i * p->width);
        }
    }
    if (!run(e, &e->tower, patches + !!p->class_token, features) || !hand_over_to_head(e, patches)) return false;
    if (e->processor->queries) prepare_resampler(e, patches);
    return run(e, &e->head, patches / (e->processor->merge * e->processor->merge), e->tokens);
}

static bool take_memory(encoder *e, gs_context *context) {
    const gs_size overview = patches_of(e, e->views->arrangement.overview.canvas),
                  tile = patches_of(e, gs_tile_size(&e->views->arrangement));
    const int patches = GS_MAX(overview.width * overview.height, tile.width * tile.height) + 1;
    const int tokens = GS_MAX(GS_CEIL_DIV(patches, e->processor->merge * e->processor->merge), e->processor->queries);
    const gs_cache_types types = {{GS_F32, GS_F32}}; /* a tower's keys and values may outgrow F16 */
    const gs_projector *p = e->projector;
    const gs_float_rounding rounding = context->has_narrow_cache ? GS_ROUNDS_F16_AND_BF16 : GS_ROUNDS_NO_FLOATS;
    if (!gs_open_vision(context, p, &p->tower, (gs_extent){1, patches, patches, types, .float_rounding = rounding},
                        &e->tower) ||
        !gs_open_vision(context, p, &p->head, (gs_extent){1, patches, tokens, types, .float_rounding = rounding},
                        &e->head))
        return false;
    e->patches = gs_runner_input(&e->tower, GS_PATCHES);
    e->batches = GS_NEW(&e->arena, gs_batch, GS_CEIL_DIV(patches, GS_MAX_BATCH));
    e->places = GS_NEW(&e->arena, int, tokens);
    e->tokens = GS_NEW(&e->arena, float, (size_t)tokens * p->model->image_width);
    return e->batches && e->places && e->tokens;
}

/* Runs the view, and puts its tokens in their places among the picture's. */
static bool add_view(encoder *e, gs_views *views, int index) {
    const gs_picture_view v = gs_view_at(views, index);
    if (!encode_view(e, &v)) return false;
    const size_t width = e->projector->model->image_width;
    const gs_size grid = gs_token_grid(e->processor, v.size);
    for (int i = 0; i < grid.width * grid.height; i++) {
        const int place = gs_place_of(views, index, e->places[i]);
        if (place < 0) continue;
        memcpy(views->embeddings + place * width, e->tokens + i * width, width * sizeof(float));
        views->missing_view[place] = GS_NO_VIEW;
    }
    return true;
}

bool gs_encode_tokens(gs_context *context, gs_views *views, gs_range wanted) {
    encoder e = {views->projector, &views->projector->processor, views};
    bool done = true, has_memory = false;
    for (int i = wanted.first; done && i < wanted.end; i++) {
        if (views->missing_view[i] == GS_NO_VIEW) continue;
        has_memory = has_memory || take_memory(&e, context);
        done = has_memory && add_view(&e, views, views->missing_view[i]);
    }
    gs_runner_close(&e.tower);
    gs_runner_close(&e.head);
    gs_arena_free(&e.arena);
    if (!done) return false;
    const size_t width = views->projector->model->image_width;
    return gs_are_finite(views->embeddings + wanted.first * width, (wanted.end - wanted.first) * width) ||
           gs_fail("%s: a picture's tokens are not finite, so its weights are damaged." GS_REMEDY_DAMAGED,
                   views->projector->file.path);
}

bool gs_encode_bitmap(gs_context *context, const gs_projector *projector, const gs_bitmap *image, gs_range wanted,
                      float *embeddings) {
    gs_views views;
    const bool done = gs_views_open(&views, projector, image) && gs_views_prepare_tokens(&views, embeddings) &&
                      gs_encode_tokens(context, &views, wanted);
    gs_arena_free(&views.arena);
    return done;
}

bool gs_encode_image(gs_context *context, const gs_projector *projector, const gs_bitmap *image, float *embeddings) {
    gs_views *views = gs_check_projector(context, projector) ? gs_views_create(projector, image) : NULL;
    const bool done = views && gs_encode_tokens(context, views, (gs_range){0, views->shape.tokens});
    if (done) {
        const size_t width = projector->model->width, stride = projector->model->image_width;
        for (int i = 0; i < views->shape.tokens; i++)
            memcpy(embeddings + i * width, views->embeddings + i * stride, width * sizeof(float));
    }
    gs_views_free(views);
    return done;
}
