/* The arithmetic follows the processors' own, in doubles and in the same order, since a tie that rounds the other way
 * changes the number of tokens. rint is Python's round. */
#include "pictures/arrange.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/error.h"
#include "base/numbers.h"

enum { LONGEST_TILED_EDGE = 4096, MAX_ASPECT_RATIO = 200, HUGE_SIDE = 1 << 30 };

typedef const gs_processor_settings settings;

static double area(gs_size size) { return (double)size.width * size.height; }

/* What is too large for an int is also past the limits. */
static gs_size size_of(double width, double height) {
    return (gs_size){(int)fmin(fmax(width, 1), HUGE_SIDE), (int)fmin(fmax(height, 1), HUGE_SIDE)};
}

static gs_framing stretched(gs_size size) { return (gs_framing){.resized = size, .canvas = size}; }

/* An odd pixel is cropped or padded at the right and the bottom. */
static gs_framing centered(gs_size resized, gs_size canvas) {
    return (gs_framing){resized, canvas, .left = (canvas.width - resized.width) / 2,
                        .top = (canvas.height - resized.height) / 2};
}

static void as_one_square(settings *s, gs_size size, gs_arrangement *a) {
    if (s->pads) {
        const int side = GS_MAX(size.width, size.height);
        gs_framing padded = centered(size, (gs_size){side, side});
        for (int c = 0; c < 3; c++) padded.fill[c] = (uint8_t)fmin(fmax(s->mean[c] * 255.0, 0), 255);
        a->first[a->first_count++] = padded;
        size = padded.canvas;
    }
    const double edge = s->shortest_edge, shorter = GS_MIN(size.width, size.height);
    if (edge)
        a->overview = centered(size_of(edge * size.width / shorter, edge * size.height / shorter), a->overview.canvas);
}

static gs_size best_grid(settings *s, gs_size size) {
    gs_size best = *s->grids;
    double most_used = -1;
    for (const gs_size *grid = s->grids; grid < s->grids + s->grid_count; grid++) {
        const double scale = fmin((double)grid->width / size.width, (double)grid->height / size.height);
        const double used = fmin(floor(size.width * scale) * floor(size.height * scale), area(size));
        if (used > most_used || (used == most_used && area(*grid) < area(best))) {
            best = *grid;
            most_used = used;
        }
    }
    return best;
}

static gs_size fitted(gs_size size, gs_size grid) {
    const double across = (double)grid.width / size.width, down = (double)grid.height / size.height;
    return across < down ? size_of(grid.width, fmin(ceil(size.height * across), grid.height))
                         : size_of(fmin(ceil(size.width * down), grid.width), grid.height);
}

static void in_best_grid(settings *s, gs_size size, gs_arrangement *a) {
    const gs_size grid = best_grid(s, size);
    a->tiled = centered(fitted(size, grid), grid);
    a->columns = grid.width / s->side;
    a->rows = grid.height / s->side;
    if (!s->ends_rows) return;
    const gs_size all = gs_joined_grid(s, a);
    if ((int64_t)size.width * all.height > (int64_t)all.width * size.height)
        a->margin.height = (all.height - (int)((int64_t)size.height * all.width / size.width)) / 2;
    else a->margin.width = (all.width - (int)((int64_t)size.width * all.height / size.height)) / 2;
}

static void as_one_whole(settings *s, gs_size size, gs_arrangement *a) {
    const double unit = s->patch * s->merge, width = size.width, height = size.height;
    double columns = rint(width / unit), rows = rint(height / unit);
    if (columns * rows * unit * unit > s->most_pixels) {
        const double shrink = sqrt(area(size) / s->most_pixels);
        columns = fmax(floor(width / shrink / unit), 1);
        rows = fmax(floor(height / shrink / unit), 1);
    } else if (columns * rows * unit * unit < s->fewest_pixels) {
        const double growth = sqrt(s->fewest_pixels / area(size));
        columns = ceil(width * growth / unit);
        rows = ceil(height * growth / unit);
    }
    a->overview = stretched(size_of(columns * unit, rows * unit));
}

/* The longer side gets the length, and the shorter one keeps the ratio, rounded down and then up to a multiple. */
static gs_size with_longer_side(gs_size size, int length, int multiple) {
    const double ratio = (double)size.width / size.height;
    const double other = ceil(floor(ratio >= 1 ? length / ratio : length * ratio) / multiple) * multiple;
    return ratio >= 1 ? size_of(length, other) : size_of(other, length);
}

