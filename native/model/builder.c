#include "model/builder.h"

#include <stdio.h>

gs_builder gs_start_plan(gs_plan *plan, gs_settings *settings, gs_weights *weights) {
    return (gs_builder){settings->file, settings, weights, plan, .layer = GS_NO_LAYER};
}

/* Returns the array, or a larger copy, with room for one more item. NULL if the file has failed. */
static void *with_room(gs_builder *b, void *items, int count, int *capacity, size_t item_bytes) {
    if (b->file->failed) return NULL;
    if (count < *capacity) return items;
    *capacity = GS_MAX(2 * count, 64);
    void *larger = gs_gguf_alloc(b->file, *capacity, item_bytes);
    if (larger && count) memcpy(larger, items, count * item_bytes);
    return larger;
}

/* For a mistake in a family, which no file can cause. */
static void require(gs_builder *b, bool holds, const char *rule) {
    if (!holds)
        gs_gguf_fail(b->file, "the engine's plan for %s is wrong: %s. Report this as a bug.", b->settings->architecture,
                     rule);
}

bool gs_next_layer(gs_builder *b) {
    const bool has_next = b->layer + 1 < b->plan->layer_count && !b->file->failed;
    b->layer = has_next ? b->layer + 1 : GS_NO_LAYER;
    if (has_next) snprintf(b->weights->prefix, sizeof b->weights->prefix, "%s%d.", b->layer_prefix, b->layer);
    else b->weights->prefix[0] = 0;
    return has_next;
}

static gs_value new_value(gs_builder *b, gs_buffer buffer) {
    gs_plan *plan = b->plan;
    gs_buffer *buffers = with_room(b, plan->buffers, plan->buffer_count, &b->buffer_capacity, sizeof *buffers);
    if (!buffers) return (gs_value){0};
    plan->buffers = buffers;
    buffers[plan->buffer_count] = buffer;
    return (gs_value){plan->buffer_count++, 0, buffer.width, buffer.width};
}

gs_value gs_input_value(gs_builder *b, const char *name, int width) { return new_value(b, (gs_buffer){width, name}); }

const gs_state *gs_new_state(gs_builder *b, gs_state state) {
    gs_plan *plan = b->plan;
    gs_state *own = gs_gguf_alloc(b->file, 1, sizeof *own);
    gs_state **states = with_room(b, plan->states, plan->state_count, &b->state_capacity, sizeof own);
    if (!states) return NULL;
    *own = state;
    own->number = plan->state_count;
    plan->states = states;
    states[plan->state_count++] = own;
    return own;
}

static void insert_step(gs_builder *b, int at, gs_step step) {
    gs_plan *plan = b->plan;
    gs_step *steps = with_room(b, plan->steps, plan->step_count, &b->step_capacity, sizeof *steps);
    if (!steps) return;
    memmove(steps + at + 1, steps + at, (plan->step_count - at) * sizeof *steps);
    steps[at] = step;
    plan->steps = steps;
    plan->step_count++;
}

static void append_step(gs_builder *b, gs_step step, gs_value out) {
    step.out = out;
    step.layer = b->layer;
    step.selected = b->selected;
    step.scale = 1;
    insert_step(b, b->plan->step_count, step);
}

gs_value gs_emit(gs_builder *b, gs_step step, int width) {
    const gs_value out = new_value(b, (gs_buffer){width});
    append_step(b, step, out);
    return out;
}

void gs_emit_in_place(gs_builder *b, gs_step step) { append_step(b, step, step.in[0]); }

static bool is_in(gs_view view, int buffer) { return view.width && view.buffer == buffer; }

static bool reads(const gs_step *step, int buffer) {
    for (int i = 0; i < GS_MAX_INPUTS; i++)
        if (is_in(step->in[i], buffer)) return true;
    return false;
}

/* The last step, if `y` is all of its result and it can take a scale or a sum. Otherwise the file fails. */
static gs_step *step_to_fold_into(gs_builder *b, gs_value y) {
    if (b->file->failed) return NULL;
    gs_step *last = b->plan->step_count ? &b->plan->steps[b->plan->step_count - 1] : NULL;
    require(b, last && !memcmp(&last->out, &y, sizeof y) && !last->accumulates, "only a new result can be folded");
    require(b, last && gs_describe_op(last->op)->can_accumulate, "that op takes no scale and no sum");
    return b->file->failed ? NULL : last;
}

gs_value gs_scaled(gs_builder *b, gs_value y, float scale) {
    gs_step *last = step_to_fold_into(b, y);
    if (last) last->scale *= scale;
    return y;
}

static void redirect(gs_builder *b, gs_value x, gs_value y, bool accumulates) {
    gs_step *last = step_to_fold_into(b, y);
    if (!last) return;
    require(b, x.width == y.width, "two values differ in width");
    require(b, last->op == GS_OP_NORM || last->op == GS_OP_MULTIPLY || !reads(last, x.buffer),
            "a product cannot write what it reads");
    last->out = x;
    last->accumulates = accumulates;
}

