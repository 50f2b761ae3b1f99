/* The light steps. But for select, a group takes one token's row. */
#pragma once

#include "gpu/pieces.h"

namespace gpu {

/* A picture's rows are already in `out`. */
struct Gather {
    static constexpr int THREADS = 128;
    using Shared = Nothing;
    gs_step step;
    const gs_row *rows;
    float *out;

    template <class Piece> GS_DEVICE void expand(const uint8_t *row) const {
        const int columns = step.parts->columns;
        for (int first = thread_index() * Piece::VALUES; first < columns; first += THREADS * Piece::VALUES) {
            const Piece piece = decode<Piece>(step.parts->type, row, columns, first / Piece::VALUES);
            float *to = out + (size_t)group_x() * columns + first;
            for (int i = 0; i < GS_MIN(Piece::VALUES, columns - first); i++)
                to[i] = value_of(piece, i) * step.scale + (step.accumulates ? to[i] : 0);
        }
    }

    GS_DEVICE void operator()(Shared &) const {
        const gs_row &row = rows[group_x()];
        if (row.embedding && !step.by_position) return;
        const uint8_t *data =
            step.parts->data + (step.by_position ? row.position[0] : row.token) * gs_row_bytes(step.parts);
        if (gs_is_float(step.parts->type)) expand<Floats>(data);
        else expand<Codes>(data);
    }
};

/* Far into a text a float cannot hold the angle, so what its rounding left out turns the result a little further. */
struct Angles {
    static constexpr int THREADS = 64;
    using Shared = Nothing;
    gs_step step;
    const gs_row *rows;
    float *out;
    int pairs;

    GS_DEVICE void operator()(Shared &) const {
        const gs_row &row = rows[group_x()];
        for (int i = thread_index(); i < pairs; i += THREADS) {
            const float position = (float)row.position[step.axes[i]], frequency = step.frequencies[row.is_long][i];
            const float angle = position * frequency, rest = fma(position, frequency, -angle);
            float *turn = out + ((size_t)group_x() * pairs + i) * 2;
            turn[0] = step.magnitude * (cos(angle) * cos(rest) - sin(angle) * sin(rest));
            turn[1] = step.magnitude * (sin(angle) * cos(rest) + cos(angle) * sin(rest));
        }
    }
};

struct Norming {
    const float *gain, *shift;
    float epsilon;
    bool centers, accumulates;

    /* `in` may be `out`. */
    template <int THREADS> GS_DEVICE void apply(const float *in, float *out, int width, GroupSum<THREADS> &sum) const {
        float mean = 0, squares = 0;
        for (int i = thread_index(); centers && i < width; i += THREADS) mean += in[i];
        if (centers) mean = sum(mean) / (float)width;
        for (int i = thread_index(); i < width; i += THREADS) squares = fma(in[i] - mean, in[i] - mean, squares);
        const float scale = 1 / sqrt(sum(squares) / (float)width + epsilon);
        for (int i = thread_index(); i < width; i += THREADS)
            out[i] = (in[i] - mean) * scale * gain[i] + (shift ? shift[i] : 0) + (accumulates ? out[i] : 0);
    }
};

struct Norm {
    static constexpr int THREADS = 256;
    using Shared = GroupSum<THREADS>;
    Norming norming;
    const float *in;
    float *out;
    int width;

    GS_DEVICE void operator()(Shared &sum) const {
        norming.apply(in + (size_t)group_x() * width, out + (size_t)group_x() * width, width, sum);
    }
};

/* Rows move up in order, so a thread takes one column of all of them. */
struct Select {
    static constexpr int THREADS = 256;
    using Shared = Nothing;
    const int *selected;
    float *out;
    int count, width;

    GS_DEVICE void operator()(Shared &) const {
        const int column = group_x() * THREADS + thread_index();
        for (int t = 0; column < width && t < count; t++)
            out[(size_t)t * width + column] = out[(size_t)selected[t] * width + column];
    }
};

} // namespace gpu
