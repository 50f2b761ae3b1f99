/* Mixtures of experts. The tokens that go to one expert are packed together, so that its weights are read once. */
#include <math.h>

#include "base/numbers.h"
#include "cpu/steps.h"

static bool is_routed(const float *routes, int count, int expert) {
    for (int i = 0; i < count; i++)
        if (routes[i] == (float)expert) return true;
    return false;
}

/* Always picks distinct experts, even among scores that are NaN. */
static void route_token(const float *scores, const float *scales, int experts, float *routes, int used) {
    float *shares = routes + used, total = 0;
    for (int i = 0; i < used; i++) {
        int best = -1;
        for (int expert = 0; expert < experts; expert++)
            if ((best < 0 || scores[expert] > scores[best]) && !is_routed(routes, i, expert)) best = expert;
        routes[i] = (float)best;
        shares[i] = expf(scores[best] - scores[(int)routes[0]]);
        total += shares[i];
    }
    for (int i = 0; i < used; i++) shares[i] = shares[i] / total * (scales ? scales[(int)routes[i]] : 1);
}

static void route(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_rows scores = gs_rows_of(frame, step->in[0]), routes = gs_rows_of(frame, step->out);
    const gs_range mine = gs_share(worker, gs_step_rows(step, frame->batch));
    for (int t = mine.first; t < mine.end; t++)
        route_token(gs_row_at(scores, t), gs_floats_of(&step->weights[GS_EXPERT_SCALES]), step->in[0].width,
                    gs_row_at(routes, t), step->out.width / 2);
}

/* After the products' own memory come an expert's packed inputs, results and hidden values. */
static gs_scratch scratch(const gs_step *step) {
    gs_scratch needed = gs_product_scratch(step);
    needed.shared_bytes +=
        (size_t)GS_MAX_BATCH * (step->in[0].width + step->out.width + step->weights[GS_DOWN].columns) * sizeof(float);
    return needed;
}

typedef struct {
    int token;
    float share;
} visit;

static int list_visits(const gs_step *step, const gs_frame *frame, int expert, visit *visits) {
    const gs_rows all_routes = gs_rows_of(frame, step->in[1]);
    const int used = step->in[1].width / 2;
    int count = 0;
    for (int t = 0; t < gs_step_rows(step, frame->batch); t++) {
        const float *routes = gs_row_at(all_routes, t);
        for (int i = 0; i < used; i++)
            if (routes[i] == (float)expert) visits[count++] = (visit){t, routes[used + i]};
    }
    return count;
}

static void clear_columns(gs_rows rows, int count, gs_range columns) {
    for (int t = 0; t < count; t++)
        memset(gs_row_at(rows, t) + columns.first, 0, (columns.end - columns.first) * sizeof(float));
}

/* Each worker packs and unpacks its own columns, so no barrier is needed between one expert and the next. */
static void experts(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_rows in = gs_rows_of(frame, step->in[0]), out = gs_rows_of(frame, step->out);
    const gs_rows inputs = {(float *)(frame->shared_scratch + gs_product_scratch(step).shared_bytes),
                            step->in[0].width};
    const gs_rows results = {gs_row_at(inputs, GS_MAX_BATCH), step->out.width};
    const gs_rows hidden = {gs_row_at(results, GS_MAX_BATCH), step->weights[GS_DOWN].columns};
    const gs_range packed = gs_share(worker, step->in[0].width), unpacked = gs_share(worker, step->out.width);
    if (!step->accumulates) clear_columns(out, gs_step_rows(step, frame->batch), unpacked);
    visit visits[GS_MAX_BATCH];
    for (int expert = 0; expert < step->weights[GS_GATE].count; expert++) {
        const int count = list_visits(step, frame, expert, visits);
        if (!count) continue;
        for (int v = 0; v < count; v++)
            memcpy(gs_row_at(inputs, v) + packed.first, gs_row_at(in, visits[v].token) + packed.first,
                   (packed.end - packed.first) * sizeof(float));
        const gs_product up = gs_expert_up(step, expert), down = gs_expert_down(step, expert);
        worker->barrier(worker);
        gs_multiply(&up, frame, worker, inputs, hidden, count);
        worker->barrier(worker);
        gs_multiply(&down, frame, worker, hidden, results, count);
        worker->barrier(worker);
        for (int v = 0; v < count; v++) {
            const float *result = gs_row_at(results, v);
            float *sum = gs_row_at(out, visits[v].token);
            for (int i = unpacked.first; i < unpacked.end; i++) sum[i] += visits[v].share * result[i];
        }
    }
}

const gs_kernel KERNEL(route) = {route};
const gs_kernel KERNEL(experts) = {experts, scratch};