static void in_tiles(settings *s, gs_size size, gs_arrangement *a) {
    size = with_longer_side(size, s->longest_edge, 2);
    if (s->longest_edge > LONGEST_TILED_EDGE) size = with_longer_side(size, LONGEST_TILED_EDGE, 1);
    a->first[a->first_count++] = stretched(size);
    if (s->most_tiles == 1) return;
    size = with_longer_side(size, GS_ROUND_UP(GS_MAX(size.width, size.height), s->side), s->side);
    size = (gs_size){GS_ROUND_UP(size.width, s->side), GS_ROUND_UP(size.height, s->side)};
    a->tiled = stretched(size);
    a->first[a->first_count++] = a->tiled;
    if (size.width > s->side || size.height > s->side) {
        a->columns = size.width / s->side;
        a->rows = size.height / s->side;
    }
}

static double nearest_multiple(double length, int unit) { return fmax(rint(length / unit), 1) * unit; }

/* Whole patches, of about a square view's area. */
static gs_size as_slice(settings *s, double width, double height) {
    const double ratio = width / height, new_height = floor(s->side / sqrt(ratio));
    return size_of(nearest_multiple(floor(new_height * ratio), s->patch), nearest_multiple(new_height, s->patch));
}

static void in_slices(settings *s, gs_size size, gs_arrangement *a) {
    a->overview = stretched(as_slice(s, size.width, size.height));
    const int ideal = (int)fmin(ceil(area(size) / ((double)s->side * s->side)), s->most_tiles);
    if (ideal <= 1) return;
    double least = INFINITY;
    for (int count = GS_MAX(ideal - 1, 2); count <= GS_MIN(ideal + 1, s->most_tiles); count++)
        for (int columns = 1; columns <= count; columns++) {
            const int rows = count / columns;
            const double misfit = fabs(log((double)size.width / size.height) - log((double)columns / rows));
            if (columns * rows == count && misfit < least) {
                least = misfit;
                a->columns = columns;
                a->rows = rows;
            }
        }
    const gs_size slice = as_slice(s, nearest_multiple(size.width, a->columns) / a->columns,
                                   nearest_multiple(size.height, a->rows) / a->rows);
    a->tiled = stretched(size_of((double)slice.width * a->columns, (double)slice.height * a->rows));
}

static void with_crops(settings *s, gs_size size, gs_arrangement *a) {
    const int longer = GS_MAX(size.width, size.height), shorter = GS_MIN(size.width, size.height);
    const double ratio = (double)longer / shorter;
    if (!s->most_tiles || (float)ratio < s->cropped_ratio) return; /* the file's ratio is rounded to a float too */
    const int ideal = GS_MIN((int)floor(ratio + 0.5), longer / s->smallest_crop);
    const int count = GS_MIN(GS_MAX(ideal, 2), s->most_tiles), length = GS_CEIL_DIV(longer, count);
    const bool last_is_empty = (count - 1) * length >= longer;
    if (GS_MIN(length, shorter) < s->smallest_crop || last_is_empty) return;
    const bool is_wide = size.width >= size.height;
    a->columns = is_wide ? count : 1;
    a->rows = is_wide ? 1 : count;
    a->crop = is_wide ? (gs_size){length, shorter} : (gs_size){shorter, length};
    a->tiled = stretched(size_of((double)a->columns * s->side, (double)a->rows * s->side));
}

static void within_budget(settings *s, gs_size size, gs_arrangement *a) {
    const double unit = s->patch * s->merge, factor = sqrt(s->most_tokens * unit * unit / area(size));
    double columns = floor(factor * size.width / unit), rows = floor(factor * size.height / unit);
    if (!rows) {
        rows = 1;
        columns = GS_MIN(size.width / size.height, s->most_tokens);
    } else if (!columns) {
        columns = 1;
        rows = GS_MIN(size.height / size.width, s->most_tokens);
    }
    a->overview = stretched(size_of(fmax(columns, 1) * unit, fmax(rows, 1) * unit));
}

/* A picture is only ever shrunk to the edge, and then stretched to whole tokens. */
static void in_rows(settings *s, gs_size size, gs_arrangement *a) {
    const double ratio = fmax((double)GS_MAX(size.width, size.height) / s->longest_edge, 1);
    const int unit = s->patch * s->merge;
    size = size_of(floor(size.width / ratio), floor(size.height / ratio));
    a->overview = stretched((gs_size){GS_ROUND_UP(size.width, unit), GS_ROUND_UP(size.height, unit)});
}

