/* Copies the pairs that adapters have for a weight into its one low-rank term. */
#include "base/error.h"
#include "model/adapter.h"

enum { VALUES_AT_ONCE = 256 }; /* whole blocks of every type */

typedef struct {
    const gs_model *model;
    const gs_scaled_adapter *adapters;
    size_t count;
    gs_arena *arena;
} request;

/* It is absent if the adapter leaves the weight alone. */
static gs_pair pair_for(const request *r, size_t adapter, const gs_weight *weight) {
    const gs_scaled_adapter *own = &r->adapters[adapter];
    return own->scale ? own->adapter->pairs[weight->tensor - r->model->file.tensors] : (gs_pair){0};
}

/* Writes the values of a row from `at` on, `step` apart. `to` is F16 only if the tensor is. */
static void copy_row(const gs_tensor *from, size_t row, gs_type type, void *to, size_t at, size_t step) {
    const size_t length = from->shape[0];
    const uint8_t *data = from->data + row * gs_bytes_of(from->type, length);
    if (type == GS_F16) {
        for (size_t i = 0; i < length; i++) ((gs_half *)to)[at + i * step] = ((const gs_half *)data)[i];
        return;
    }
    for (size_t done = 0; done < length; done += VALUES_AT_ONCE) {
        float values[VALUES_AT_ONCE];
        const size_t count = GS_MIN(length - done, VALUES_AT_ONCE);
        gs_dequantize(from->type, data + gs_bytes_of(from->type, done), count, values);
        for (size_t i = 0; i < count; i++) ((float *)to)[at + (done + i) * step] = values[i];
    }
}

/* The pair takes the term's ranks from `first` on. In an embedding's, the two matrices have changed places. */
static void copy_pair(gs_pair pair, const gs_weight *weight, bool is_table, size_t first, void *a, void *b) {
    const gs_low_rank *term = &weight->low_rank;
    const size_t rank = pair.b->shape[0], columns = weight->columns;
    for (size_t row = 0; row < (size_t)weight->count * weight->rows; row++)
        copy_row(is_table ? pair.a : pair.b, weight->first_row + row, term->type, b, first * term->b_stride + row,
                 term->b_stride);
    if (is_table) {
        for (size_t column = 0; column < columns; column++)
            copy_row(pair.b, column, term->type, a, first * columns + column, columns);
        return;
    }
    for (size_t row = 0; row < weight->count * rank; row++)
        copy_row(pair.a, row, term->type, a, (row / rank * term->rank + first + row % rank) * columns, 1);
}

static bool add_term(const request *r, gs_weight *weight, bool is_table) {
    gs_low_rank *term = &weight->low_rank;
    term->type = GS_F16;
    for (size_t i = 0; i < r->count; i++) {
        const gs_pair pair = pair_for(r, i, weight);
        if (!pair.a) continue;
        term->rank += (int)pair.b->shape[0];
        if (pair.a->type != GS_F16 || pair.b->type != GS_F16) term->type = GS_F32;
    }
    if (!term->rank) return true;
    if (term->rank > GS_MAX_RANK)
        return gs_fail("the adapters' ranks for %.*s add up to %d; the limit is %d. Give fewer adapters.",
                       GS_SHOW(weight->tensor->name), term->rank, GS_MAX_RANK);
    term->b_stride = GS_ROUND_UP((size_t)weight->count * weight->rows, GS_LOW_RANK_PADDING) + GS_LOW_RANK_PADDING;
    float *scales = GS_NEW(r->arena, float, term->rank);
    void *a = gs_arena_alloc(r->arena, (size_t)weight->count * term->rank, gs_bytes_of(term->type, weight->columns));
    void *b = gs_arena_alloc(r->arena, term->rank, gs_bytes_of(term->type, term->b_stride));
    if (!scales || !a || !b) return false;
    for (size_t i = 0, done = 0; i < r->count; i++) {
        const gs_pair pair = pair_for(r, i, weight);
        if (!pair.a) continue;
        const size_t rank = pair.b->shape[0];
        const float alpha = r->adapters[i].adapter->alpha;
        copy_pair(pair, weight, is_table, done, a, b);
        for (size_t k = 0; k < rank; k++) scales[done++] = r->adapters[i].scale * (alpha ? alpha / (float)rank : 1);
    }
    term->scales = scales;
    term->a = a;
    term->b = b;
    return true;
}

static bool check_request(const request *r) {
    if (r->count > GS_MAX_ADAPTERS) return gs_fail("there are more than %d adapters. Give fewer.", GS_MAX_ADAPTERS);
    for (size_t i = 0; i < r->count; i++) {
        const gs_adapter *adapter = r->adapters ? r->adapters[i].adapter : NULL;
        if (!adapter) return gs_fail("adapter %d of the context is NULL.", (int)i);
        if (adapter->model != r->model)
            return gs_fail("%s: was opened against another model than the context's.", adapter->file.path);
        if (!isfinite(r->adapters[i].scale))
            return gs_fail("%s: its scale is %g. Give a finite number.", adapter->file.path, r->adapters[i].scale);
    }
    return true;
}

bool gs_adapt_plan(const gs_model *model, const gs_scaled_adapter *adapters, size_t count, gs_plan *plan,
                   gs_arena *arena) {
    const request r = {model, adapters, count, arena};
    *plan = model->plan;
    if (!count) return true;
    plan->has_adapters = true;
    plan->steps = GS_NEW(arena, gs_step, plan->step_count);
    if (!plan->steps || !check_request(&r)) return false;
    memcpy(plan->steps, model->plan.steps, plan->step_count * sizeof *plan->steps);
    for (gs_step *step = plan->steps; step < plan->steps + plan->step_count; step++)
        for (int slot = 0; slot < GS_MAX_MATRICES; slot++)
            if (gs_is_adaptable(step, slot) && !add_term(&r, &step->weights[slot], step->op == GS_OP_GATHER))
                return false;
    return true;
}
