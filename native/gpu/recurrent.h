/* The recurrent steps. Each part of a state stays in one thread's registers while its sequence's rows go by. */
#pragma once

#include "gpu/rowwise.h"
#include "plan/recurrent.h"

namespace gpu {

/* A group's sequence is its group_y. */
struct Sequences {
    const gs_row *rows;
    int count;
    gs_first_rows firsts;
    gs_pages pages;

    GS_DEVICE int first() const { return firsts.rows[group_y()]; }
    GS_DEVICE int after(int t) const { return gs_next_row(rows, count, t); }
};

inline Sequences sequences_of(const Launcher &launch, const gs_step &step) {
    const gs_device_frame &frame = launch.frame;
    if (!launch.queue) return {};
    return {frame.rows, frame.count, gs_first_rows_of(frame.host_rows, frame.count), frame.states[step.state->number]};
}

/* A thread takes a channel. The state is [age][channel], the newest input first. */
struct Convolution {
    static constexpr int THREADS = 128;
    using Shared = Nothing;
    Sequences sequences;
    gs_product_args args;
    const float *weights, *biases;
    int taps, dilation, span, channels;
    gs_rows in, out;

    GS_DEVICE void keep(const float (&past)[GS_MAX_TAPS], float *state) const {
        GS_UNROLL
        for (int age = 0; age < GS_MAX_TAPS - 1; age++)
            if (age < span - 1) state[(size_t)age * channels] = past[age];
    }

    GS_DEVICE void operator()(Shared &) const {
        const int channel = group_x() * THREADS + thread_index();
        if (channel >= channels) return;
        const gs_row &start = sequences.rows[sequences.first()];
        float *state = gs_live_floats(&sequences.pages, &start) + channel;
        float by_age[GS_MAX_TAPS], past[GS_MAX_TAPS];
        GS_UNROLL
        for (int age = 0; age < GS_MAX_TAPS; age++) {
            const bool has_tap = age < span && age % dilation == 0;
            by_age[age] = has_tap ? weights[(size_t)channel * taps + taps - 1 - age / dilation] : 0;
            past[age] = age < span - 1 && start.index ? state[(size_t)age * channels] : 0;
        }
        for (int t = sequences.first(); t < sequences.count; t = sequences.after(t)) {
            const gs_row &row = sequences.rows[t];
            if (row.snapshot_page) keep(past, gs_snapshot_floats(&sequences.pages, &row) + channel);
            GS_UNROLL
            for (int age = GS_MAX_TAPS - 1; age > 0; age--) past[age] = past[age - 1];
            past[0] = gs_row_at(in, t)[channel];
            float sum = biases ? biases[channel] : 0;
            GS_UNROLL
            for (int age = 0; age < GS_MAX_TAPS; age++)
                if (age < span) sum = fma(by_age[age], past[age], sum);
            gs_row_at(out, t)[channel] = activated(args, sum);
        }
        keep(past, state);
    }
};

/* What all the columns of a head share, for one token. */
struct HeadFactors {
    float query, key, decay, beta, skip;
};

/* A warp takes a token's head. */
struct HeadPreparation {
    static constexpr int THREADS = WARP;
    using Shared = Nothing;
    gs_recurrent_heads args;
    bool is_delta_net;
    const float *decay_rates, *time_biases, *skips;
    gs_rows in, gates;
    HeadFactors *factors; /* [token][head] */

    GS_DEVICE float inverse_length(const float *values) const {
        float squares = 0;
        for (int i = thread_index(); i < args.key_size; i += WARP) squares = fma(values[i], values[i], squares);
        return 1 / sqrt(sum_of_lanes(squares) + GS_DELTA_EPSILON);
    }

