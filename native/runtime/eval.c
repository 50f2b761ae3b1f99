/* Appends inputs to a context's sequences, a batch at a time. Where the states have forgotten tokens that a sequence
 * still has, those run again first. */
#include "runtime/eval.h"

#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "format/finite.h"
#include "runtime/drafts/drafter.h"
#include "runtime/drafts/speculator.h"
#include "runtime/images/spans.h"

static bool check_sequence(const gs_context *context, int32_t sequence) {
    return gs_check_purpose(context->model, GS_GENERATES) &&
           gs_check_range("the sequence", sequence, 0, context->options.sequences - 1);
}

/* Also counts the inputs of each sequence. */
static bool check_inputs(const gs_context *context, const gs_input *inputs, size_t count, const float *logits,
                         size_t *added) {
    for (const gs_input *input = inputs; input < inputs + count; input++) {
        if (!gs_check_token(context->model, input->token) || !check_sequence(context, input->sequence)) return false;
        if (input->wants_logits && !logits) return gs_fail("an input wants logits, but there is no buffer for them.");
        added[input->sequence]++;
    }
    for (int i = 0; i < context->options.sequences; i++) {
        const size_t length = context->sequences[i].length + added[i];
        if (length > (size_t)context->options.length)
            return gs_fail(
                "the prompt has %zu tokens, but the context holds %d. Shorten it, or set a larger context (-c).",
                length, context->options.length);
    }
    return true;
}

bool gs_check_inputs(const gs_context *context, const gs_input *inputs, size_t count, const float *logits) {
    return check_inputs(context, inputs, count, logits, (size_t[GS_MAX_SEQUENCES]){0});
}

static void cut(gs_context *context, int32_t sequence, int32_t length) {
    gs_sequence *own = &context->sequences[sequence];
    own->ahead = 0;
    while (own->length > length) free(own->history[--own->length].embedding);
    gs_states_truncate(&context->runner.states, sequence, gs_shorten_last_span(own));
}

void gs_drop_draft(gs_context *context, int32_t sequence) {
    if (context->sequences[sequence].ahead) cut(context, sequence, context->sequences[sequence].length);
}

bool gs_truncate(gs_context *context, int32_t sequence, int32_t length) {
    if (!check_sequence(context, sequence) ||
        !gs_check_range("the length to keep", length, 0, context->sequences[sequence].length))
        return false;
    cut(context, sequence, length);
    return true;
}

/* With M-RoPE, a picture's tokens share a position and add their row and column to it. */
static bool remember(gs_context *context, const gs_input *input, gs_image_token image) {
    gs_sequence *own = &context->sequences[input->sequence];
    const int32_t start = own->length ? own->history[own->length - 1].next_position : 0;
    gs_past_token past = {input->token, {start, start, start}, start + 1};
    if (image.embedding && context->model->has_sections)
        past = (gs_past_token){input->token, {start, start + image.row, start + image.column}, start + image.advance};
    if (image.embedding && context->runner.states.may_replay) {
        const size_t bytes = context->model->image_width * sizeof(float);
        past.embedding = malloc(bytes);
        if (!past.embedding) return gs_fail("out of memory. Give fewer pictures.");
        memcpy(past.embedding, image.embedding, bytes);
    }
    own->history[own->length++] = past;
    return true;
}

gs_row gs_row_of(const gs_context *context, int32_t sequence, int32_t index) {
    const gs_sequence *own = &context->sequences[sequence];
    const gs_past_token *past = &own->history[index];
    gs_row row = {past->token,           sequence, index, .is_long = own->is_long, .embedding = past->embedding,
                  .groups = {past->span}};
    memcpy(row.position, past->position, sizeof row.position);
    row.is_draft = index >= own->draft.first && index < own->draft.end;
    row.starts_turn = index && !past[-1].embedding && context->model->vocab.tokens[past[-1].token].is_end;
    for (int back = 1; back <= GS_MIN(index, GS_COUNT(row.earlier_tokens)); back++)
        row.earlier_tokens[back - 1] = past[-back].embedding ? GS_IMAGE_TOKEN : past[-back].token;
    return row;
}

static bool run_batch(gs_context *context, float *logits) {
    gs_runner *runner = &context->runner;
    gs_batch *batch = &context->batch;
    batch->draft_count = 0;
    for (int i = 0; i < batch->count; i++) batch->draft_count += batch->rows[i].is_draft;
    if (!gs_states_begin_batch(&runner->states, batch)) return false;
    if (!(context->drafter ? gs_run_with_drafter(context, logits) : gs_runner_run(runner, batch, 1, logits)))
        return false;
    gs_states_end_batch(&runner->states, batch);
    return true;
}