void gs_add(gs_builder *b, gs_value x, gs_value y) { redirect(b, x, y, true); }

void gs_assign(gs_builder *b, gs_value x, gs_value y) { redirect(b, x, y, false); }

/* The steps that first write a value and that last use it. An input is there from the start. */
typedef struct {
    int first, last;
} lifetime;

enum { BEFORE_THE_PLAN = -1, NEVER = INT32_MAX };

static lifetime *lifetimes_of(gs_builder *b) {
    const gs_plan *plan = b->plan;
    lifetime *lifetimes = gs_gguf_alloc(b->file, plan->buffer_count, sizeof *lifetimes);
    if (b->file->failed) return NULL;
    for (int value = 0; value < plan->buffer_count; value++)
        lifetimes[value] = (lifetime){plan->buffers[value].name ? BEFORE_THE_PLAN : NEVER, BEFORE_THE_PLAN};
    for (int i = 0; i < plan->step_count; i++) {
        const gs_step *step = &plan->steps[i];
        for (const gs_view *in = step->in; in < step->in + GS_MAX_INPUTS; in++) {
            if (!in->width) continue;
            require(b, lifetimes[in->buffer].first < i, "a value is read that no step has written");
            lifetimes[in->buffer].last = i;
        }
        lifetime *out = &lifetimes[step->out.buffer];
        *out = (lifetime){GS_MIN(out->first, i), i};
    }
    return b->file->failed ? NULL : lifetimes;
}

/* The last step with state in the last layer that writes any. Later layers may still read caches, as Gemma 4's do. */
static int last_step_for_all_rows(const gs_plan *plan) {
    const gs_step *steps = plan->steps;
    int last = plan->step_count - 1;
    while (last > 0 && (!steps[last].state || steps[last].op == GS_OP_ATTENTION)) last--;
    for (int i = last + 1; i < plan->step_count && steps[i].layer == steps[last].layer; i++)
        if (steps[i].state) last = i;
    return last;
}

void gs_drop_unwanted_rows(gs_builder *b) {
    gs_plan *plan = b->plan;
    const lifetime *lifetimes = lifetimes_of(b);
    if (!lifetimes) return;
    const int cut = last_step_for_all_rows(plan);
    for (int i = cut + 1; i < plan->step_count; i++) plan->steps[i].selected = true;
    for (int value = 0; value < plan->buffer_count; value++) {
        if (lifetimes[value].first > cut || lifetimes[value].last <= cut) continue;
        const int width = plan->buffers[value].width;
        const gs_view whole = {value, 0, width, width};
        insert_step(b, cut + 1,
                    (gs_step){GS_OP_SELECT, plan->steps[cut].layer, {whole}, whole, .scale = 1, .selected = true});
    }
}

/* A buffer, and the last step that uses it so far. */
typedef struct {
    gs_buffer buffer;
    int busy_until;
} tenancy;

/* Returns the number of buffers. Values come in the order of their first steps. Only those of one width share, so a
 * view's stride stays right. */
static int share_buffers(const gs_plan *plan, const lifetime *lifetimes, tenancy *tenancies, int *buffer_of) {
    int count = 0;
    for (int value = 0; value < plan->buffer_count; value++) {
        const gs_buffer wanted = plan->buffers[value];
        if (lifetimes[value].first == NEVER) continue; /* it was folded away */
        int chosen = wanted.name ? count : 0;
        while (chosen < count && (tenancies[chosen].buffer.width != wanted.width ||
                                  tenancies[chosen].busy_until >= lifetimes[value].first))
            chosen++;
        tenancies[chosen] = (tenancy){wanted, wanted.name ? NEVER : lifetimes[value].last};
        buffer_of[value] = chosen;
        count = GS_MAX(count, chosen + 1);
    }
    return count;
}

void gs_finish_plan(gs_builder *b, gs_value output, const char *name) {
    gs_plan *plan = b->plan;
    const lifetime *lifetimes = lifetimes_of(b);
    tenancy *tenancies = gs_gguf_alloc(b->file, plan->buffer_count, sizeof *tenancies);
    int *buffer_of = gs_gguf_alloc(b->file, plan->buffer_count, sizeof *buffer_of);
    if (b->file->failed) return;
    require(b, is_in(plan->steps[plan->step_count - 1].out, output.buffer), "the last step must write the output");
    plan->buffers[output.buffer].name = name;
    plan->buffer_count = share_buffers(plan, lifetimes, tenancies, buffer_of);
    for (int i = 0; i < plan->buffer_count; i++) plan->buffers[i] = tenancies[i].buffer;
    for (gs_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        for (int i = 0; i < GS_MAX_INPUTS; i++) step->in[i].buffer = buffer_of[step->in[i].buffer];
        step->out.buffer = buffer_of[step->out.buffer];
    }
    plan->output = buffer_of[output.buffer];
}
