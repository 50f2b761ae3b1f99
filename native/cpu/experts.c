/* Mixtures of experts. The tokens that go to one expert are packed together, so that its weights are read once. */
#include "base/numbers.h"
#include "cpu/product.h"
#include "cpu/steps.h"

typedef struct {
    int token;
    float share;
} visit;

/* After the products' own memory come the packed inputs, results and hidden values. A worker's own ends in the sorted
 * visits. */
static gs_scratch scratch(const gs_step *step) {
    gs_scratch needed = gs_product_scratch(step);
    needed.shared_bytes +=
        (size_t)GS_MAX_BATCH * (step->in[0].width + step->out.width + step->weights[GS_DOWN].columns) * sizeof(float);
    needed.worker_bytes += (size_t)GS_MAX_BATCH * (step->in[1].width / 2) * sizeof(visit);
    return needed;
}

/* By expert, and then by token. Expert e has those from starts[e] up to starts[e + 1]. */
static void sort_visits(const gs_step *step, const gs_frame *frame, visit *visits, int *starts) {
    const gs_rows routes = gs_rows_of(frame, step->in[1]);
    const int experts = step->weights[GS_DOWN].count, used = step->in[1].width / 2;
    const int tokens = gs_step_rows(step, frame->batch);
    memset(starts, 0, (experts + 1) * sizeof *starts);
    for (int t = 0; t < tokens; t++)
        for (int i = 0; i < used; i++) starts[(int)gs_row_at(routes, t)[i]]++;
    for (int expert = 0; expert < experts; expert++) starts[expert + 1] += starts[expert];
    for (int t = tokens - 1; t >= 0; t--) {
        const float *own = gs_row_at(routes, t);
        for (int i = 0; i < used; i++) visits[--starts[(int)own[i]]] = (visit){t, own[used + i]};
    }
}

/* The experts that run between the same barriers: one with very many tokens, or several. */
typedef struct {
    gs_bundle up[MOST_BUNDLES], down[MOST_BUNDLES];
    int count, visits;
} expert_round;

typedef struct {
    gs_rows inputs, results, hidden;
} packed_rows;

static gs_rows rows_from(gs_rows rows, int first) { return (gs_rows){gs_row_at(rows, first), rows.stride}; }

/* Returns the first expert that is left for the next round. */
static int plan_round(const gs_step *step, const int *starts, int expert, packed_rows packed, expert_round *round) {
    round->count = round->visits = 0;
    for (; expert < step->weights[GS_DOWN].count && round->count < MOST_BUNDLES; expert++) {
        const int tokens = starts[expert + 1] - starts[expert], at = round->visits;
        if (!tokens) continue;
        if (round->count && (GS_MAX(tokens, round->up->tokens) > MOST_BUNDLE_TOKENS || at + tokens > GS_MAX_BATCH))
            break;
        const gs_rows hidden = rows_from(packed.hidden, at);
        round->up[round->count] = (gs_bundle){gs_expert_up(step, expert), rows_from(packed.inputs, at), hidden, tokens};
        round->down[round->count] =
            (gs_bundle){gs_expert_down(step, expert), hidden, rows_from(packed.results, at), tokens};
        round->count++;
        round->visits += tokens;
    }
    return expert;
}

static void clear_columns(gs_rows rows, int count, gs_range columns) {
    for (int t = 0; t < count; t++)
        memset(gs_row_at(rows, t) + columns.first, 0, (columns.end - columns.first) * sizeof(float));
}

/* Each worker packs and unpacks its own columns, so no barrier is needed between one round and the next. */
static void experts(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_rows in = gs_rows_of(frame, step->in[0]), out = gs_rows_of(frame, step->out);
    const gs_scratch of_products = gs_product_scratch(step);
    packed_rows packed = {{(float *)(frame->shared_scratch + of_products.shared_bytes), step->in[0].width}};
    packed.results = (gs_rows){gs_row_at(packed.inputs, GS_MAX_BATCH), step->out.width};
    packed.hidden = (gs_rows){gs_row_at(packed.results, GS_MAX_BATCH), step->weights[GS_DOWN].columns};
    const gs_range read = gs_share(worker, step->in[0].width), written = gs_share(worker, step->out.width);
    if (!step->accumulates) clear_columns(out, gs_step_rows(step, frame->batch), written);

    visit *visits = (visit *)((uint8_t *)gs_own_scratch(frame, worker) + of_products.worker_bytes);
    int starts[GS_MAX_EXPERTS + 1];
    sort_visits(step, frame, visits, starts);
    expert_round round;
    for (int expert = plan_round(step, starts, 0, packed, &round); round.count;
         expert = plan_round(step, starts, expert, packed, &round)) {
        for (int v = 0; v < round.visits; v++)
            memcpy(gs_row_at(packed.inputs, v) + read.first, gs_row_at(in, visits[v].token) + read.first,
                   (read.end - read.first) * sizeof(float));
        worker->barrier(worker);
        gs_multiply_bundles(round.up, round.count, frame, worker);
        gs_multiply_bundles(round.down, round.count, frame, worker);
        for (int v = 0; v < round.visits; v++) {
            const float *result = gs_row_at(packed.results, v), share = visits[v].share;
            float *sum = gs_row_at(out, visits[v].token);
            for (int i = written.first; i < written.end; i++) sum[i] += share * result[i];
        }
        visits += round.visits;
    }
}

const gs_kernel KERNEL(experts) = {experts, scratch};
