/* The light steps. But for select, a group takes one token's row. */
#pragma once

#include "gpu/pieces.h"

namespace gpu {

GS_DEVICE float low_rank_value(const gs_low_rank &term, const uint8_t *a_or_b, size_t at) {
    return term.type == GS_F16 ? from_half(((const gs_half *)a_or_b)[at]) : ((const float *)a_or_b)[at];
}

/* What rank k counts in a row of the stack. */
GS_DEVICE float scaled_b(const gs_low_rank &term, int k, size_t row) {
    return term.scales[k] * low_rank_value(term, term.b, k * term.b_stride + row);
}

struct Gather {
    static constexpr int THREADS = 128;
    using Shared = Nothing;
    gs_weight table;
    gs_gather_args args;
    float scale;
    bool accumulates, takes_embeddings;
    const gs_row *rows;
    gs_rows out;
    int width;

    template <class Piece>
    static GS_DEVICE void expand_as(const gs_weight &table, const uint8_t *row, float scale, bool accumulates,
                                    float *to) {
        for (int first = thread_index() * Piece::VALUES; first < table.columns; first += THREADS * Piece::VALUES) {
            const Piece piece = decode<Piece>(table.type, row, table.columns, first / Piece::VALUES);
            for (int i = 0; i < GS_MIN(Piece::VALUES, table.columns - first); i++)
                to[first + i] = value_of(piece, i) * scale + (accumulates ? to[first + i] : 0);
        }
    }

    static GS_DEVICE void expand(const gs_weight &table, const uint8_t *row, float scale, bool accumulates, float *to) {
        if (gs_is_float(table.type)) expand_as<Floats>(table, row, scale, accumulates, to);
        else expand_as<Codes>(table, row, scale, accumulates, to);
    }

    GS_DEVICE void add_low_rank(int row, float *to) const {
        const gs_low_rank &term = table.low_rank;
        sync_group();
        for (int i = thread_index(); i < table.columns; i += THREADS) {
            float sum = 0;
            for (int k = 0; k < term.rank; k++)
                sum += scaled_b(term, k, row) * low_rank_value(term, term.a, (size_t)k * table.columns + i);
            to[i] += sum * (scale * args.table_scale);
        }
    }

    GS_DEVICE void operator()(Shared &) const {
        const gs_row &row = rows[group_x()];
        float *to = gs_row_at(out, group_x());
        if (takes_embeddings && row.embedding) { /* the runner has put it there */
            for (int i = thread_index(); i < width; i += THREADS) to[i] *= scale;
            return;
        }
        if (!table.rows) {
            for (int i = thread_index(); i < width; i += THREADS) to[i] = accumulates ? to[i] : 0;
            return;
        }
        const int chosen = args.by_position ? row.position[0] : row.token;
        expand(table, gs_weight_row(&table, chosen), scale * args.table_scale, accumulates, to);
        if (table.low_rank.rank) add_low_rank(chosen, to);
    }
};

/* Far into a text a float cannot hold the angle, so what its rounding left out turns the result a little further. */
struct Angles {
    static constexpr int THREADS = 64;
    using Shared = Nothing;
    const float *frequencies, *long_frequencies, *axes;
    float magnitude;
    const gs_row *rows;
    gs_rows out;
    int pairs;

    GS_DEVICE void operator()(Shared &) const {
        const gs_row &row = rows[group_x()];
        for (int i = thread_index(); i < pairs; i += THREADS) {
            const float position = (float)row.position[(int)axes[i]];
            const float frequency = row.is_long ? long_frequencies[i] : frequencies[i];
            const float angle = position * frequency, rest = fma(position, frequency, -angle);
            float *turn = gs_row_at(out, group_x()) + 2 * i;
            turn[0] = magnitude * (cos(angle) * cos(rest) - sin(angle) * sin(rest));
            turn[1] = magnitude * (sin(angle) * cos(rest) + cos(angle) * sin(rest));
        }
    }
};

struct Norming {
    const float *gain, *shift;
    gs_norm_args args;
    float scale;
    bool accumulates;

    /* `in` may be `out`. */
    template <int THREADS> GS_DEVICE void apply(const float *in, float *out, int width, GroupSum<THREADS> &sum) const {
        float mean = 0, squares = 0;
        if (args.centers) {
            for (int i = thread_index(); i < width; i += THREADS) mean += in[i];
            mean = sum(mean) / (float)width;
        }
        for (int i = thread_index(); i < width; i += THREADS) squares = fma(in[i] - mean, in[i] - mean, squares);
        const float inverse = 1 / sqrt(sum(squares) / (float)width + args.epsilon);
        for (int i = thread_index(); i < width; i += THREADS) {
            const float normed = (in[i] - mean) * inverse * (gain ? gain[i] : 1) + (shift ? shift[i] : 0);
            out[i] = normed * scale + (accumulates ? out[i] : 0);
        }
    }
};

/* Along y, groups take the runs of `width` columns. */
struct Norm {
    static constexpr int THREADS = 256;
    using Shared = GroupSum<THREADS>;
    Norming whole;
    gs_weight gain, shift;
    gs_rows in, out;
    int width;

