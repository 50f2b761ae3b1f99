#include "runtime/drafts/speculator.h"

#include "base/error.h"
#include "runtime/drafts/drafter.h"
#include "runtime/drafts/lookup.h"
#include "runtime/eval.h"

typedef struct {
    gs_draft looked_up, modelled;
    gs_drafts counts;
    int32_t first_ahead; /* the index of the token that the first row of `logits` follows */
    float *logits;       /* [longest_draft][vocabulary] */
} sequence_drafts;

typedef struct gs_speculator {
    bool looks_up;
    gs_costs costs;
    sequence_drafts *sequences;
    float *pass_logits; /* [row][vocabulary] */
} gs_speculator;

enum { LOOKUP = 1, DRAFT_MODEL = 2, MTP = 4 };

/* llama.cpp's names. Its five kinds of n-gram drafts are one here. */
static const struct {
    const char *name;
    int source;
} TYPES[] = {{"none", 0},           {"ngram-simple", LOOKUP}, {"ngram-map-k", LOOKUP},       {"ngram-map-k4v", LOOKUP},
             {"ngram-mod", LOOKUP}, {"ngram-cache", LOOKUP},  {"draft-simple", DRAFT_MODEL}, {"draft-mtp", MTP}};

static bool read_sources(const gs_context_options *options, int *sources) {
    *sources = options->draft_model ? DRAFT_MODEL : 0;
    bool has_none = false;
    for (const char *rest = options->spec_type; rest;) {
        const gs_text name = {rest, strcspn(rest, ",+")};
        int i = 0;
        while (i < GS_COUNT(TYPES) && !gs_text_is(name, TYPES[i].name)) i++;
        if (i == GS_COUNT(TYPES))
            return gs_fail("there are no drafts of the type \"%.*s\". Give --spec-type ngram-simple, draft-simple, "
                           "draft-mtp or none.",
                           GS_SHOW(name));
        *sources |= TYPES[i].source;
        has_none |= !TYPES[i].source;
        rest = rest[name.length] ? rest + name.length + 1 : NULL;
    }
    if (has_none) *sources = 0;
    if ((*sources & DRAFT_MODEL) && !options->draft_model)
        return gs_fail("drafts of the type draft-simple need a draft model. Give its GGUF file with -md.");
    return !(*sources & DRAFT_MODEL) || !(*sources & MTP) ||
           gs_fail("draft-mtp uses the model's own layers, and no draft model beside them. Leave one of the two out.");
}

/* Each draft token costs a recurrent model a copy of its state. */
static int default_longest_draft(const gs_plan *plan) {
    for (int i = 0; i < plan->state_count; i++)
        if (plan->states[i]->kind == GS_RECURRENT) return 7;
    return 23;
}

static void reset(sequence_drafts *own) {
    gs_reset_lookup(&own->looked_up);
    gs_reset_modelled(&own->modelled);
}

static bool take_memory(gs_context *context, gs_speculator *s) {
    const size_t row_bytes = context->model->vocab.size * sizeof(float);
    const int sequences = context->options.sequences, longest = context->longest_draft;
    s->sequences = GS_NEW(&context->arena, sequence_drafts, sequences);
    s->pass_logits =
        gs_arena_alloc(&context->arena, GS_MIN(sequences * (longest + 1), GS_MOST_CHECKED_ROWS), row_bytes);
    if (!s->sequences || !s->pass_logits) return false;
    for (sequence_drafts *own = s->sequences; own < s->sequences + sequences; own++) {
        reset(own);
        own->logits = gs_arena_alloc(&context->arena, longest, row_bytes);
        if (!own->logits) return false;
    }
    return true;
}

bool gs_create_speculator(gs_context *context) {
    const gs_context_options *options = &context->options;
    const int32_t given = options->longest_draft, shortest = options->shortest_draft;
    int sources;
    if (!read_sources(options, &sources) || !gs_check_range("the longest draft", given, 0, GS_MAX_DRAFT) ||
        !gs_check_range("the shortest draft", shortest, 0, given ? given : GS_MAX_DRAFT))
        return false;
    if (!sources) return true;
    if (!gs_check_purpose(context->model, GS_GENERATES)) return false;
    context->longest_draft = given ? given : GS_MAX(default_longest_draft(&context->model->plan), shortest);
    gs_speculator *s = context->speculator = GS_NEW(&context->arena, gs_speculator, 1);
    if (!s || !take_memory(context, s)) return false;
    s->looks_up = sources & LOOKUP;
    gs_guess_costs(&s->costs);
    return sources == LOOKUP || gs_open_drafter(context, options->draft_model);
}