bool gs_arrange(settings *s, gs_size size, gs_arrangement *a) {
    const int longer = GS_MAX(size.width, size.height), shorter = GS_MIN(size.width, size.height);
    if (shorter < 1 || area(size) > GS_MAX_PIXELS)
        return gs_fail("a picture of %d x %d pixels is past the limit of 1 to %d. Resize it.", size.width, size.height,
                       GS_MAX_PIXELS);
    *a = (gs_arrangement){.overview = stretched((gs_size){s->side, s->side})};
    switch (s->scheme) {
    case GS_ONE_SQUARE: as_one_square(s, size, a); break;
    case GS_BEST_GRID: in_best_grid(s, size, a); break;
    case GS_ONE_WHOLE: as_one_whole(s, size, a); break;
    case GS_TILES: in_tiles(s, size, a); break;
    case GS_SLICES: in_slices(s, size, a); break;
    case GS_CROPS: with_crops(s, size, a); break;
    case GS_BUDGETED: within_budget(s, size, a); break;
    case GS_ROWS: in_rows(s, size, a); break;
    }
    const int longest_side = GS_MAX(a->overview.resized.width, a->overview.resized.height);
    const double largest = fmax(area(a->first->canvas), fmax(area(a->overview.canvas), area(a->tiled.canvas)));
    if (largest > GS_MAX_PIXELS || longest_side == HUGE_SIDE ||
        (s->most_patches && longest_side / s->patch > s->most_patches) || (double)a->columns * a->rows > GS_MAX_TILES ||
        (s->scheme == GS_ONE_WHOLE && longer > (double)MAX_ASPECT_RATIO * shorter))
        return gs_fail("a picture of %d x %d pixels is too long or too large for this model. Crop it.", size.width,
                       size.height);
    return true;
}

gs_size gs_token_grid(settings *s, gs_size view) {
    return s->queries ? (gs_size){s->queries, 1}
                      : (gs_size){view.width / s->patch / s->merge, view.height / s->patch / s->merge};
}

gs_size gs_joined_grid(settings *s, const gs_arrangement *a) {
    const gs_size each = gs_token_grid(s, gs_tile_size(a));
    return (gs_size){a->columns * each.width - 2 * a->margin.width, a->rows * each.height - 2 * a->margin.height};
}

int gs_token_count(settings *s, const gs_arrangement *a) {
    const gs_size overview = gs_token_grid(s, a->overview.canvas), joined = gs_joined_grid(s, a);
    return overview.width * overview.height + (joined.width + s->ends_rows) * joined.height;
}

_Static_assert(GS_MAX_VIEW_SIDE * sizeof(GS_RUN "[IMG_BREAK]") < GS_MARKUP_BYTES, "a row may be one pixel high");

typedef struct {
    char *bytes; /* [GS_MARKUP_BYTES], which is enough for the most tiles or rows */
    int length;
} markup_writer;

__attribute__((format(printf, 2, 3))) static void append(markup_writer *out, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    out->length += vsnprintf(out->bytes + out->length, GS_MARKUP_BYTES - out->length, format, arguments);
    va_end(arguments);
}

int gs_write_markup(settings *s, const gs_arrangement *a, size_t number, char markup[GS_MARKUP_BYTES]) {
    markup_writer out = {markup, 0};
    if (s->scheme == GS_TILES) {
        for (int row = 1; row <= a->rows; row++) {
            for (int column = 1; column <= a->columns; column++)
                append(&out, "<fake_token_around_image><row_%d_col_%d>" GS_RUN, row, column);
            append(&out, "%s", row < a->rows ? "\n" : "\n\n");
        }
        append(&out, "<fake_token_around_image><global-img>" GS_RUN "<fake_token_around_image>");
    } else if (s->scheme == GS_SLICES) {
        if (s->numbers_images) append(&out, "<image_id>%d</image_id>", (int)number);
        append(&out, "<image>" GS_RUN "</image>");
        for (int i = 0; i < gs_tile_count(a); i++)
            append(&out, "%s<slice>" GS_RUN "</slice>", i && i % a->columns == 0 ? "\n" : "");
    } else if (s->scheme == GS_CROPS) {
        static const char VIEW[] = "\n\n<start_of_image>" GS_RUN "<end_of_image>\n\n";
        if (!a->columns) append(&out, "%s", VIEW);
        else append(&out, "Here is the original image %s and here are some crops to help you see better", VIEW);
        for (int i = 0; i < gs_tile_count(a); i++) append(&out, " %s", VIEW);
    } else if (s->scheme == GS_BUDGETED) {
        append(&out, "<|image>" GS_RUN "<image|>");
    } else if (s->scheme == GS_ROWS) {
        const int rows = gs_token_grid(s, a->overview.canvas).height;
        for (int row = 1; row <= rows; row++) append(&out, GS_RUN "%s", row < rows ? "[IMG_BREAK]" : "[IMG_END]");
        return rows;
    } else {
        append(&out, "%s", s->scheme == GS_ONE_WHOLE ? "<|vision_start|>" GS_RUN "<|vision_end|>" : GS_RUN);
        return 1;
    }
    return 1 + gs_tile_count(a);
}
