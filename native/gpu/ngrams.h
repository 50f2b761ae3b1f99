/* The steps of n-gram embeddings. A group takes a token along x, and a head along y. */
#pragma once

#include "gpu/rowwise.h"
#include "plan/ngrams.h"

namespace gpu {

struct Ngrams {
    static constexpr int THREADS = Gather::THREADS;
    using Shared = Nothing;
    gs_ngrams_args args;
    gs_weight weights[GS_HEAD_SIZES + 1];
    const gs_row *rows;
    gs_rows out;

    GS_DEVICE void operator()(Shared &) const {
        const gs_weight &table = weights[GS_TABLE];
        Gather::expand(table, gs_ngram_row(&args, weights, rows + group_x(), group_y()), 1, false,
                       gs_row_at(out, group_x()) + group_y() * table.columns);
    }
};

struct Similarity {
    static constexpr int THREADS = 256;
    using Shared = GroupSum<THREADS>;
    gs_rows firsts, seconds, out;
    int size;

    GS_DEVICE void operator()(Shared &sum) const {
        const int t = group_x(), head = group_y();
        float dot = 0;
        for (int i = head * size + thread_index(); i < (head + 1) * size; i += THREADS)
            dot = fma(gs_row_at(firsts, t)[i], gs_row_at(seconds, t)[i], dot);
        dot = sum(dot);
        if (!thread_index()) gs_row_at(out, t)[head] = gs_similarity(dot, size);
    }
};

inline void start_ngrams(Launcher &launch, const gs_step &step) {
    const gs_weight *weights = step.weights;
    launch(Ngrams{step.args.ngrams,
                  {weights[GS_TABLE], weights[GS_MULTIPLIERS], weights[GS_HEAD_OFFSETS], weights[GS_HEAD_SIZES]},
                  launch.frame.rows,
                  launch.rows(step.out)},
           launch.frame.count, step.out.width / weights[GS_TABLE].columns);
}

inline void start_similarity(Launcher &launch, const gs_step &step) {
    launch(Similarity{launch.rows(step.in[0]), launch.rows(step.in[1]), launch.rows(step.out),
                      step.in[0].width / step.out.width},
           launch.frame.count, step.out.width);
}

} // namespace gpu
