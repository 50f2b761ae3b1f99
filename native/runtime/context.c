/* Makes and frees contexts, and copies their sequences. */
#include "runtime/context.h"

#include <stdlib.h>

#include "base/error.h"
#include "model/adapter.h"
#include "runtime/drafts/drafter.h"
#include "runtime/drafts/speculator.h"
#include "runtime/options.h"

enum { LONGEST_DEFAULT_CONTEXT = 32768 };

bool gs_check_range(const char *what, int32_t value, int32_t lowest, int32_t highest) {
    return (value >= lowest && value <= highest) ||
           gs_fail("%s is %d; it must be from %d to %d.", what, value, lowest, highest);
}

static bool settle_options(gs_context_options *options, const gs_context_options *given, const gs_model *model) {
    if (!gs_read_options(options, given, "GS_CONTEXT_DEFAULTS")) return false;
    if (options->placement && options->placement->model != model) return gs_fail("the placement is another model's.");
    const int32_t own_length = model->purpose == GS_GENERATES ? model->trained_context : model->embedder.max_length;
    if (!options->length) options->length = GS_MIN(own_length, LONGEST_DEFAULT_CONTEXT);
    if (!options->threads) options->threads = gs_default_threads();
    return gs_check_range("the context length", options->length, 1, model->longest_context) &&
           gs_check_range("the number of sequences", options->sequences, 1, GS_MAX_SEQUENCES) &&
           gs_check_range("the number of threads", options->threads, 1, GS_MAX_THREADS);
}

static bool find_cache_type(const char *name, gs_type *type) {
    if (!name || !strcmp(name, "f16")) *type = GS_F16;
    else if (!strcmp(name, "q8_0")) *type = GS_Q8_0;
    else if (!strcmp(name, "f32")) *type = GS_F32;
    else return gs_fail("the KV cache has no type \"%.40s\". Use f16, q8_0 or f32.", name);
    return true;
}

static bool take_memory(gs_context *context) {
    const gs_context_options *options = &context->options;
    const gs_placement *placement = options->placement;
    const int span = placement && placement->projector ? placement->projector->processor.longest_span : 0;
    context->longest_pass = GS_MAX(GS_MAX_BATCH, GS_MIN(span, options->length));
    gs_extent extent = {options->sequences, options->length, context->longest_pass,
                        .draft_rows = context->longest_draft};
    if (!find_cache_type(options->key_type, &extent.cache_types.of[GS_KEYS]) ||
        !find_cache_type(options->value_type, &extent.cache_types.of[GS_VALUES]))
        return false;
    context->has_narrow_cache = extent.cache_types.of[GS_KEYS] != GS_F32 || extent.cache_types.of[GS_VALUES] != GS_F32;
    /* An F32 cache asks for exact results. F16 files always get them, since other files are judged against those. */
    extent.float_rounding = context->has_narrow_cache ? GS_ROUNDS_BF16 : GS_ROUNDS_NO_FLOATS;
    const gs_model *model = context->model;
    if (!gs_adapt_plan(model, options->adapters, options->adapter_count, &context->plan, &context->arena)) return false;
    const gs_placed *placed = placement ? &placement->text : NULL;
    if (model->purpose != GS_GENERATES)
        return gs_passes_open(&context->passes, model, &context->plan, &context->runner, placed, context->team,
                              options->length, context->warning);
    if (!gs_runner_open(&context->runner, &context->plan, placed, context->team, extent, context->warning))
        return false;
    for (gs_sequence *sequence = context->sequences; sequence < context->sequences + options->sequences; sequence++) {
        sequence->history = GS_NEW(&context->arena, gs_past_token, options->length);
        if (!sequence->history) return false;
    }
    return true;
}

