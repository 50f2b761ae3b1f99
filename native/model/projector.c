/* Opens a projector file against a model. Keys under clip.ggsmith hold what a processor does and llama.cpp has no key
 * for. docs/vision.md lists them. */
#include "model/projector.h"

#include <math.h>
#include <stdlib.h>

#include "base/error.h"

enum { LARGEST_PATCH = 64, MOST_SLICES = 64, MINICPM_2_6 = 3 };

static const gs_projector_kind KINDS[] = {
    {"mlp", .scheme = GS_ONE_SQUARE},
    {"idefics3", GS_TILES, .token = "<fake_token_around_image>"},
    {"qwen2vl_merger", GS_ONE_WHOLE, .rotates = true, .token = "<|vision_start|>"},
    {"qwen2.5vl_merger", GS_ONE_WHOLE, .rotates = true, .norms_by_rms = true, .token = "<|vision_start|>"},
    {"resampler", GS_SLICES, .token = "<slice>"},
};

static bool find_kind(gs_projector *projector) {
    gs_gguf *file = &projector->file;
    if (!gs_text_is(gs_gguf_string(file, "general.architecture", NULL), "clip"))
        return gs_gguf_fail(file, "is not a projector. Give the file whose name starts with mmproj.");
    const gs_text name = gs_gguf_string(file, "clip.projector_type", NULL);
    for (int i = 0; i < GS_COUNT(KINDS); i++)
        if (gs_text_is(name, KINDS[i].name)) return (projector->kind = &KINDS[i]);
    return gs_gguf_fail(file, "the projector \"%.*s\" is not supported. Use a model that `ggsmith convert` takes.",
                        GS_SHOW(name));
}

static void read_colours(gs_gguf *file, const char *key, float lowest, float colours[3]) {
    const gs_entry *values = gs_gguf_array(file, key, false, true);
    for (size_t c = 0; c < 3 && !file->failed; c++) {
        const double value = c < values->count ? gs_entry_number(values, c) : NAN;
        if (value >= lowest && value <= 1e6) colours[c] = (float)value;
        else gs_gguf_fail(file, "%s should be three numbers from %g to 1e6." GS_REMEDY_DAMAGED, key, lowest);
    }
}

static void read_grids(gs_gguf *file, gs_processor_settings *p) {
    const gs_entry *lengths = gs_gguf_array(file, "clip.vision.image_grid_pinpoints", false, false);
    for (size_t i = 0; lengths && i < lengths->count; i++) {
        const double length = gs_entry_number(lengths, i);
        if (i >= 2 * GS_MAX_GRIDS || !(length >= p->side && length <= 4 * GS_MAX_VIEW_SIDE) || fmod(length, p->side)) {
            gs_gguf_fail(file, "%.*s should be up to %d pairs of multiples of %d." GS_REMEDY_DAMAGED,
                         GS_SHOW(lengths->name), GS_MAX_GRIDS, p->side);
            return;
        }
        *(i % 2 ? &p->grids[p->grid_count++].height : &p->grids[p->grid_count].width) = (int)length;
    }
    if (p->grid_count) p->scheme = GS_BEST_GRID;
}

static void read_processor(gs_projector *projector, gs_settings *s) {
    gs_gguf *file = s->file;
    gs_processor_settings *p = &projector->processor;
    p->scheme = projector->kind->scheme;
    p->patch = gs_count(s, "patch_size", LARGEST_PATCH, GS_REQUIRED);
    p->side = gs_gguf_integer(file, gs_key(s, "image_size"), p->patch, GS_MAX_VIEW_SIDE, GS_REQUIRED);
    p->merge = p->scheme == GS_ONE_WHOLE ? 2 : 1;
    p->filter = gs_gguf_integer(file, "clip.ggsmith.resample", GS_LANCZOS, GS_BICUBIC,
                                p->scheme == GS_TILES ? GS_LANCZOS : GS_BICUBIC);
    read_colours(file, "clip.vision.image_mean", -1e6f, p->mean);
    read_colours(file, "clip.vision.image_std", 1e-6f, p->deviation);
    if (p->scheme == GS_ONE_SQUARE) {
        const int usual_edge =
            gs_gguf_tensor(file, "v.class_embd") ? p->side : 0; /* CLIP crops, and SigLIP stretches */
        p->shortest_edge = gs_gguf_integer(file, "clip.ggsmith.shortest_edge", 0, GS_MAX_VIEW_SIDE, usual_edge);
        p->pads = gs_gguf_integer(file, "clip.ggsmith.pads", 0, 1, false);
        read_grids(file, p);
    } else if (p->scheme == GS_ONE_WHOLE) {
        const int token_pixels = 4 * p->patch * p->patch;
        p->fewest_pixels = gs_count(s, "image_min_pixels", GS_MAX_PIXELS, 4 * token_pixels);
        p->most_pixels = gs_count(s, "image_max_pixels", GS_MAX_PIXELS, 4096 * token_pixels);
    } else if (p->scheme == GS_TILES) {
        p->merge = gs_count(s, "projector.scale_factor", 16, GS_REQUIRED);
        p->longest_edge = gs_count(s, "preproc_image_size", 4 * GS_MAX_VIEW_SIDE, 4 * p->side);
        p->most_tiles = gs_gguf_integer(file, "clip.ggsmith.splits", 0, 1, true) ? GS_MAX_TILES : 1;
        if (p->side / p->patch % p->merge)
            gs_gguf_fail(file, "%d patches cannot be merged by %d." GS_REMEDY_DAMAGED, p->side / p->patch, p->merge);
    } else {
        gs_gguf_integer(file, "clip.minicpmv_version", MINICPM_2_6, MINICPM_2_6, GS_REQUIRED);
        p->queries = gs_gguf_integer(file, "clip.minicpmv_query_num", 1, GS_MAX_BATCH, 64);
        p->most_tiles = gs_gguf_integer(file, "clip.ggsmith.most_slices", 1, MOST_SLICES, 9);
        p->numbers_images = gs_gguf_integer(file, "clip.ggsmith.numbers_images", 0, 1, true);
    }
}

