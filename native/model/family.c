#include "model/family.h"

#include "model/model.h"
#include "model/unread_keys.h"
#include "model_table.h" /* written by tools/engine/model_table.py */

#define DECLARE(name) extern const gs_family gs_family_##name;
GS_EACH_FAMILY(DECLARE)

#define ROW(name) &gs_family_##name,
static const gs_family *const FAMILIES[] = {GS_EACH_FAMILY(ROW)};

static const gs_family *find_family(gs_gguf *file) {
    const gs_text architecture = gs_gguf_string(file, "general.architecture", NULL);
    for (int i = 0; i < GS_COUNT(FAMILIES); i++)
        if (gs_text_is(architecture, FAMILIES[i]->architecture)) return FAMILIES[i];
    if (gs_text_is(architecture, "clip"))
        gs_gguf_fail(file, "is a projector. Give the text model here, and this file with --mmproj.");
    else
        gs_gguf_fail(file, "the architecture \"%.*s\" is not supported. Use a model that `ggsmith convert` takes.",
                     GS_SHOW(architecture));
    return NULL;
}

/* Other things than models are kept in GGUF files too. */
static bool check_kind_of_file(gs_gguf *file) {
    const gs_text kind = gs_gguf_string(file, "general.type", "model");
    if (gs_text_is(kind, "adapter"))
        return gs_gguf_fail(file, "is an adapter, not a model. Give its base model here, and this file with --lora.");
    if (gs_text_is(kind, "imatrix"))
        return gs_gguf_fail(file, "is an importance matrix, not a model. Give it to `ggsmith quantize --imatrix`.");
    if (gs_text_is(gs_gguf_string(file, "general.architecture", ""), "controlvector"))
        return gs_gguf_fail(file, "is a control vector, not a model. Give the model that it was made for.");
    return !file->failed;
}

static gs_builder start_text_plan(gs_model *model, gs_settings *settings, gs_weights *weights) {
    gs_builder b = gs_start_plan(&model->plan, settings, weights);
    b.model = model;
    b.width = model->width;
    b.layer_prefix = "blk.";
    return b;
}

bool gs_load_text_model(gs_model *model) {
    gs_gguf *file = &model->file;
    if (!check_kind_of_file(file)) return false;
    if (!file->tensor_count) return gs_vocab_load(&model->vocab, file);
    const gs_family *family = find_family(file);
    if (!family) return false;
    gs_settings settings = {file, family->architecture};
    model->trained_context = gs_count(&settings, "context_length", GS_MAX_CONTEXT, GS_REQUIRED);
    model->longest_context = GS_MAX_CONTEXT;
    model->width = gs_count(&settings, "embedding_length", GS_MAX_WIDTH, GS_REQUIRED);
    model->image_width = model->width;
    model->plan.layer_count = gs_count(&settings, "block_count", GS_MAX_LAYERS, GS_REQUIRED);
    gs_weights weights = gs_weights_of(file);
    if (file->failed || !gs_vocab_load(&model->vocab, file)) return false;

    gs_builder b = start_text_plan(model, &settings, &weights);
    if (family->states && (!family->logits || gs_has_pooling(&settings))) {
        gs_finish_embedder(&b, family->states(&b));
    } else {
        const gs_value logits = family->logits(&b);
        gs_drop_unwanted_rows(&b);
        gs_finish_plan(&b, logits, "logits");
    }
    const char *about_keys = gs_check_unread_keys(file, family->architecture);
    if (!model->warning) model->warning = about_keys;
    return gs_all_weights_taken(&weights);
}

bool gs_load_mtp_layer(const gs_model *model, gs_model *mtp) {
    *mtp = *model;
    mtp->file.arena = (gs_arena){0};
    mtp->plan = (gs_plan){.layer_count = model->plan.layer_count};
    mtp->image_width = model->width;
    mtp->has_sections = false;
    const gs_family *family = find_family(&mtp->file);
    gs_settings settings = {&mtp->file, family->architecture};
    if (!family->mtp_layer || !gs_optional_count(&settings, "nextn_predict_layers", GS_MAX_LAYERS))
        return gs_gguf_fail(&mtp->file, "%s. Give --spec-type ngram-simple, or a draft model with -md.",
                            family->mtp_layer ? "has no layer for multi-token prediction"
                                              : "the engine runs no layer for multi-token prediction of its family");
    gs_weights weights = gs_weights_of(&mtp->file);
    gs_builder b = start_text_plan(mtp, &settings, &weights);
    const gs_value logits = gs_mtp_logits(&b, family->mtp_layer);
    gs_drop_unwanted_rows(&b);
    gs_finish_plan(&b, logits, "logits");
    return !mtp->file.failed;
}