static int32_t next_token(const gs_sequence *sequence) {
    return sequence->ahead ? sequence->history[sequence->length].token : -1;
}

bool gs_sequence_drafts(const gs_context *context, int32_t sequence, gs_drafts *drafts) {
    if (!gs_check_range("the sequence", sequence, 0, context->options.sequences - 1)) return false;
    *drafts = context->speculator ? context->speculator->sequences[sequence].counts : (gs_drafts){0};
    drafts->next = next_token(&context->sequences[sequence]);
    return true;
}

/* The sequences of a call that need a pass. */
typedef struct {
    int count;
    gs_input inputs[GS_MOST_CHECKED_ROWS];
    float *logits[GS_MOST_CHECKED_ROWS]; /* the caller's */
    const gs_draft *drafts[GS_MOST_CHECKED_ROWS];
    int rooms[GS_MOST_CHECKED_ROWS], lengths[GS_MOST_CHECKED_ROWS]; /* the most tokens of each draft, and the chosen */
} pass;

/* Past LongRoPE's short context, a draft would change the frequencies of the tokens before it. */
static int room_after(const gs_context *context, int32_t length) {
    const int32_t line = context->model->short_context;
    const int32_t end = line >= length ? GS_MIN(line, context->options.length) : context->options.length;
    return GS_MIN(context->longest_draft, end - length);
}

/* The sources read the new token from the history, where the pass will put it again. */
static void join_pass(gs_context *context, pass *p, const gs_input *input, float *logits) {
    const gs_speculator *s = context->speculator;
    gs_sequence *sequence = &context->sequences[input->sequence];
    sequence_drafts *own = &s->sequences[input->sequence];
    gs_drop_draft(context, input->sequence);
    sequence->history[sequence->length].token = input->token;
    own->looked_up.first = own->modelled.first = sequence->length + 1;
    own->looked_up.count = own->modelled.count = 0;
    const int i = p->count++;
    p->inputs[i] = *input;
    p->logits[i] = logits;
    p->rooms[i] = room_after(context, sequence->length + 1);
    if (s->looks_up) gs_look_up_draft(&context->model->vocab, sequence->history, p->rooms[i], &own->looked_up);
    const bool prefers_lookup = own->looked_up.count >= GS_MAX(context->options.shortest_draft, 1) &&
                                gs_chance_of(&own->looked_up, 1) >= gs_rate_value(own->modelled.overall);
    p->drafts[i] = !context->drafter || prefers_lookup ? &own->looked_up : &own->modelled;
}

/* The draft model adds a token at a time to those drafts whose next one is expected to pay. */
static bool make_drafts(gs_context *context, pass *p) {
    gs_speculator *s = context->speculator;
    const int shortest = context->options.shortest_draft;
    for (int length = 0;; length++) {
        const float share = s->costs.of_draft_step / (float)p->count;
        const float needed = gs_choose_lengths(&s->costs, p->drafts, p->count, shortest, share, p->lengths);
        gs_growing_draft growing[GS_MOST_CHECKED_ROWS];
        int count = 0;
        for (int i = 0; i < p->count; i++) {
            gs_draft *draft = &s->sequences[p->inputs[i].sequence].modelled;
            if (p->drafts[i] != draft || draft->count < length || length == p->rooms[i] ||
                !gs_can_extend(context, draft))
                continue;
            if (length < shortest || gs_chance_of(draft, length) * gs_rate_value(draft->overall) >= needed)
                growing[count++] = (gs_growing_draft){p->inputs[i].sequence, draft};
            else if (!length) gs_fade(&draft->overall);
        }
        if (!count) return true;
        const long long start = gs_microseconds();
        if (!gs_extend_drafts(context, growing, count)) return false;
        gs_note_draft_step(&s->costs, 1e-6 * (double)(gs_microseconds() - start));
    }
}