static gs_text pair_name(const gs_gguf *file) {
    const gs_entry *entry = gs_gguf_entry(file, "general.ggsmith.pair");
    const bool is_text = entry && !entry->is_array && entry->type == GS_VALUE_STRING;
    return is_text ? gs_next_string(&(const uint8_t *){entry->items}) : gs_text_of("");
}

#define REMEDY " Use the projector that was converted with that model."

/* Equal widths prove little, and other converters' files have no names. So the model must also suit the kind. */
static void check_pair(gs_projector *projector) {
    gs_gguf *file = &projector->file;
    const gs_model *model = projector->model;
    const gs_projector_kind *kind = projector->kind;
    const int width = projector->head.widths[projector->head.output];
    const gs_text own = pair_name(file), wanted = pair_name(&model->file);
    if (width != model->width)
        gs_gguf_fail(file, "gives tokens of width %d, but %s takes %d." REMEDY, width, model->file.path, model->width);
    if (own.length && wanted.length && gs_text_compare(own, wanted))
        gs_gguf_fail(file, "belongs to the model %.*s, but %s is %.*s." REMEDY, GS_SHOW(own), model->file.path,
                     GS_SHOW(wanted));
    const bool has_token = !kind->token || gs_find_token(&model->vocab.pieces, gs_text_of(kind->token)) != GS_NO_TOKEN;
    if (!has_token || kind->rotates != model->has_sections || model->short_context)
        gs_gguf_fail(file, "a projector of the type %s does not suit the %s of %s." REMEDY, kind->name,
                     has_token ? "RoPE" : "tokens", model->file.path);
}

static bool load(gs_projector *projector) {
    gs_gguf *file = &projector->file;
    if (!find_kind(projector)) return false;
    gs_settings settings = {.file = file, .architecture = "clip.vision"};
    gs_weights weights = gs_weights_of(file);
    read_processor(projector, &settings);
    if (!file->failed) gs_plan_tower(projector, &settings, &weights);
    if (!file->failed) check_pair(projector);
    projector->row_end = gs_take_bare_vector(&weights, "model.image_newline", projector->model->width);
    if (!projector->row_end)
        projector->row_end = gs_take_bare_vector(&weights, "v.image_newline", projector->model->width);
    projector->processor.ends_rows = projector->row_end && projector->processor.scheme == GS_BEST_GRID;
    return gs_all_weights_taken(&weights);
}

gs_projector *gs_projector_open(const gs_model *model, const char *path) {
    gs_projector *projector = calloc(1, sizeof *projector);
    if (!projector) gs_fail("%s: out of memory.", path);
    else if (projector->model = model, gs_gguf_open(&projector->file, path) && load(projector)) return projector;
    gs_projector_close(projector);
    return NULL;
}

void gs_projector_close(gs_projector *projector) {
    if (projector) gs_gguf_close(&projector->file);
    free(projector);
}

bool gs_measure_image(const gs_projector *projector, int32_t width, int32_t height, gs_image_shape *shape) {
    gs_arrangement a;
    if (!gs_arrange(&projector->processor, (gs_size){width, height}, &a)) return false;
    const gs_size grid = gs_token_grid(&projector->processor, a.overview.canvas), tile = gs_tile_size(&a);
    *shape = (gs_image_shape){gs_token_count(&projector->processor, &a),
                              grid.width,
                              grid.height,
                              a.columns,
                              a.rows,
                              a.overview.canvas.width,
                              a.overview.canvas.height,
                              tile.width,
                              tile.height};
    return true;
}
