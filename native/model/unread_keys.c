#include "model/unread_keys.h"

#include <stdio.h>

#include "base/numbers.h"

/* Names are those after the prefix. One that ends in a dot or an underscore stands for all that start with it. */

/* These change the answer, unless each of their values is one of the two that mean "as usual". */
static const struct {
    const char *name;
    double usual[2];
} DECISIVE[] = {
    {"attention.causal", {1, 1}},
    {"attention.clamp_kqv", {0, 0}},
    {"attention.max_alibi_bias", {0, 0}},
    {"attention.output_scale", {0, 1}},
    {"attention.shared_kv_layers", {0, 0}},
    {"attention.temperature_scale", {0, 0}},
    {"attention.value_scale", {0, 1}},
    {"attn_logit_softcapping", {0, 0}},
    {"embedding_scale", {0, 1}},
    {"expert_gating_func", {0, 1}}, /* none, or softmax */
    {"expert_group_count", {0, 1}},
    {"expert_weights_norm", {1, 1}},
    {"expert_weights_scale", {0, 1}},
    {"logit_scale", {0, 1}},
    {"nextn_predict_layers", {0, 0}},
    {"residual_scale", {0, 1}},
    {"rope.scaling.alpha", {0, 1}},
    {"rope.scaling.yarn_attn_factor", {1, 1}},
    {"rope.scaling.yarn_beta_fast", {32, 32}},
    {"rope.scaling.yarn_beta_slow", {1, 1}},
    {"rope.scaling.yarn_ext_factor", {-1, 1}},
    {"rope.scaling.yarn_log_multiplier", {0, 0}},
    {"router_logit_softcapping", {0, 0}},
    {"swiglu_clamp_", {0, 0}},
    {"swin_norm", {0, 0}},
    {"use_parallel_residual", {0, 0}},
    {"vision.spatial_merge_size", {2, 2}},
    {"vision.window_size", {112, 112}},
};

/* The tensors show these, or they belong to a part that the model lacks, or they are for other uses than generating. */
static const char *const HARMLESS[] = {
    "attention.compress_ratios",
    "attention.indexer.",
    "attention.layer_norm_",
    "attention.sliding_window_pattern",
    "attention.temperature_length",
    "classifier.",
    "expert_feed_forward_length",
    "expert_group_used_count",
    "expert_shared_",
    "expert_used_count",
    "feed_forward_length",
    "leading_dense_block_count",
    "pooling_type",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
    "shortconv.l_cache",
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
    "tensor_data_layout",
    "vocab_size",
    /* of projectors */
    "audio.",
    "ggsmith.",
    "has_",
    "text.",
    "use_silu",
    "vision.feed_forward_length",
    "vision.image_aspect_ratio",
    "vision.image_crop_resolution",
    "vision.mm_",
    "vision.projection_dim",
};

static bool is_named(gs_text key, size_t at, const char *name) {
    const size_t length = strlen(name);
    return gs_has_at(key, at, name) && (at + length == key.length || strchr("._", name[length - 1]));
}

static bool has_usual_values(const gs_entry *entry, const double usual[2]) {
    if (entry->type == GS_VALUE_STRING) return false;
    for (size_t i = 0; i < entry->count; i++)
        if (gs_entry_number(entry, i) != usual[0] && gs_entry_number(entry, i) != usual[1]) return false;
    return true;
}

/* Weights that are stored after a Hadamard rotation need the same rotation of their inputs. */
static bool tells_of_rotation(gs_text key) {
    if (gs_has_at(key, 0, "general.")) return false;
    for (size_t at = 0; at < key.length; at++)
        if (gs_has_at(key, at, "hadamard")) return true;
    return false;
}

typedef enum { IS_HARMLESS, IS_UNKNOWN, IS_DECISIVE } verdict;

static verdict judge(const gs_entry *entry, const char *prefix) {
    const size_t at = strlen(prefix) + 1;
    if (entry->was_read) return IS_HARMLESS;
    if (tells_of_rotation(entry->name)) return IS_DECISIVE;
    if (!gs_has_at(entry->name, 0, prefix) || !gs_has_at(entry->name, at - 1, ".")) return IS_HARMLESS;
    for (int i = 0; i < GS_COUNT(DECISIVE); i++)
        if (is_named(entry->name, at, DECISIVE[i].name))
            return has_usual_values(entry, DECISIVE[i].usual) ? IS_HARMLESS : IS_DECISIVE;
    for (int i = 0; i < GS_COUNT(HARMLESS); i++)
        if (is_named(entry->name, at, HARMLESS[i])) return IS_HARMLESS;
    return IS_UNKNOWN;
}

enum { MOST_NAMED = 6, NAMES_BYTES = 1024, WARNING_BYTES = 2400 };

static const char *warning_about(gs_gguf *file, const gs_text *keys, int count) {
    char names[NAMES_BYTES], *warning = gs_gguf_alloc(file, WARNING_BYTES, 1);
    if (!warning) return NULL;
    int used = 0;
    for (int i = 0; i < GS_MIN(count, MOST_NAMED); i++)
        used += snprintf(names + used, sizeof names - used, "%s%.*s", i ? ", " : "", GS_SHOW(keys[i]));
    if (count > MOST_NAMED) snprintf(names + used, sizeof names - used, " and %d more", count - MOST_NAMED);
    snprintf(warning, WARNING_BYTES,
             "%.1024s: this engine does not know %s. If the model depends on that, its answers are wrong; "
             "`ggsmith verify` compares them with the checkpoint's.",
             file->path, names);
    for (char *c = warning; *c; c++)
        if ((unsigned char)*c < ' ') *c = '?'; /* a key must not drive the terminal */
    return warning;
}

const char *gs_check_unread_keys(gs_gguf *file, const char *prefix) {
    gs_text unknown[MOST_NAMED];
    int count = 0;
    for (const gs_entry *entry = file->entries; entry < file->entries + file->entry_count; entry++) {
        const verdict found = judge(entry, prefix);
        if (found == IS_DECISIVE)
            gs_gguf_fail(file,
                         "its key %.*s changes the answers, and this engine does not follow it. Run the file in the "
                         "engine that it was made for, or drop a stray key with `ggsmith edit --remove`.",
                         GS_SHOW(entry->name));
        if (found == IS_UNKNOWN && count++ < MOST_NAMED) unknown[count - 1] = entry->name;
    }
    return count ? warning_about(file, unknown, count) : NULL;
}
