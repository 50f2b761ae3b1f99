#include "runtime/drafts/drafter.h"

#include <math.h>
#include <stdio.h>

#include "base/error.h"
#include "model/family.h"
#include "runtime/drafts/hidden.h"
#include "runtime/eval.h"

enum {
    LONGEST_LAG = 64, /* so many unread tokens are read at once, even if no draft is wanted */
    FEW_UNREAD = GS_MAX_BATCH / GS_MOST_CHECKED_ROWS, /* these share the pass that starts a draft */
};

/* An MTP layer's row has a token and the model's hidden state from the token before. So it has no row for a sequence's
 * first token, and its indices are 1 lower. In a draft, its own hidden states stand in for the model's. */
typedef struct gs_drafter {
    gs_model *opened, mtp;
    gs_placement *placement;
    gs_context *context;
    int shift;
    int32_t shared_tokens;
    int32_t guessed_from[GS_MAX_SEQUENCES]; /* the MTP layer's first row with a hidden state of its own */
    gs_hidden_states hidden;
    float *logits; /* [sequence of a pass][its vocabulary] */
    int count;
    gs_input inputs[GS_MAX_BATCH];
    gs_image_token states[GS_MAX_BATCH];
} gs_drafter;

/* A token's grade goes by the probability that the drafter gives it. */
static const float LEAST_PROBABILITIES[GS_GRADES] = {0, 0.2f, 0.35f, 0.5f, 0.65f, 0.8f, 0.9f, 0.97f};
static const float GUESSES[GS_GRADES] = {0.2f, 0.35f, 0.45f, 0.6f, 0.7f, 0.8f, 0.9f, 0.97f}, OVERALL_GUESS = 0.7f;

void gs_reset_modelled(gs_draft *draft) { gs_reset_draft(draft, GUESSES, OVERALL_GUESS); }

/* The models of a family differ in their control tokens, and in how far their vocabularies are padded. */
static bool check_tokens(const gs_model *model, const gs_model *draft, int32_t shared) {
    for (int32_t id = 0; id < shared; id++) {
        const gs_token *ours = &model->vocab.tokens[id], *theirs = &draft->vocab.tokens[id];
        if (ours->is_control || theirs->is_control) continue;
        if (ours->bytes.length != theirs->bytes.length ||
            memcmp(ours->bytes.bytes, theirs->bytes.bytes, ours->bytes.length))
            return gs_fail("%s: cannot draft for %s, since their token %d differs. Give -md a smaller model with the "
                           "same tokenizer.",
                           draft->file.path, model->file.path, id);
    }
    return true;
}

static const gs_model *open_draft_model(const gs_model *model, gs_drafter *d, const char *path) {
    d->opened = gs_model_open(path);
    if (!d->opened || !gs_check_weights(d->opened) || !gs_check_purpose(d->opened, GS_GENERATES)) return NULL;
    d->shared_tokens = GS_MIN(model->vocab.size, d->opened->vocab.size);
    return check_tokens(model, d->opened, d->shared_tokens) ? d->opened : NULL;
}

static const gs_model *open_mtp(gs_context *context, gs_drafter *d) {
    d->shift = 1;
    d->shared_tokens = context->model->vocab.size;
    const int rows = GS_MAX_BATCH + LONGEST_LAG + 1;
    return gs_load_mtp_layer(context->model, &d->mtp) && gs_open_hidden_states(&d->hidden, context, rows) ? &d->mtp
                                                                                                          : NULL;
}

/* It goes as a whole to the model's device, if there is one. */
static bool place(const gs_context *context, gs_drafter *d, const gs_model *model) {
    const gs_placed *placed = context->options.placement ? &context->options.placement->text : NULL;
    if (!placed || !placed->device) return true;
    gs_placement_options options = GS_PLACEMENT_DEFAULTS;
    if (placed->is_demanded) options.device = placed->device->name;
    d->placement = gs_place(model, NULL, &options);
    return d->placement;
}

bool gs_open_drafter(gs_context *context, const char *path) {
    gs_drafter *d = context->drafter = GS_NEW(&context->arena, gs_drafter, 1);
    if (!d) return false;
    const gs_model *model = path ? open_draft_model(context->model, d, path) : open_mtp(context, d);
    if (!model || !place(context, d, model)) return false;
    d->context = gs_create_follower(context, model, d->placement);
    if (!d->context) return false;
    const char *warning = gs_context_warning(d->context) ? d->context->warning : path ? model->warning : NULL;
    if (warning && !*context->warning) snprintf(context->warning, sizeof context->warning, "%s", warning);
    d->logits = GS_NEW(&context->arena, float, (size_t)context->options.sequences * model->vocab.size);
    return d->logits;
}

void gs_close_drafter(gs_context *context) {
    gs_drafter *d = context->drafter;
    if (!d) return;
    gs_context_free(d->context);
    gs_placement_free(d->placement);
    gs_model_close(d->opened);
    gs_arena_free(&d->mtp.file.arena);
}

/* Reading the main context's tokens */

static int32_t token_for_row(const gs_context *context, int32_t sequence, int32_t row) {
    const int32_t token = context->sequences[sequence].history[row + context->drafter->shift].token;
    return token < context->drafter->shared_tokens ? token : 0;
}

/* How many of the drafter's rows, up to `most`, still belong to the sequence. */
static int32_t agreed_rows(const gs_context *context, int32_t sequence, int32_t most) {
    const gs_drafter *d = context->drafter;
    const gs_sequence *own = &d->context->sequences[sequence];
    most = GS_MIN(most, d->shift ? GS_MIN(own->length, d->guessed_from[sequence]) : own->length);
    int32_t row = 0;
    while (row < most && own->history[row].token == token_for_row(context, sequence, row)) row++;
    return row;
}

