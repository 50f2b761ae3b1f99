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
static void route_token(const gs_plan *plan, const float *scores, float *routes) {
    float *shares = routes + plan->experts_used, total = 0;
    for (int i = 0; i < plan->experts_used; i++) {
        int best = -1;
        for (int expert = 0; expert < plan->experts; expert++)
            if ((best < 0 || scores[expert] > scores[best]) && !is_routed(routes, i, expert)) best = expert;
        routes[i] = (float)best;
        total += shares[i] = expf(scores[best] - scores[(int)routes[0]]);
    }
    for (int i = 0; i < plan->experts_used; i++) shares[i] /= total;
}

void gs_route(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_range mine = gs_share(worker, gs_step_rows(step, frame->batch));
    for (int t = mine.first; t < mine.end; t++)
        route_token(frame->plan, gs_frame_row(frame, step->in, t), gs_frame_row(frame, step->out, t));
}

/* An expert's packed inputs, results and hidden values. */
static size_t scratch_bytes(const gs_step *step) {
    return (size_t)GS_MAX_BATCH * (2 * step->parts->columns + step->parts->rows) * sizeof(float);
}

void gs_measure_experts(gs_frame *frame) {
    size_t most = 0;
    for (const gs_step *step = frame->plan->steps; step < frame->plan->steps + frame->plan->step_count; step++)
        if (step->kind == GS_STEP_EXPERTS) most = GS_MAX(most, scratch_bytes(step));
    frame->shared_bytes += most;
}

typedef struct {
    int token;
    float share;
} visit;

static int list_visits(const gs_step *step, const gs_frame *frame, int expert, visit *visits) {
    const int used = frame->plan->experts_used;
    int count = 0;
    for (int t = 0; t < gs_step_rows(step, frame->batch); t++) {
        const float *routes = gs_frame_row(frame, step->routes, t);
        for (int i = 0; i < used; i++)
            if (routes[i] == (float)expert) visits[count++] = (visit){t, routes[used + i]};
    }
    return count;
}

/* Each worker packs and unpacks its own columns, so no barrier is needed between one expert and the next. */
void gs_experts(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const size_t width = step->parts->columns;
    float *inputs = (float *)(frame->shared_scratch + frame->shared_bytes - scratch_bytes(step));
    float *results = inputs + GS_MAX_BATCH * width, *hidden = results + GS_MAX_BATCH * width;
    const gs_range mine = gs_share(worker, (int)width);
    visit visits[GS_MAX_BATCH];
    for (int expert = 0; expert < frame->plan->experts; expert++) {
        const int count = list_visits(step, frame, expert, visits);
        if (!count) continue;
        for (int v = 0; v < count; v++)
            memcpy(inputs + v * width + mine.first, gs_frame_row(frame, step->in, visits[v].token) + mine.first,
                   (mine.end - mine.first) * sizeof(float));
        const gs_step up = gs_expert_step(step, expert, true), down = gs_expert_step(step, expert, false);
        worker->barrier(worker);
        gs_multiply(&up, frame, worker, inputs, hidden, up.parts->rows, count);
        worker->barrier(worker);
        gs_multiply(&down, frame, worker, hidden, results, width, count);
        worker->barrier(worker);
        for (int v = 0; v < count; v++) {
            float *out = gs_frame_row(frame, step->out, visits[v].token);
            for (int i = mine.first; i < mine.end; i++) out[i] += visits[v].share * results[v * width + i];
        }
    }
}
