/* The public face of a model and its tokens. */
#include "model/model.h"

#include <stdlib.h>

#include "base/error.h"
#include "model/family.h"
#include "model/weights.h"

const char *gs_version(void) { return GS_VERSION; }

gs_model *gs_model_open(const char *path) {
    gs_model *model = calloc(1, sizeof *model);
    if (model && gs_gguf_open(&model->file, path) && gs_gguf_join_parts(&model->file) && gs_load_text_model(model))
        return model;
    if (!model) gs_fail("%s: out of memory.", path);
    gs_model_close(model);
    return NULL;
}

void gs_model_close(gs_model *model) {
    if (model) gs_gguf_close(&model->file);
    free(model);
}

const char *gs_model_warning(const gs_model *model) { return model->warning; }

bool gs_check_weights(const gs_model *model) {
    return model->file.tensor_count ||
           gs_fail("%s: has a vocabulary but no weights, so it can only tokenize. Give the whole model.",
                   model->file.path);
}

bool gs_check_purpose(const gs_model *model, gs_purpose wanted) {
    static const struct {
        const char *kind, *product, *callers;
    } PURPOSES[] = {
        [GS_GENERATES] = {"a text generator", "text", "`ggsmith run`, Model.generate or gs_eval"},
        [GS_EMBEDS] = {"an embedder", "vectors", "`ggsmith embed`, Model.embed or gs_embed"},
        [GS_RERANKS] = {"a reranker", "scores", "`ggsmith embed --query`, Model.rerank or gs_rerank"},
    };
    if ((unsigned)wanted >= (unsigned)GS_COUNT(PURPOSES))
        return gs_fail("this library has no purpose %d.", (int)wanted);
    return model->purpose == wanted ||
           gs_fail("%s: is %s, so it gives no %s. Use it with %s.", model->file.path, PURPOSES[model->purpose].kind,
                   PURPOSES[wanted].product, PURPOSES[model->purpose].callers);
}

bool gs_fail_for_logits(const gs_model *model, bool has_narrow_cache) {
    const char *results = model->purpose == GS_GENERATES ? "logits" : "results";
    const gs_tensor *damaged = gs_first_tensor_not_finite(&model->file);
    if (damaged)
        return gs_fail("%s: the %s are not finite, since its tensor %.*s is damaged." GS_REMEDY_DAMAGED,
                       model->file.path, results, GS_SHOW(damaged->name));
    if (has_narrow_cache)
        return gs_fail("%s: the logits are not finite, though its weights are. Its values may overflow the KV cache's "
                       "16 bits: pass -ctk f32 -ctv f32.",
                       model->file.path);
    return gs_fail("%s: the %s are not finite, since its values outgrow 32 bits. Check the file with `ggsmith verify`.",
                   model->file.path, results);
}

int64_t gs_model_property(const gs_model *model, gs_property property) {
    int64_t total = 0;
    switch (property) {
    case GS_VOCAB_SIZE: return model->vocab.size;
    case GS_TRAINED_CONTEXT: return model->trained_context;
    case GS_BOS_TOKEN: return model->vocab.bos;
    case GS_EOS_TOKEN: return model->vocab.eos;
    case GS_WIDTH: return model->width;
    case GS_PURPOSE: return model->purpose;
    case GS_TEXT_LIMIT: return model->embedder.max_length;
    case GS_VECTOR_WIDTH: return model->embedder.vector_width;
    case GS_ADDS_SPACE: return model->vocab.prefix != GS_PREFIX_NEVER;
    case GS_PARAMETER_COUNT:
    case GS_WEIGHT_BYTES:
        for (size_t i = 0; i < model->file.tensor_count; i++)
            total += property == GS_WEIGHT_BYTES ? model->file.tensors[i].bytes : model->file.tensors[i].values;
        return total;
    }
    gs_fail("this library has no model property %d.", (int)property);
    return -1;
}

const char *gs_model_string(const gs_model *model, const char *key, size_t *length) {
    const gs_entry *entry = gs_gguf_entry(&model->file, key);
    if (!entry || entry->is_array || entry->type != GS_VALUE_STRING) {
        gs_fail("%s: has no string named %s.", model->file.path, key);
        return NULL;
    }
    gs_text text = gs_next_string(&(const uint8_t *){entry->items});
    *length = text.length;
    return text.bytes;
}

int64_t gs_tokenize(const gs_model *model, const char *text, size_t length, uint32_t flags, int32_t *ids,
                    size_t capacity) {
    return gs_vocab_encode(&model->vocab, (gs_text){length ? text : "", length}, flags & GS_PUBLIC_FLAGS, ids,
                           capacity);
}

bool gs_check_token(const gs_model *model, int32_t token) {
    return (token >= 0 && token < model->vocab.size) ||
           gs_fail("%s: has no token %d. Ids go from 0 to %d.", model->file.path, token, model->vocab.size - 1);
}

const char *gs_token_bytes(const gs_model *model, int32_t token, size_t *length) {
    if (!gs_check_token(model, token)) return NULL;
    *length = model->vocab.tokens[token].bytes.length;
    return model->vocab.tokens[token].bytes.bytes;
}

uint32_t gs_token_flags(const gs_model *model, int32_t token) {
    if (!gs_check_token(model, token)) return 0;
    const gs_token *found = &model->vocab.tokens[token];
    return (found->is_control ? GS_TOKEN_CONTROL : 0) | (found->is_end ? GS_TOKEN_END : 0);
}