    GS_DEVICE void operator()(Shared &sum) const {
        const int first = group_y() * width;
        Norming norming = whole;
        norming.gain = gs_floats_for_group(&gain, first);
        norming.shift = gs_floats_for_group(&shift, first);
        norming.apply(gs_row_at(in, group_x()) + first, gs_row_at(out, group_x()) + first, width, sum);
    }
};

GS_DEVICE float activated(gs_product_args args, float x) {
    switch (args.activation) {
    case GS_IDENTITY: return x;
    case GS_SOFT_CAP: return args.cap * tanh(x / args.cap);
    case GS_EXACT_GELU: return x / 2 * (1 + erf(x * 0.70710678f));
    case GS_GELU: return x / (1 + exp(-1.5957691f * x * (1 + 0.044715f * x * x)));
    case GS_SIGMOID: return 1 / (1 + exp(-x));
    case GS_SQUARED_RELU: return x < 0 ? 0 : x * x;
    case GS_CLAMPED_SWIGLU: x = x > args.cap ? args.cap : x; [[fallthrough]];
    default: return x / (1 + exp(args.activation == GS_SILU ? -x : -1.702f * x));
    }
}

struct Multiply {
    static constexpr int THREADS = 256;
    using Shared = Nothing;
    gs_product_args args;
    gs_rows in, factors, out;
    int width, factor_count;
    float scale;
    bool accumulates;

    GS_DEVICE void operator()(Shared &) const {
        const int t = group_x();
        for (int i = thread_index(); i < width; i += THREADS) {
            const float factor = factor_count ? activated(args, gs_row_at(factors, t)[i % factor_count]) : 1;
            float &place = gs_row_at(out, t)[i];
            place = gs_row_at(in, t)[i] * factor * scale + (accumulates ? place : 0);
        }
    }
};

/* Along y, groups take heads. */
struct Join {
    static constexpr int THREADS = 128;
    using Shared = Nothing;
    gs_join_args args;
    gs_rows firsts, seconds, out;

    GS_DEVICE void operator()(Shared &) const {
        const int t = group_x(), head = group_y(), size = args.first_size + args.second_size;
        for (int i = thread_index(); i < size; i += THREADS)
            gs_row_at(out, t)[head * size + i] =
                i < args.first_size ? gs_row_at(firsts, t)[head * args.first_step + i]
                                    : gs_row_at(seconds, t)[head * args.second_step + i - args.first_size];
    }
};

/* Rows move up in order, so a thread takes one column of all of them. */
struct Select {
    static constexpr int THREADS = 256;
    using Shared = Nothing;
    const int *selected;
    gs_rows rows;
    int count, width;

    GS_DEVICE void operator()(Shared &) const {
        const int column = group_x() * THREADS + thread_index();
        if (column >= width) return;
        for (int t = 0; t < count; t++) gs_row_at(rows, t)[column] = gs_row_at(rows, selected[t])[column];
    }
};

inline void start_gather(Launcher &launch, const gs_step &step) {
    launch(Gather{step.weights[GS_TABLE], step.args.gather, step.scale, step.accumulates, step.takes_embeddings,
                  launch.frame.rows, launch.rows(step.out), step.out.width},
           launch.frame.count);
}

inline void start_angles(Launcher &launch, const gs_step &step) {
    const gs_weight *weights = step.weights;
    launch(Angles{gs_floats_of(weights + GS_FREQUENCIES), gs_floats_of(weights + GS_LONG_FREQUENCIES),
                  gs_floats_of(weights + GS_AXES), step.args.angles.magnitude, launch.frame.rows, launch.rows(step.out),
                  step.out.width / 2},
           launch.frame.count);
}

inline void start_norm(Launcher &launch, const gs_step &step) {
    const Norming norming = {nullptr, nullptr, step.args.norm, step.scale, step.accumulates};
    const int width = step.args.norm.group ? step.args.norm.group : step.out.width;
    launch(Norm{norming, step.weights[GS_GAIN], step.weights[GS_SHIFT], launch.rows(step.in[0]), launch.rows(step.out),
                width},
           launch.frame.count, step.out.width / width);
}

inline void start_multiply(Launcher &launch, const gs_step &step) {
    launch(Multiply{step.args.product, launch.rows(step.in[0]), launch.rows(step.in[1]), launch.rows(step.out),
                    step.out.width, step.in[1].width, step.scale, step.accumulates},
           launch.frame.count);
}

inline void start_join(Launcher &launch, const gs_step &step) {
    const gs_join_args args = step.args.join;
    launch(Join{args, launch.rows(step.in[0]), launch.rows(step.in[1]), launch.rows(step.out)}, launch.frame.count,
           step.out.width / (args.first_size + args.second_size));
}

inline void start_select(Launcher &launch, const gs_step &step) {
    launch(Select{launch.frame.selected, launch.rows(step.out), launch.frame.count, step.out.width},
           GS_CEIL_DIV(step.out.width, Select::THREADS));
}

} // namespace gpu