static bool will_be_long(const gs_context *context, int32_t sequence, size_t added) {
    const int32_t short_context = context->model->short_context;
    return short_context && context->sequences[sequence].length + added > (size_t)short_context;
}

/* As in transformers, a sequence's length decides the frequencies of all its tokens. So one that crosses the line, in
 * either direction, is computed again. */
static void choose_frequencies(gs_context *context, int32_t sequence, size_t added) {
    gs_sequence *own = &context->sequences[sequence];
    const bool is_long = will_be_long(context, sequence, added);
    if (is_long != own->is_long) gs_states_truncate(&context->runner.states, sequence, 0);
    own->is_long = is_long;
}

int32_t gs_reused_length(const gs_context *context, int32_t sequence, size_t added) {
    if (!check_sequence(context, sequence)) return -1;
    if (will_be_long(context, sequence, added) != context->sequences[sequence].is_long) return 0;
    const int32_t reach = gs_states_reach(&context->runner.states, sequence);
    return GS_MIN(reach, context->sequences[sequence].length);
}

bool gs_catch_up(gs_context *context, int32_t sequence) {
    gs_drop_draft(context, sequence);
    const gs_past_token *history = context->sequences[sequence].history;
    const int32_t length = context->sequences[sequence].length;
    int32_t index = gs_states_resume(&context->runner.states, sequence, length);
    if (index < 0) return false;
    gs_batch *batch = &context->batch;
    while (index < length) {
        if (history[index].span.end) {
            if (!gs_replay_span(context, sequence, history[index].span)) return false;
            index = history[index].span.end;
            continue;
        }
        batch->count = batch->selected_count = 0;
        while (index < length && batch->count < GS_MAX_BATCH && !history[index].span.end)
            batch->rows[batch->count++] = gs_row_of(context, sequence, index++);
        if (!run_batch(context, NULL)) return false;
    }
    return true;
}

static bool fill_batch(gs_context *context, const gs_input *inputs, const gs_image_token *image_tokens, int count) {
    gs_batch *batch = &context->batch;
    batch->count = count;
    batch->selected_count = 0;
    for (int i = 0; i < count; i++) {
        const gs_image_token image = image_tokens ? image_tokens[i] : (gs_image_token){0};
        const int32_t sequence = inputs[i].sequence, index = context->sequences[sequence].length;
        if (!remember(context, &inputs[i], image)) return false;
        batch->rows[i] = gs_row_of(context, sequence, index);
        batch->rows[i].embedding = image.embedding;
        if (inputs[i].wants_logits) batch->selected[batch->selected_count++] = i;
    }
    return true;
}

static bool append(gs_context *context, const gs_input *inputs, const gs_image_token *image_tokens, size_t count,
                   float *logits) {
    for (size_t done = 0; done < count; done += GS_MAX_BATCH) {
        const int rows = (int)GS_MIN(count - done, GS_MAX_BATCH);
        if (!fill_batch(context, inputs + done, image_tokens ? image_tokens + done : NULL, rows) ||
            !run_batch(context, logits))
            return false;
        const size_t written = (size_t)context->batch.selected_count * context->model->vocab.size;
        if (!gs_are_finite(logits, written)) return gs_fail_for_logits(context->model, context->has_narrow_cache);
        if (written) logits += written;
    }
    return true;
}

bool gs_eval_with_images(gs_context *context, const gs_input *inputs, const gs_image_token *image_tokens, size_t count,
                         float *logits) {
    if (!count) return gs_check_purpose(context->model, GS_GENERATES);
    size_t added[GS_MAX_SEQUENCES] = {0};
    if (!check_inputs(context, inputs, count, logits, added)) return false;
    int32_t lengths[GS_MAX_SEQUENCES];
    for (int32_t i = 0; i < context->options.sequences; i++) {
        lengths[i] = context->sequences[i].length;
        if (!added[i]) continue;
        choose_frequencies(context, i, added[i]);
        if (!gs_catch_up(context, i)) return false;
    }
    if (append(context, inputs, image_tokens, count, logits)) return true;
    for (int32_t i = 0; i < context->options.sequences; i++)
        if (added[i]) cut(context, i, lengths[i]);
    return false;
}

bool gs_eval_drafts(gs_context *context, const gs_input *inputs, const gs_image_token *image_tokens, size_t count,
                    float *logits) {
    const bool done = gs_eval_with_images(context, inputs, image_tokens, count, logits);
    for (size_t i = 0; i < count; i++) context->sequences[inputs[i].sequence].draft = (gs_range){0};
    return done;
}

bool gs_eval(gs_context *context, const gs_input *inputs, size_t count, float *logits) {
    if (context->speculator) return gs_eval_with_drafts(context, inputs, count, logits);
    return gs_eval_with_images(context, inputs, NULL, count, logits);
}
