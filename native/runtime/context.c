/* Contexts: keeps each sequence's length, and cuts inputs into batches for the back end. */
#include "runtime/context.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/error.h"

enum { LONGEST_DEFAULT_CONTEXT = 32768 };

struct gs_context {
    const gs_model *model;
    gs_context_options options;
    int32_t used[GS_MAX_SEQUENCES];
    bool is_long[GS_MAX_SEQUENCES]; /* which of LongRoPE's frequencies the cache was made with */
    gs_input *history;              /* [sequence][length], only for LongRoPE */
    int32_t *next_positions;        /* [sequence][length] after each token, only for M-RoPE */
    gs_batch batch;
    gs_team *team;
    gs_runner runner;
    char warning[GS_WARNING_BYTES];
};

static bool in_range(const char *what, int32_t value, int32_t lowest, int32_t highest) {
    return (value >= lowest && value <= highest) ||
           gs_fail("%s is %d; it must be from %d to %d.", what, value, lowest, highest);
}

/* A program that was built with an older header gives only the first fields. */
static bool settle_options(gs_context_options *options, const gs_context_options *given, const gs_model *model) {
    if (given && (given->size < offsetof(gs_context_options, placement) || given->size > sizeof *given))
        return gs_fail("context options must start from GS_CONTEXT_DEFAULTS.");
    if (given) memcpy(options, given, given->size);
    if (options->placement && options->placement->model != model) return gs_fail("the placement is another model's.");
    if (!options->length) options->length = GS_MIN(model->trained_context, LONGEST_DEFAULT_CONTEXT);
    if (!options->threads) options->threads = gs_default_threads();
    return in_range("the context length", options->length, 1, model->longest_context) &&
           in_range("the number of sequences", options->sequences, 1, GS_MAX_SEQUENCES) &&
           in_range("the number of threads", options->threads, 1, GS_MAX_THREADS);
}

static bool find_cache_type(const char *name, gs_type *type) {
    *type = !name || !strcmp(name, "f16") ? GS_F16 : !strcmp(name, "q8_0") ? GS_Q8_0 : GS_F32;
    return *type != GS_F32 || !strcmp(name, "f32") ||
           gs_fail("the KV cache has no type \"%.40s\". Use f16, q8_0 or f32.", name);
}

static bool take_memory(gs_context *context) {
    const gs_model *model = context->model;
    const gs_context_options *options = &context->options;
    const size_t tokens = (size_t)options->sequences * options->length;
    const gs_placement *placement = options->placement;
    gs_extent extent = {options->sequences, {options->length}, GS_MAX_BATCH};
    gs_cpu_backend *cpu = &context->runner.cpu;
    if (placement) strcpy(context->warning, placement->warning);
    return find_cache_type(options->key_type, &extent.cache.types[0]) &&
           find_cache_type(options->value_type, &extent.cache.types[1]) &&
           (context->team = gs_team_create(options->threads)) &&
           gs_runner_open(&context->runner, &model->plan, placement ? &placement->text : NULL, context->team, extent,
                          context->warning) &&
           (!model->short_context || (context->history = GS_NEW(&cpu->arena, gs_input, tokens))) &&
           (!model->has_sections || (context->next_positions = GS_NEW(&cpu->arena, int32_t, tokens)));
}

gs_context *gs_context_create(const gs_model *model, const gs_context_options *given) {
    gs_context_options options = GS_CONTEXT_DEFAULTS;
    if (!settle_options(&options, given, model)) return NULL;
    gs_context *context = calloc(1, sizeof *context);
    if (!context) {
        gs_fail("out of memory.");
        return NULL;
    }
    context->model = model;
    context->options = options;
    if (take_memory(context)) return context;
    gs_context_free(context);
    return NULL;
}

void gs_context_free(gs_context *context) {
    if (!context) return;
    gs_team_free(context->team);
    gs_runner_close(&context->runner);
    free(context);
}

int32_t gs_context_length(const gs_context *context) { return context->options.length; }

const char *gs_context_device(const gs_context *context) {
    return context->runner.placed ? context->runner.placed->device->name : "CPU";
}

const char *gs_context_warning(const gs_context *context) { return *context->warning ? context->warning : NULL; }

bool gs_check_projector(const gs_context *context, const gs_projector *projector) {
    return context->model == projector->model ||
           gs_fail("the projector was opened against another model than the context's.");
}

bool gs_open_vision(gs_context *context, const gs_projector *projector, const gs_plan *plan, gs_extent extent,
                    gs_runner *runner) {
    const gs_placement *p = context->options.placement;
    const gs_placed *placed = !p || p->projector != projector ? NULL : plan == &projector->tower ? &p->tower : &p->head;
    return gs_runner_open(runner, plan, placed, context->team, extent, context->warning);
}

static bool check_sequence(const gs_context *context, int32_t sequence) {
    return in_range("the sequence", sequence, 0, context->options.sequences - 1);
}

