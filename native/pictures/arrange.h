/* How each family's processor cuts a picture into views for the tower, and what text it puts around their tokens. */
#pragma once

#include "pictures/bitmap.h"

enum { GS_MAX_TILES = 1024, GS_MARKUP_BYTES = 64 * (GS_MAX_TILES + 2) };

typedef enum {
    GS_ONE_SQUARE, /* LLaVA 1.5 */
    GS_BEST_GRID,  /* LLaVA 1.6: an overview, then the tiles' tokens in the rows of the whole picture */
    GS_ONE_WHOLE,  /* Qwen: one view, of nearly the picture's own size */
    GS_TILES,      /* SmolVLM: tiles, then an overview */
    GS_SLICES,     /* MiniCPM-V: an overview, then slices of about a square's area */
    GS_CROPS,      /* Gemma 3: an overview, then with pan and scan the parts of a long picture */
    GS_BUDGETED,   /* Gemma 4: one view, as large as its number of tokens allows */
    GS_ROWS,       /* Pixtral: one view, no longer than an edge, with a token of text after each row */
} gs_scheme;

typedef struct {
    gs_scheme scheme;
    int side, patch, merge; /* pixels along a square view, pixels along a patch, and patches along a token */
    int queries;            /* a resampler's tokens for any view; else 0 */
    gs_filter filter;
    float mean[3], deviation[3];
    int shortest_edge; /* a square is cut from the picture at this size; 0 stretches the picture */
    bool pads;         /* to a square of the mean's colour, first */
    int longest_edge;
    int fewest_pixels, most_pixels;
    int most_tiles;
    gs_size grids[GS_MAX_GRIDS]; /* in pixels */
    int grid_count;
    bool ends_rows;      /* each row of the tiles' tokens is cut to the picture, and ends in a token of its own */
    bool numbers_images; /* in the text before each */
    int smallest_crop;   /* pixels along its shorter side */
    float cropped_ratio; /* of the sides, from which on a picture has crops */
    int most_tokens;     /* of a view, where that is what sizes it */
    int most_patches;    /* along such a view: as many as have learned positions */
    int longest_span;    /* of a view's tokens, if they see each other in the text model; else 0 */
    int token_id;        /* that those have for the text model's other tables */
} gs_processor_settings;

typedef struct {
    gs_framing first[2]; /* made one from the other; the overview and the tiles come from the last */
    int first_count;
    gs_framing overview, tiled;
    int columns, rows; /* of the tiles; 0 for none */
    gs_size crop;      /* if set, each tile is resized from a part of this size. The last may be cut short */
    gs_size margin;    /* the tiles' tokens that are dropped at each side */
} gs_arrangement;

/* Refuses a picture that is past a limit. */
bool gs_arrange(const gs_processor_settings *settings, gs_size picture, gs_arrangement *arrangement);

static inline int gs_tile_count(const gs_arrangement *a) { return a->columns * a->rows; }

static inline gs_size gs_tile_size(const gs_arrangement *a) {
    return a->columns ? (gs_size){a->tiled.canvas.width / a->columns, a->tiled.canvas.height / a->rows}
                      : (gs_size){0, 0};
}

/* The tokens of one view. */
gs_size gs_token_grid(const gs_processor_settings *settings, gs_size view);

/* Those of all tiles, side by side and less the margin. */
gs_size gs_joined_grid(const gs_processor_settings *settings, const gs_arrangement *arrangement);

int gs_token_count(const gs_processor_settings *settings, const gs_arrangement *arrangement);

/* In markup, it stands for a run of the picture's tokens. All runs of a picture are equally long. */
#define GS_RUN "\1"

/* The text that takes the place of the picture's marker, with a terminating zero. Returns the number of runs. */
int gs_write_markup(const gs_processor_settings *settings, const gs_arrangement *arrangement, size_t number,
                    char markup[GS_MARKUP_BYTES]);
