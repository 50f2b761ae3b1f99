/* Chooses each token's experts. */
#include <math.h>

#include "base/numbers.h"
#include "cpu/steps.h"

/* Always picks distinct places, even among values that are NaN. The best so far stay in order, and an earlier one wins
 * a tie. */
static void pick_highest(const float *values, int count, int wanted, int *places) {
    for (int next = 0; next < count; next++) {
        int rank = GS_MIN(next, wanted);
        for (; rank > 0 && values[next] > values[places[rank - 1]]; rank--)
            if (rank < wanted) places[rank] = places[rank - 1];
        if (rank < wanted) places[rank] = next;
    }
}

static void exclude_groups(gs_route_args args, float *choices, int experts) {
    const int size = experts / args.groups;
    float sums[GS_MAX_EXPERTS];
    int order[GS_MAX_EXPERTS];
    for (int group = 0; group < args.groups; group++) {
        const float *own = choices + group * size;
        int best[2] = {0};
        pick_highest(own, size, 2, best);
        sums[group] = own[best[0]] + own[best[1]];
    }
    pick_highest(sums, args.groups, args.groups, order);
    for (int rank = args.groups_used; rank < args.groups; rank++)
        for (int i = 0; i < size; i++) choices[order[rank] * size + i] = -INFINITY;
}

static float logistic(float x) { return 1 / (1 + expf(-x)); }

/* These two fill `chosen` and `shares`, and return what the shares are yet to be divided by. */
static float route_by_sigmoid(const gs_step *step, const float *in, int used, int *chosen, float *shares) {
    const gs_route_args args = step->args.route;
    const float *biases = gs_floats_of(&step->weights[GS_CHOICE_BIASES]);
    const int experts = step->in[0].width;
    float choices[GS_MAX_EXPERTS], total = GS_ROUTE_EPSILON;
    for (int expert = 0; expert < experts; expert++)
        choices[expert] = logistic(in[expert]) + (biases ? biases[expert] : 0);
    if (args.groups) exclude_groups(args, choices, experts);
    pick_highest(choices, experts, used, chosen);
    for (int i = 0; i < used; i++) {
        shares[i] = logistic(in[chosen[i]]);
        total += shares[i];
    }
    return args.is_unnormalized ? 1 : total;
}

static float route_by_softmax(const gs_step *step, const float *in, int used, int *chosen, float *shares) {
    const int experts = step->in[0].width;
    pick_highest(in, experts, used, chosen);
    const float highest = in[chosen[0]];
    float total = 0;
    for (int i = 0; i < used; i++) shares[i] = expf(in[chosen[i]] - highest);
    if (step->args.route.is_unnormalized)
        for (int expert = 0; expert < experts; expert++) total += expf(in[expert] - highest);
    else
        for (int i = 0; i < used; i++) total += shares[i];
    return total;
}

static void route(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const float *scales = gs_floats_of(&step->weights[GS_EXPERT_SCALES]);
    const int used = step->out.width / 2;
    const gs_range mine = gs_share(worker, gs_step_rows(step, frame->batch));
    int chosen[GS_MAX_EXPERTS] = {0};
    for (int t = mine.first; t < mine.end; t++) {
        const float *in = gs_row_at(gs_rows_of(frame, step->in[0]), t);
        float *routes = gs_row_at(gs_rows_of(frame, step->out), t), *shares = routes + used;
        const float total = step->args.route.is_sigmoid ? route_by_sigmoid(step, in, used, chosen, shares)
                                                        : route_by_softmax(step, in, used, chosen, shares);
        for (int i = 0; i < used; i++) {
            routes[i] = (float)chosen[i];
            shares[i] = shares[i] / total * (scales ? scales[chosen[i]] : 1);
        }
    }
}

const gs_kernel KERNEL(route) = {route};
