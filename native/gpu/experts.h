/* Mixtures of experts. The device sorts the tokens' visits by expert, so the host never waits for the routes. */
#pragma once

#include "gpu/products.h"

namespace gpu {

/* A group takes one token. NaN counts as the lowest score, so that the experts are always distinct. */
struct Route {
    static constexpr int THREADS = 128;
    struct Shared {
        float choices[GS_MAX_EXPERTS], of_groups[GS_MAX_EXPERTS];
        GroupSum<THREADS> sum;
    };
    gs_route_args args;
    gs_rows in, out;
    int experts, used;
    const float *scales, *biases;

    /* An earlier value wins a tie. */
    static GS_DEVICE int rank_among(const float *values, int count, int own) {
        int rank = 0;
        for (int other = 0; other < count; other++)
            rank += values[other] > values[own] || (values[other] == values[own] && other < own);
        return rank;
    }

    GS_DEVICE void exclude_groups(Shared &shared) const {
        const int size = experts / args.groups;
        for (int group = thread_index(); group < args.groups; group += THREADS) {
            float best = -INFINITY, second = -INFINITY;
            for (int e = group * size; e < (group + 1) * size; e++) {
                second = fmax(second, shared.choices[e] < best ? shared.choices[e] : best);
                best = fmax(best, shared.choices[e]);
            }
            shared.of_groups[group] = best + second;
        }
        sync_group();
        for (int e = thread_index(); e < experts; e += THREADS)
            if (rank_among(shared.of_groups, args.groups, e / size) >= args.groups_used) shared.choices[e] = -INFINITY;
        sync_group();
    }

    GS_DEVICE void operator()(Shared &shared) const {
        const float *logits = gs_row_at(in, group_x());
        float *routes = gs_row_at(out, group_x()), highest = -INFINITY, total = 0;
        for (int e = thread_index(); e < experts; e += THREADS) {
            const float choice = args.is_sigmoid ? 1 / (1 + exp(-logits[e])) + (biases ? biases[e] : 0) : logits[e];
            shared.choices[e] = fmax(choice, -INFINITY);
        }
        sync_group();
        if (args.groups) exclude_groups(shared);
        for (int e = 0; e < experts; e++) highest = fmax(highest, shared.choices[e]);
        for (int e = thread_index(); e < experts; e += THREADS) {
            const float score = args.is_sigmoid ? 1 / (1 + exp(-logits[e])) : exp(logits[e] - highest);
            const int rank = rank_among(shared.choices, experts, e);
            if (rank < used || args.is_unnormalized) total += score;
            if (rank >= used) continue;
            routes[rank] = (float)e;
            routes[used + rank] = score * (scales ? scales[e] : 1);
        }
        total = shared.sum(total) + GS_ROUTE_EPSILON;
        if (args.is_sigmoid && args.is_unnormalized) return;
        for (int i = thread_index(); i < used; i += THREADS) routes[used + i] /= total;
    }
};

/* Visit v is token v / used going to its expert number v % used. One group does it all. */
struct SortVisits {
    static constexpr int THREADS = 256;
    struct Shared {
        int counts[GS_MAX_EXPERTS];
    };
    gs_rows routes;
    int experts, used, tokens, bundle_size, bundle_count;
    Bundle *bundles;
    int *sources; /* the token at each place in the sorted order */
    int *places;  /* of each visit */

    template <class Action> GS_DEVICE void for_visits_to(int expert, Action action) const {
        for (int t = 0; t < tokens; t++)
            for (int i = 0; i < used; i++)
                if (gs_row_at(routes, t)[i] == (float)expert) action(t, t * used + i);
    }

    GS_DEVICE void operator()(Shared &shared) const {
        for (int e = thread_index(); e < experts; e += THREADS) {
            int count = 0;
            for_visits_to(e, [&](int, int) { count++; });
            shared.counts[e] = count;
        }
        for (int i = thread_index(); i < bundle_count; i += THREADS) bundles[i] = {};
        sync_group();
        for (int e = thread_index(); e < experts; e += THREADS) {
            int place = 0, bundle = 0;
            for (int earlier = 0; earlier < e; earlier++) {
                place += shared.counts[earlier];
                bundle += GS_CEIL_DIV(shared.counts[earlier], bundle_size);
            }
            for (int done = 0; done < shared.counts[e]; done += bundle_size)
                bundles[bundle++] = {e, place + done, GS_MIN(bundle_size, shared.counts[e] - done)};
            for_visits_to(e, [&](int token, int visit) {
                sources[place] = token;
                places[visit] = place++;
            });
        }
    }
};

/* Groups take tokens along x, and columns along y. */
struct MixExperts {
    static constexpr int THREADS = 256;
    using Shared = Nothing;
    gs_rows routes, results, out;
    const int *places;
    int used, width;
    bool accumulates;

    GS_DEVICE void operator()(Shared &) const {
        const int t = group_x(), column = group_y() * THREADS + thread_index();
        if (column >= width) return;
        const float *shares = gs_row_at(routes, t) + used;
        float sum = accumulates ? gs_row_at(out, t)[column] : 0;
        for (int i = 0; i < used; i++) sum += shares[i] * gs_row_at(results, places[t * used + i])[column];
        gs_row_at(out, t)[column] = sum;
    }
};

inline void start_route(Launcher &launch, const gs_step &step) {
    launch(Route{step.args.route, launch.rows(step.in[0]), launch.rows(step.out), step.in[0].width, step.out.width / 2,
                 gs_floats_of(&step.weights[GS_EXPERT_SCALES]), gs_floats_of(&step.weights[GS_CHOICE_BIASES])},
           launch.frame.count);
}

inline void start_experts(Launcher &launch, const gs_step &step) {
    const int experts = step.weights[GS_DOWN].count, used = step.in[1].width / 2;
    const int tokens = launch.frame.count, visits = tokens * used, size = bundle_size(tokens);
    const int count = GS_MIN(visits, experts + visits / size); /* an expert has one bundle that is not full */
    const size_t width = step.out.width, hidden_width = step.weights[GS_DOWN].columns;
    const gs_rows routes = launch.rows(step.in[1]);
    Bundle *bundles = launch.take<Bundle>(visits);
    int *sources = launch.take<int>(visits), *places = launch.take<int>(visits);
    const gs_rows hidden = {launch.take<float>(visits * hidden_width), hidden_width};
    const gs_rows results = {launch.take<float>(visits * width), width};
    launch(SortVisits{routes, experts, used, tokens, size, count, bundles, sources, places}, 1);
    multiply(launch, {gs_expert_up(&step, 0), launch.rows(step.in[0]), hidden, visits, bundles, sources}, tokens,
             count);
    multiply(launch, {gs_expert_down(&step, 0), hidden, results, visits, bundles}, visits, count);
    launch(MixExperts{routes, results, launch.rows(step.out), places, used, step.out.width, step.accumulates}, tokens,
           GS_CEIL_DIV(step.out.width, MixExperts::THREADS));
}

} // namespace gpu
