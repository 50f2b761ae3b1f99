/* The sampling settings that a file recommends. They are only advice, so one that cannot be followed is passed over. */
#include <float.h>

#include "base/error.h"
#include "model/model.h"

/* What is below `off` means the same as that, as in llama.cpp. */
static double number_or(const gs_model *model, const char *key, double off, double lowest, double highest, double old) {
    const gs_entry *entry = gs_gguf_entry(&model->file, key);
    if (!entry || entry->is_array || entry->type == GS_VALUE_STRING) return old;
    double value = gs_entry_number(entry, 0);
    if (value < off) value = off;
    return value >= lowest && value <= highest ? value : old;
}

bool gs_model_sampling(const gs_model *model, gs_sampling *s) {
    if (!s || s->size < sizeof *s) return gs_fail("the options must start from GS_SAMPLING_DEFAULTS.");
    s->repeat_penalty = number_or(model, "general.sampling.penalty_repeat", 0, 1e-3f, 1e3f, s->repeat_penalty);
    s->repeat_last_n = number_or(model, "general.sampling.penalty_last_n", -1, -1, INT32_MAX, s->repeat_last_n);
    s->top_k = number_or(model, "general.sampling.top_k", 0, 0, INT32_MAX, s->top_k);
    s->top_p = number_or(model, "general.sampling.top_p", 0, 0, 1, s->top_p);
    s->min_p = number_or(model, "general.sampling.min_p", 0, 0, 1, s->min_p);
    s->temperature = number_or(model, "general.sampling.temp", 0, 0, FLT_MAX, s->temperature);
    return true;
}