static void queue(gs_drafter *d, int32_t sequence, int32_t token, const float *state) {
    d->inputs[d->count] = (gs_input){token, sequence};
    d->states[d->count++] = (gs_image_token){state};
}

static void queue_rows(gs_context *context, int32_t sequence, gs_range rows) {
    gs_drafter *d = context->drafter;
    for (int32_t row = rows.first; row < rows.end; row++)
        queue(d, sequence, token_for_row(context, sequence, row),
              d->shift ? gs_hidden_state(&d->hidden, sequence, row) : NULL);
    d->guessed_from[sequence] = rows.end;
}

static bool run_queue(gs_drafter *d) {
    const int count = d->count;
    d->count = 0;
    return gs_eval_drafts(d->context, d->inputs, d->states, count, d->logits);
}

/* Brings the drafter to `end` rows, unless it lacks at most `slack` of them. */
static bool catch_up(gs_context *context, int32_t sequence, int32_t end, int slack) {
    gs_drafter *d = context->drafter;
    end = GS_MIN(end, d->context->options.length);
    int32_t row = agreed_rows(context, sequence, end);
    if (end - row <= slack) return true;
    gs_truncate(d->context, sequence, row);
    for (; row < end; row += GS_MAX_BATCH) {
        queue_rows(context, sequence, (gs_range){row, GS_MIN(row + GS_MAX_BATCH, end)});
        if (!run_queue(d)) return false;
    }
    return true;
}

bool gs_run_with_drafter(gs_context *context, float *logits) {
    gs_drafter *d = context->drafter;
    const gs_batch *batch = &context->batch;
    if (!(d->shift ? gs_run_keeping_hidden_states(&d->hidden, context, logits)
                   : gs_runner_run(&context->runner, batch, 1, logits)))
        return false;
    int32_t ends[GS_MAX_SEQUENCES] = {0};
    for (const gs_row *row = batch->rows; row < batch->rows + batch->count; row++)
        if (!row->is_draft) ends[row->sequence] = row->index + 1;
    for (int32_t i = 0; i < context->options.sequences; i++)
        if (ends[i] && !catch_up(context, i, ends[i] - d->shift, LONGEST_LAG - 1)) return false;
    return true;
}

/* An MTP layer reads first what it has not, since the copy will have the hidden state of its last token only. */
bool gs_copy_in_drafter(gs_context *context, int32_t from, int32_t to, int32_t length) {
    gs_drafter *d = context->drafter;
    if (d->shift) {
        if (!catch_up(context, from, length - 1, 0)) return false;
        gs_copy_hidden_state(&d->hidden, from, to, length - 1);
    }
    d->guessed_from[to] = agreed_rows(context, from, length - d->shift);
    return gs_copy_sequence(d->context, from, to, d->guessed_from[to]);
}

/* Drafting */

bool gs_can_extend(const gs_context *context, const gs_draft *draft) {
    if (draft->count && context->model->vocab.tokens[draft->tokens[draft->count - 1]].is_end) return false;
    const int32_t rows = draft->first + draft->count - context->drafter->shift;
    return rows > 0 && rows <= context->drafter->context->options.length;
}

static void queue_next_input(gs_context *context, int32_t sequence, const gs_draft *draft) {
    gs_drafter *d = context->drafter;
    const int32_t end = draft->first + draft->count - d->shift;
    int32_t first = end - 1;
    if (draft->count) {
        queue(d, sequence, draft->tokens[draft->count - 1], d->shift ? gs_guessed_state(&d->hidden, sequence) : NULL);
    } else {
        first = agreed_rows(context, sequence, end - 1);
        gs_truncate(d->context, sequence, first);
        queue_rows(context, sequence, (gs_range){first, end});
    }
    d->inputs[d->count - 1].wants_logits = true;
    d->context->sequences[sequence].draft = (gs_range){first, end};
}

static void add_likeliest(gs_draft *draft, const float *logits, int32_t count) {
    int32_t best = 0;
    for (int32_t id = 1; id < count; id++)
        if (logits[id] > logits[best]) best = id;
    const float least = logits[best] - 10; /* the others add little, and most are those */
    float total = 0;
    for (int32_t id = 0; id < count; id++)
        if (logits[id] >= least) total += expf(logits[id] - logits[best]);
    uint8_t grade = GS_GRADES - 1;
    while (1 / total < LEAST_PROBABILITIES[grade]) grade--;
    draft->grades[draft->count] = grade;
    draft->tokens[draft->count++] = best;
}

bool gs_extend_drafts(gs_context *context, const gs_growing_draft *growing, int count) {
    gs_drafter *d = context->drafter;
    for (const gs_growing_draft *own = growing; own < growing + count; own++)
        if (!own->draft->count && !catch_up(context, own->sequence, own->draft->first - d->shift - 1, FEW_UNREAD - 1))
            return false;
    for (int i = 0; i < count; i++) queue_next_input(context, growing[i].sequence, growing[i].draft);
    if (!run_queue(d)) return false;
    for (int i = 0; i < count; i++) {
        if (d->shift && !gs_keep_guessed_state(&d->hidden, growing[i].sequence, &d->context->runner, i)) return false;
        add_likeliest(growing[i].draft, d->logits + (size_t)i * d->context->model->vocab.size, d->shared_tokens);
    }
    return true;
}
