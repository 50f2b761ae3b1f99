/* The short causal convolution. Its state is the last inputs, [span - 1][channel], the oldest first. */
#include "cpu/activate.h"
#include "cpu/decode.h"
#include "cpu/steps.h"
#include "plan/recurrent.h"

enum { TASK_CHANNELS = 256, USUAL_TAPS = 4, ROWS_AHEAD = 4 };

/* Some channels, which go through all the rows of one sequence. */
typedef struct {
    int first, count, taps, dilation;
    gs_product_args args;
    const float *biases; /* of these channels, or NULL */
    float weights[GS_MAX_TAPS][TASK_CHANNELS];
    const float *window[GS_MAX_TAPS]; /* the inputs of the span, in the state or in the batch */
} task;

GS_INLINE void take_weights(task *own, const float *restrict all, int taps) {
    const float *from = all + (size_t)own->first * taps;
    const int count = own->count;
    for (int c = 0; c < count; c++)
        for (int tap = 0; tap < taps; tap++) own->weights[tap][c] = from[c * taps + tap];
}

GS_INLINE void convolve_lanes(const task *own, int taps, int dilation, int c, int count, float *out) {
    vfloat sum = own->biases ? load_some(own->biases + c, count) : splat(0);
    for (int tap = 0; tap < taps; tap++)
        sum = multiply_add(load_some(own->weights[tap] + c, count), load_some(own->window[tap * dilation] + c, count),
                           sum);
    store_some(out + c, activated(own->args, sum), count);
}

/* Rows lie too far apart for the CPU's own prefetcher. */
GS_INLINE void convolve_row(const task *own, int taps, int dilation, float *out, size_t in_ahead, size_t out_ahead) {
    int c = 0;
    for (; c + LANES <= own->count; c += LANES) {
        __builtin_prefetch((const void *)((uintptr_t)(own->window[(taps - 1) * dilation] + c) + in_ahead));
        __builtin_prefetch((const void *)((uintptr_t)(out + c) + out_ahead), 1);
        convolve_lanes(own, taps, dilation, c, LANES, out);
    }
    if (c < own->count) convolve_lanes(own, taps, dilation, c, own->count - c, out);
}

/* The window may still point into this state, but only at rows that are yet to be replaced. */
static void keep_window(const task *own, float *state, int channels) {
    for (int i = 0; i < gs_convolution_span(own->taps, own->dilation) - 1; i++)
        memmove(state + (size_t)i * channels + own->first, own->window[i], own->count * sizeof *state);
}

GS_INLINE void run_sequence(task *own, int taps, int dilation, const gs_step *step, const gs_frame *frame,
                            int first_row) {
    const gs_batch *batch = frame->batch;
    const gs_pages *pages = &frame->states[step->state->number];
    const gs_rows in = gs_rows_of(frame, step->in[0]), out = gs_rows_of(frame, step->out);
    const int channels = step->out.width, kept = gs_convolution_span(taps, dilation) - 1;
    float *state = gs_live_floats(pages, &batch->rows[first_row]);
    take_weights(own, gs_floats_of(&step->weights[GS_TAPS]), taps);
    for (int i = 0; i < kept; i++) {
        float *past = state + (size_t)i * channels + own->first;
        if (!batch->rows[first_row].index) memset(past, 0, own->count * sizeof *past);
        own->window[i] = past;
    }
    for (int t = first_row; t < batch->count; t = gs_next_row(batch->rows, batch->count, t)) {
        if (batch->rows[t].snapshot_page) keep_window(own, gs_snapshot_floats(pages, &batch->rows[t]), channels);
        own->window[kept] = gs_row_at(in, t) + own->first;
        convolve_row(own, taps, dilation, gs_row_at(out, t) + own->first, ROWS_AHEAD * in.stride * sizeof(float),
                     ROWS_AHEAD * out.stride * sizeof(float));
        for (int i = 0; i < kept; i++) own->window[i] = own->window[i + 1];
    }
    keep_window(own, state, channels);
}

static void convolution(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_first_rows firsts = gs_first_rows_of(frame->batch->rows, frame->batch->count);
    const int channels = step->out.width, tasks = GS_CEIL_DIV(channels, TASK_CHANNELS) * firsts.count;
    task *own = gs_own_scratch(frame, worker);
    own->taps = step->weights[GS_TAPS].columns;
    own->dilation = step->args.convolution.dilation;
    own->args = (gs_product_args){step->args.convolution.activation};
    for (int number; (number = gs_take_task(worker, tasks)) >= 0;) {
        const int first_row = firsts.rows[number % firsts.count];
        own->first = number / firsts.count * TASK_CHANNELS;
        own->count = GS_MIN(TASK_CHANNELS, channels - own->first);
        own->biases = gs_floats_for_group(&step->weights[GS_TAP_BIASES], own->first);
        if (own->taps == USUAL_TAPS && own->dilation == 1) run_sequence(own, USUAL_TAPS, 1, step, frame, first_row);
        else run_sequence(own, own->taps, own->dilation, step, frame, first_row);
    }
}

static gs_scratch scratch(const gs_step *step) {
    (void)step;
    return (gs_scratch){.worker_bytes = sizeof(task)};
}

const gs_kernel KERNEL(convolution) = {convolution, scratch};
