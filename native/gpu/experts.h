/* Mixtures of experts. The device sorts the tokens' visits by expert, so the host never waits for the routes. */
#pragma once

#include "gpu/products.h"

namespace gpu {

/* A group takes one token. NaN counts as the lowest score, so that the experts are always distinct. */
struct Route {
    static constexpr int THREADS = 128;
    struct Shared {
        float scores[GS_MAX_EXPERTS];
        GroupSum<THREADS> sum;
    };
    const float *in;
    float *out;
    int experts, used;

    GS_DEVICE void operator()(Shared &shared) const {
        const float *scores = in + (size_t)group_x() * experts;
        float *routes = out + (size_t)group_x() * 2 * used, total = 0;
        for (int e = thread_index(); e < experts; e += THREADS) shared.scores[e] = fmax(scores[e], -INFINITY);
        sync_group();
        for (int e = thread_index(); e < experts; e += THREADS) {
            const float own = shared.scores[e];
            float highest = own;
            int rank = 0;
            for (int other = 0; other < experts; other++) {
                rank += shared.scores[other] > own || (shared.scores[other] == own && other < e);
                highest = fmax(highest, shared.scores[other]);
            }
            if (rank < used) routes[rank] = (float)e, total += routes[used + rank] = exp(scores[e] - highest);
        }
        total = shared.sum(total);
        for (int i = thread_index(); i < used; i += THREADS) routes[used + i] /= total;
    }
};

/* Visit v is token v / used going to its expert number v % used. One group does it all. */
struct SortVisits {
    static constexpr int THREADS = 256;
    struct Shared {
        int counts[GS_MAX_EXPERTS];
    };
    const float *routes;
    int experts, used, tokens, bundle_size, bundle_count;
    Bundle *bundles;
    int *sources; /* the token at each place in the sorted order */
    int *places;  /* of each visit */

    template <class Action> GS_DEVICE void for_visits_to(int expert, Action action) const {
        for (int t = 0; t < tokens; t++)
            for (int i = 0; i < used; i++)
                if (routes[t * 2 * used + i] == (float)expert) action(t, t * used + i);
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
            for (int earlier = 0; earlier < e; earlier++)
                place += shared.counts[earlier], bundle += GS_CEIL_DIV(shared.counts[earlier], bundle_size);
            for (int done = 0; done < shared.counts[e]; done += bundle_size)
                bundles[bundle++] = {e, place + done, GS_MIN(bundle_size, shared.counts[e] - done)};
            for_visits_to(e, [&](int token, int visit) { sources[place] = token, places[visit] = place++; });
        }
    }
};

/* Groups take tokens along x, and columns along y. */
struct MixExperts {
    static constexpr int THREADS = 256;
    using Shared = Nothing;
    const float *routes, *results;
    const int *places;
    float *out;
    int used, width;

    GS_DEVICE void operator()(Shared &) const {
        const size_t t = group_x(), column = group_y() * THREADS + thread_index();
        if (column >= (size_t)width) return;
        float sum = out[t * width + column];
        for (int i = 0; i < used; i++)
            sum += routes[(2 * t + 1) * used + i] * results[(size_t)places[t * used + i] * width + column];
        out[t * width + column] = sum;
    }
};

inline void route(Launcher &launch, const gs_step &step) {
    const gs_plan &plan = *launch.frame.plan;
    launch(Route{launch.buffer(step.in), launch.buffer(step.out), plan.experts, plan.experts_used}, launch.frame.count);
}

inline void experts(Launcher &launch, const gs_step &step) {
    const gs_plan &plan = *launch.frame.plan;
    const int tokens = launch.frame.count, used = plan.experts_used, visits = tokens * used, size = bundle_size(tokens);
    const int width = step.parts->columns, hidden_width = step.parts->rows;
    const int count = GS_MIN(visits, plan.experts + visits / size); /* an expert has one bundle that is not full */
    const float *routes = launch.buffer(step.routes);
    Bundle *bundles = launch.take<Bundle>(visits);
    int *sources = launch.take<int>(visits), *places = launch.take<int>(visits);
    float *hidden = launch.take<float>((size_t)visits * hidden_width),
          *results = launch.take<float>((size_t)visits * width);
    launch(SortVisits{routes, plan.experts, used, tokens, size, count, bundles, sources, places}, 1);
    multiply(launch,
             {gs_expert_step(&step, 0, true), launch.buffer(step.in), hidden, hidden_width, visits, bundles, sources},
             tokens, count);
    multiply(launch, {gs_expert_step(&step, 0, false), hidden, results, width, visits, bundles}, visits, count);
    launch(MixExperts{routes, results, places, launch.buffer(step.out), used, width}, tokens,
           GS_CEIL_DIV(width, MixExperts::THREADS));
}

} // namespace gpu