/* Also counts the inputs of each sequence. */
static bool check_inputs(const gs_context *context, const gs_input *inputs, size_t count, const float *logits,
                         size_t *added) {
    for (const gs_input *input = inputs; input < inputs + count; input++) {
        if (!gs_check_token(context->model, input->token) || !check_sequence(context, input->sequence)) return false;
        if (input->wants_logits && !logits) return gs_fail("an input wants logits, but there is no buffer for them.");
        added[input->sequence]++;
    }
    for (int i = 0; i < context->options.sequences; i++)
        if (context->used[i] + added[i] > (size_t)context->options.length)
            return gs_fail(
                "the prompt has %zu tokens, but the context holds %d. Shorten it, or set a larger context (-c).",
                context->used[i] + added[i], context->options.length);
    return true;
}

bool gs_check_inputs(const gs_context *context, const gs_input *inputs, size_t count, const float *logits) {
    return check_inputs(context, inputs, count, logits, (size_t[GS_MAX_SEQUENCES]){0});
}

bool gs_are_finite(const float *values, size_t count) {
    int unbounded = 0;
    for (size_t i = 0; i < count; i++) unbounded |= !(fabsf(values[i]) <= FLT_MAX);
    return !unbounded;
}

static gs_input *history_of(const gs_context *context, int32_t sequence) {
    return context->history + (size_t)sequence * context->options.length;
}

/* With M-RoPE, a picture's tokens share a position and add their row and column to it. */
static void place(gs_context *context, gs_row *row, const gs_pictured *pictured) {
    const gs_pictured own = pictured && pictured->embedding ? *pictured : (gs_pictured){.advance = 1};
    row->embedding = own.embedding;
    if (!context->next_positions) return;
    int32_t *next = context->next_positions + (size_t)row->sequence * context->options.length + row->index;
    const int32_t start = row->position[0] = row->index ? next[-1] : 0;
    row->position[1] = start + own.row, row->position[2] = start + own.column, *next = start + own.advance;
}

static bool run_batch(gs_context *context, const gs_input *inputs, const gs_pictured *pictured, int count,
                      float *logits) {
    gs_batch *batch = &context->batch;
    batch->count = count;
    batch->selected_count = 0;
    for (int i = 0; i < count; i++) {
        const int32_t token = inputs[i].token, sequence = inputs[i].sequence, index = context->used[sequence]++;
        batch->rows[i] = (gs_row){token, sequence, index, {index, index, index}, .is_long = context->is_long[sequence]};
        place(context, &batch->rows[i], pictured ? pictured + i : NULL);
        if (context->history) history_of(context, sequence)[index] = (gs_input){token, sequence, false};
        if (inputs[i].wants_logits) batch->selected[batch->selected_count++] = i;
    }
    return gs_runner_run(&context->runner, batch, 1, logits);
}

static bool run_inputs(gs_context *context, const gs_input *inputs, const gs_pictured *pictured, size_t count,
                       float *logits) {
    for (size_t done = 0; done < count; done += GS_MAX_BATCH) {
        if (!run_batch(context, inputs + done, pictured ? pictured + done : NULL,
                       (int)GS_MIN(count - done, GS_MAX_BATCH), logits))
            return false;
        const size_t written = (size_t)context->batch.selected_count * context->model->vocab.size;
        if (!gs_are_finite(logits, written))
            return gs_fail("%s: the logits are not finite, so its weights are damaged." GS_REMEDY_DAMAGED,
                           context->model->file.path);
        if (written) logits += written;
    }
    return true;
}

/* As in transformers, a sequence's length decides the frequencies of all its tokens. So one that crosses the line, in
 * either direction, is computed again. */
static bool choose_frequencies(gs_context *context, int32_t sequence, size_t added) {
    const int32_t used = context->used[sequence];
    const bool is_long = used + added > (size_t)context->model->short_context;
    if (is_long == context->is_long[sequence]) return true;
    context->is_long[sequence] = is_long;
    context->used[sequence] = 0;
    return run_inputs(context, history_of(context, sequence), NULL, used, NULL);
}

bool gs_eval_pictured(gs_context *context, const gs_input *inputs, const gs_pictured *pictured, size_t count,
                      float *logits) {
    if (!count) return true;
    size_t added[GS_MAX_SEQUENCES] = {0};
    if (!check_inputs(context, inputs, count, logits, added)) return false;
    int32_t before[GS_MAX_SEQUENCES];
    memcpy(before, context->used, sizeof before);
    bool done = true;
    for (int32_t i = 0; done && context->history && i < context->options.sequences; i++)
        done = !added[i] || choose_frequencies(context, i, added[i]);
    if (done && run_inputs(context, inputs, pictured, count, logits)) return true;
    memcpy(context->used, before, sizeof before);
    return false;
}

bool gs_eval(gs_context *context, const gs_input *inputs, size_t count, float *logits) {
    return gs_eval_pictured(context, inputs, NULL, count, logits);
}

bool gs_truncate(gs_context *context, int32_t sequence, int32_t length) {
    if (!check_sequence(context, sequence) || !in_range("the length to keep", length, 0, context->used[sequence]))
        return false;
    context->used[sequence] = length;
    return true;
}