/* A draft's last token is the model's last input, so each of its tokens has a row of logits. */
static bool run_pass(gs_context *context, const pass *p) {
    gs_speculator *s = context->speculator;
    gs_input inputs[GS_MOST_CHECKED_ROWS];
    int rows = 0;
    for (int i = 0; i < p->count; i++) {
        const gs_draft *draft = p->drafts[i];
        inputs[rows++] = p->inputs[i];
        for (int at = 0; at < p->lengths[i]; at++)
            inputs[rows++] = (gs_input){draft->tokens[at], p->inputs[i].sequence, true};
        context->sequences[p->inputs[i].sequence].draft = (gs_range){draft->first, draft->first + p->lengths[i]};
    }
    const long long start = gs_microseconds();
    if (!gs_eval_drafts(context, inputs, NULL, rows, s->pass_logits)) return false;
    gs_note_pass(&s->costs, rows, 1e-6 * (double)(gs_microseconds() - start));
    return true;
}

static void hand_out_logits(gs_context *context, const pass *p) {
    const size_t vocab_size = context->model->vocab.size;
    const float *row = context->speculator->pass_logits;
    for (int i = 0; i < p->count; i++) {
        gs_sequence *sequence = &context->sequences[p->inputs[i].sequence];
        sequence_drafts *own = &context->speculator->sequences[p->inputs[i].sequence];
        memcpy(p->logits[i], row, vocab_size * sizeof *row);
        memcpy(own->logits, row + vocab_size, p->lengths[i] * vocab_size * sizeof *row);
        row += (1 + p->lengths[i]) * vocab_size;
        sequence->ahead = p->lengths[i];
        sequence->length -= p->lengths[i];
        own->first_ahead = sequence->length;
        own->counts.drafted += p->lengths[i];
    }
}

/* A token that would never have been generated may give logits that are not finite. That must not fail the call. */
static bool check_drafts(gs_context *context, pass *p) {
    if (!make_drafts(context, p)) return false;
    if (!run_pass(context, p)) {
        memset(p->lengths, 0, sizeof p->lengths);
        if (!run_pass(context, p)) return false;
    }
    hand_out_logits(context, p);
    return true;
}

static void accept_token(gs_context *context, int32_t number, float *logits) {
    const size_t vocab_size = context->model->vocab.size;
    gs_sequence *sequence = &context->sequences[number];
    sequence_drafts *own = &context->speculator->sequences[number];
    memcpy(logits, own->logits + (sequence->length - own->first_ahead) * vocab_size, vocab_size * sizeof *logits);
    sequence->length++;
    sequence->ahead--;
    own->counts.accepted++;
}

static bool generate(gs_context *context, const gs_input *inputs, int count, float *logits) {
    const size_t vocab_size = context->model->vocab.size;
    bool is_drafted[GS_MOST_CHECKED_ROWS];
    pass p = {0};
    for (int i = 0; i < count; i++) {
        const gs_sequence *sequence = &context->sequences[inputs[i].sequence];
        sequence_drafts *own = &context->speculator->sequences[inputs[i].sequence];
        gs_score_draft(&own->looked_up, sequence->length, inputs[i].token);
        gs_score_draft(&own->modelled, sequence->length, inputs[i].token);
        is_drafted[i] = inputs[i].token == next_token(sequence);
        if (!is_drafted[i]) join_pass(context, &p, &inputs[i], logits + i * vocab_size);
    }
    if (p.count && !check_drafts(context, &p)) return false;
    for (int i = 0; i < count; i++)
        if (is_drafted[i]) accept_token(context, inputs[i].sequence, logits + i * vocab_size);
    return true;
}

/* Whether each input is the only one of its sequence, and wants logits. */
static bool is_generating(const gs_input *inputs, size_t count) {
    bool is_seen[GS_MAX_SEQUENCES] = {false};
    for (const gs_input *input = inputs; input < inputs + count; input++) {
        if (!input->wants_logits || is_seen[input->sequence]) return false;
        is_seen[input->sequence] = true;
    }
    return count < GS_MOST_CHECKED_ROWS;
}

bool gs_eval_with_drafts(gs_context *context, const gs_input *inputs, size_t count, float *logits) {
    if (!gs_check_inputs(context, inputs, count, logits)) return false;
    if (is_generating(inputs, count)) return generate(context, inputs, (int)count, logits);
    for (const gs_input *input = inputs; input < inputs + count; input++)
        if (!input->wants_logits) reset(&context->speculator->sequences[input->sequence]); /* a new prompt */
    return gs_eval_with_images(context, inputs, NULL, count, logits);
}