    GS_DEVICE void operator()(Shared &) const {
        const int head = group_x(), t = group_y();
        const gs_head_columns at = gs_head_columns_of(&args, is_delta_net, head);
        const float query = is_delta_net ? inverse_length(gs_row_at(in, t) + at.query) / sqrt((float)args.key_size) : 1;
        const float key = is_delta_net ? inverse_length(gs_row_at(in, t) + at.key) : 1;
        if (thread_index()) return;
        const float alpha = gs_row_at(gates, t)[at.alpha] + time_biases[head];
        const float time_step = fmax(alpha, 0.f) + log1p(exp(-fabs(alpha)));
        const float beta = is_delta_net ? 1 / (1 + exp(-gs_row_at(gates, t)[at.beta])) : time_step;
        factors[t * args.value_heads + head] = {query, key, exp(decay_rates[head] * time_step), beta,
                                                skips ? skips[head] : 0};
    }
};

/* A warp takes a column of a head's state, which is [column][key], with up to DEPTH of its values in each thread. */
template <int DEPTH> struct RecurrentHeads {
    static constexpr int WARPS = 4, THREADS = WARPS * WARP;
    using Shared = Nothing;
    Sequences sequences;
    gs_recurrent_heads args;
    bool is_delta_net; /* or else the selective scan, which recalls nothing */
    const HeadFactors *factors;
    gs_rows in, out;

    GS_DEVICE void fetch(const float *from, float factor, float (&values)[DEPTH]) const {
        GS_UNROLL
        for (int i = 0; i < DEPTH; i++) {
            const int at = i * WARP + thread_index() % WARP;
            values[i] = at < args.key_size ? from[at] * factor : 0;
        }
    }

    GS_DEVICE void keep(const float (&values)[DEPTH], float *to) const {
        GS_UNROLL
        for (int i = 0; i < DEPTH; i++) {
            const int at = i * WARP + thread_index() % WARP;
            if (at < args.key_size) to[at] = values[i];
        }
    }

    static GS_DEVICE float dot(const float (&a)[DEPTH], const float (&b)[DEPTH]) {
        float sum = 0;
        GS_UNROLL
        for (int i = 0; i < DEPTH; i++) sum = fma(a[i], b[i], sum);
        return sum_of_lanes(sum);
    }

    /* Warps past the last column work on the state's padding. */
    GS_DEVICE void operator()(Shared &) const {
        const int head = group_z(), column = group_x() * WARPS + thread_index() / WARP;
        const bool is_used = column < args.value_size;
        const gs_head_columns at = gs_head_columns_of(&args, is_delta_net, head);
        const size_t offset = (size_t)head * gs_head_state_floats(&args) + column * args.key_size;
        const gs_row &start = sequences.rows[sequences.first()];
        float *live = gs_live_floats(&sequences.pages, &start) + offset;
        float state[DEPTH] = {}, key[DEPTH], query[DEPTH];
        if (start.index) fetch(live, 1, state);
        for (int t = sequences.first(); t < sequences.count; t = sequences.after(t)) {
            const gs_row &row = sequences.rows[t];
            if (row.snapshot_page) keep(state, gs_snapshot_floats(&sequences.pages, &row) + offset);
            const HeadFactors own = factors[t * args.value_heads + head];
            const float *inputs = gs_row_at(in, t);
            fetch(inputs + at.key, own.key, key);
            fetch(inputs + at.query, own.query, query);
            const float value = is_used ? inputs[at.value + column] : 0;
            const float change = own.beta * (is_delta_net ? value - own.decay * dot(state, key) : value);
            GS_UNROLL
            for (int i = 0; i < DEPTH; i++) state[i] = fma(state[i], own.decay, key[i] * change);
            const float answer = dot(state, query) + own.skip * value;
            if (is_used && thread_index() % WARP == 0) gs_row_at(out, t)[head * args.value_size + column] = answer;
        }
        keep(state, live);
    }
};

inline void start_convolution(Launcher &launch, const gs_step &step) {
    const Sequences sequences = sequences_of(launch, step);
    const gs_weight &taps = step.weights[GS_TAPS];
    const gs_convolution_args args = step.args.convolution;
    launch(Convolution{sequences,
                       {args.activation, 0, false},
                       gs_floats_of(&taps),
                       gs_floats_of(&step.weights[GS_TAP_BIASES]),
                       taps.columns,
                       args.dilation,
                       gs_convolution_span(taps.columns, args.dilation),
                       taps.rows,
                       launch.rows(step.in[0]),
                       launch.rows(step.out)},
           GS_CEIL_DIV(taps.rows, Convolution::THREADS), sequences.firsts.count);
}

template <int DEPTH> void start_heads(Launcher &launch, const gs_step &step, const HeadFactors *factors) {
    const Sequences sequences = sequences_of(launch, step);
    const gs_recurrent_heads &args = step.args.recurrent;
    launch(RecurrentHeads<DEPTH>{sequences, args, step.op == GS_OP_DELTA_NET, factors, launch.rows(step.in[0]),
                                 launch.rows(step.out)},
           GS_CEIL_DIV(args.value_size, RecurrentHeads<DEPTH>::WARPS), sequences.firsts.count, args.value_heads);
}

inline void start_recurrent_heads(Launcher &launch, const gs_step &step) {
    constexpr int USUAL_KEY_SIZE = 128;
    const gs_recurrent_heads &args = step.args.recurrent;
    HeadFactors *factors = launch.take<HeadFactors>((size_t)launch.frame.count * args.value_heads);
    launch(HeadPreparation{args, step.op == GS_OP_DELTA_NET, gs_floats_of(&step.weights[GS_DECAY_RATES]),
                           gs_floats_of(&step.weights[GS_TIME_BIASES]), gs_floats_of(&step.weights[GS_SKIPS]),
                           launch.rows(step.in[0]), launch.rows(step.in[1]), factors},
           args.value_heads, launch.frame.count);
    if (args.key_size <= USUAL_KEY_SIZE) start_heads<USUAL_KEY_SIZE / WARP>(launch, step, factors);
    else start_heads<GS_MAX_HEAD_SIZE / WARP>(launch, step, factors);
}

inline void start_delta_net(Launcher &launch, const gs_step &step) { start_recurrent_heads(launch, step); }

inline void start_selective_scan(Launcher &launch, const gs_step &step) { start_recurrent_heads(launch, step); }

} // namespace gpu