static gs_context *create(const gs_model *model, const gs_context_options *options, const gs_context *leader) {
    gs_context *context = calloc(1, sizeof *context);
    if (!context) {
        gs_fail("out of memory.");
        return NULL;
    }
    context->model = model;
    context->options = *options;
    context->is_follower = leader;
    context->team = leader ? leader->team : gs_team_create(options->threads);
    context->longest_draft = leader ? leader->longest_draft : 0;
    if (options->placement) gs_hold_placement(options->placement, context->warning);
    if (!context->team || !gs_create_speculator(context) || !take_memory(context)) {
        gs_context_free(context);
        return NULL;
    }
    if (options->placement && options->placement->text.device && !context->runner.placed) {
        gs_release_placement(options->placement, context->warning);
        context->options.placement = NULL;
    }
    return context;
}

gs_context *gs_context_create(const gs_model *model, const gs_context_options *given) {
    gs_context_options options = GS_CONTEXT_DEFAULTS;
    return gs_check_weights(model) && settle_options(&options, given, model) ? create(model, &options, NULL) : NULL;
}

gs_context *gs_create_follower(const gs_context *leader, const gs_model *model, const gs_placement *placement) {
    const gs_context_options *led = &leader->options;
    const gs_context_options options = {led->size,      GS_MIN(led->length, model->longest_context),
                                        led->sequences, led->threads,
                                        placement,      led->key_type,
                                        led->value_type};
    return create(model, &options, leader);
}

void gs_context_free(gs_context *context) {
    if (!context) return;
    for (int32_t i = 0; i < context->options.sequences; i++)
        if (context->sequences[i].length) gs_truncate(context, i, 0);
    gs_close_drafter(context);
    if (!context->is_follower) gs_team_free(context->team);
    gs_runner_close(&context->runner);
    gs_passes_close(&context->passes);
    if (context->options.placement) gs_release_placement(context->options.placement, NULL);
    gs_arena_free(&context->arena);
    free(context);
}

static bool copy_history(gs_sequence *to, const gs_sequence *from, int32_t length, size_t embedding_bytes) {
    to->is_long = from->is_long;
    for (int32_t i = 0; i < length; i++) {
        gs_past_token past = from->history[i];
        if (past.embedding) {
            past.embedding = malloc(embedding_bytes);
            if (!past.embedding) return gs_fail("out of memory. Give fewer pictures.");
            memcpy(past.embedding, from->history[i].embedding, embedding_bytes);
        }
        to->history[to->length++] = past;
    }
    return true;
}

bool gs_copy_sequence(gs_context *context, int32_t from, int32_t to, int32_t length) {
    const int32_t last = context->options.sequences - 1;
    if (!gs_check_purpose(context->model, GS_GENERATES) || !gs_check_range("the sequence to copy", from, 0, last) ||
        !gs_check_range("the sequence to replace", to, 0, last) ||
        !gs_check_range("the length to copy", length, 0, context->sequences[from].length))
        return false;
    if (from == to) return gs_truncate(context, to, length);
    gs_truncate(context, to, 0);
    if (copy_history(&context->sequences[to], &context->sequences[from], length,
                     context->model->image_width * sizeof(float)) &&
        gs_states_copy(&context->runner.states, from, to, length) &&
        (!context->drafter || gs_copy_in_drafter(context, from, to, length)))
        return gs_truncate(context, to, length); /* which may end inside a span */
    gs_truncate(context, to, 0);
    return false;
}

int32_t gs_context_length(const gs_context *context) { return context->options.length; }

const char *gs_context_device(const gs_context *context) {
    return context->runner.placed ? context->runner.placed->device->name : "CPU";
}

const char *gs_context_warning(const gs_context *context) { return *context->warning ? context->warning : NULL; }

bool gs_check_projector(const gs_context *context, const gs_projector *projector) {
    if (!gs_check_purpose(context->model, GS_GENERATES)) return false;
    return context->model == projector->model ||
           gs_fail("the projector was opened against another model than the context's.");
}

bool gs_open_vision(gs_context *context, const gs_projector *projector, const gs_plan *plan, gs_extent extent,
                    gs_runner *runner) {
    const gs_placement *placement = context->options.placement;
    const gs_placed *placed = NULL;
    if (placement && placement->projector == projector)
        placed = plan == &projector->tower ? &placement->tower : &placement->head;
    return gs_runner_open(runner, plan, placed, context->team, extent, context->warning);
}
