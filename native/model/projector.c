/* Opens a projector file against a model. Keys under clip.ggsmith hold what a processor does and llama.cpp has no key
 * for. docs/vision.md lists them. */
#include "model/projector.h"

#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "model/unread_keys.h"
#include "model_table.h" /* written by tools/engine/model_table.py */

#define DECLARE(name) extern const gs_tower gs_tower_##name;
GS_EACH_TOWER(DECLARE)

#define ROW(name) &gs_tower_##name,
static const gs_tower *const KINDS[] = {GS_EACH_TOWER(ROW)};

static bool find_kind(gs_projector *projector) {
    gs_gguf *file = &projector->file;
    if (!gs_text_is(gs_gguf_string(file, "general.architecture", NULL), "clip"))
        return gs_gguf_fail(file, "is not a projector. Give the file whose name starts with mmproj.");
    const bool is_one_of_two = gs_gguf_entry(file, "clip.vision.projector_type"); /* beside an audio tower's */
    const gs_text name =
        gs_gguf_string(file, is_one_of_two ? "clip.vision.projector_type" : "clip.projector_type", NULL);
    for (int i = 0; i < GS_COUNT(KINDS); i++)
        if (gs_text_is(name, KINDS[i]->name)) projector->kind = KINDS[i];
    return projector->kind ||
           gs_gguf_fail(file, "the projector \"%.*s\" is not supported. Use a model that `ggsmith convert` takes.",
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

static void read_processor(gs_projector *projector, gs_settings *s) {
    gs_gguf *file = s->file;
    gs_processor_settings *p = &projector->processor;
    p->patch = gs_count(s, "patch_size", GS_MAX_PATCH_SIDE, GS_REQUIRED);
    p->side = gs_gguf_integer(file, gs_key(s, "image_size"), p->patch, GS_MAX_VIEW_SIDE, GS_REQUIRED);
    p->merge = 1;
    p->filter = GS_BICUBIC;
    read_colours(file, "clip.vision.image_mean", -1e6f, p->mean);
    read_colours(file, "clip.vision.image_std", 1e-6f, p->deviation);
    projector->kind->read_processor(s, p);
    p->filter = gs_gguf_integer(file, "clip.ggsmith.resample", GS_LANCZOS, GS_BICUBIC, p->filter);
}

static gs_builder start_plan(const gs_projector *projector, gs_plan *plan, gs_settings *s, gs_weights *weights) {
    gs_builder b = gs_start_plan(plan, s, weights);
    b.width = projector->width;
    b.layer_prefix = "v.blk.";
    b.epsilon_key = "attention.layer_norm_epsilon"; /* also of RMS norms */
    return b;
}

static void build_plans(gs_projector *projector, gs_settings *s, gs_weights *weights) {
    const int patch = projector->processor.patch, merge = projector->processor.merge;
    projector->tower.layer_count = gs_gguf_integer(s->file, gs_key(s, "block_count"), 0, GS_MAX_LAYERS, GS_REQUIRED);
    projector->width = gs_count(s, "embedding_length", GS_MAX_WIDTH, GS_REQUIRED);

    gs_builder tower = start_plan(projector, &projector->tower, s, weights);
    const gs_value patches = gs_input_value(&tower, GS_PATCHES, 3 * patch * patch);
    const gs_value features = gs_input_value(&tower, GS_FEATURES, projector->width);
    projector->kind->encode(&tower, projector, patches, features);
    gs_finish_plan(&tower, features, GS_FEATURES);

    gs_builder head = start_plan(projector, &projector->head, s, weights);
    const gs_value merged = gs_input_value(&head, GS_FEATURES, projector->width * merge * merge);
    gs_finish_plan(&head, projector->kind->project(&head, projector, merged), GS_TOKENS);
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
    const gs_tower *kind = projector->kind;
    const int width = projector->head.buffers[projector->head.output].width;
    const gs_text own = pair_name(file), wanted = pair_name(&model->file);
    if (width != model->image_width)
        gs_gguf_fail(file, "gives tokens of width %d, but %s takes %d." REMEDY, width, model->file.path,
                     model->image_width);
    if (own.length && wanted.length && gs_text_compare(own, wanted))
        gs_gguf_fail(file, "belongs to the model %.*s, but %s is %.*s." REMEDY, GS_SHOW(own), model->file.path,
                     GS_SHOW(wanted));
    const bool has_token = !kind->token || gs_find_token(&model->vocab.pieces, gs_text_of(kind->token)) != GS_NO_TOKEN;
    if (!has_token || kind->has_sections != model->has_sections || model->short_context)
        gs_gguf_fail(file, "a projector of the type %s does not suit the %s of %s." REMEDY, kind->name,
                     has_token ? "RoPE" : "tokens", model->file.path);
}

static void take_row_end(gs_projector *projector, gs_weights *weights) {
    gs_weight row_end = gs_take_bare_vector(weights, "model.image_newline", projector->model->image_width);
    if (!row_end.rows) row_end = gs_take_bare_vector(weights, "v.image_newline", projector->model->image_width);
    projector->row_end = gs_floats_of(&row_end);
    projector->processor.ends_rows = projector->row_end && projector->processor.scheme == GS_BEST_GRID;
}

static bool load(gs_projector *projector, const char *path) {
    gs_gguf *file = &projector->file;
    if (!gs_gguf_open(file, path) || !find_kind(projector)) return false;
    gs_settings settings = {.file = file, .architecture = "clip.vision"};
    gs_weights weights = gs_weights_of(file);
    read_processor(projector, &settings);
    if (!file->failed) build_plans(projector, &settings, &weights);
    if (!file->failed) check_pair(projector);
    take_row_end(projector, &weights);
    projector->warning = gs_check_unread_keys(file, "clip");
    return gs_all_weights_taken(&weights);
}

gs_projector *gs_projector_open(const gs_model *model, const char *path) {
    if (!gs_check_weights(model)) return NULL;
    gs_projector *projector = calloc(1, sizeof *projector);
    if (!projector) {
        gs_fail("%s: out of memory.", path);
        return NULL;
    }
    projector->model = model;
    if (load(projector, path)) return projector;
    gs_projector_close(projector);
    return NULL;
}

void gs_projector_close(gs_projector *projector) {
    if (projector) gs_gguf_close(&projector->file);
    free(projector);
}

const char *gs_projector_warning(const gs_projector *projector) { return projector->warning; }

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
