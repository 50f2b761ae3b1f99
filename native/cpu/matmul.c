/* The matmul and gated steps: shares the rows out, and finishes each product with its bias, activation, gate or
 * residual. */
#include "cpu/product.h"
#include "cpu/steps.h"

enum { TOKENS_AHEAD = 4 }; /* of the output, whose rows lie too far apart for the CPU's own prefetcher */

typedef struct {
    float sums[2][GS_MAX_BATCH][PANEL_ROWS];
    activations few[]; /* [part][span][FEW_TOKENS] */
} worker_memory;

void gs_measure_matmul(gs_frame *frame) {
    for (const gs_step *step = frame->plan->steps; step < frame->plan->steps + frame->plan->step_count; step++) {
        if (step->kind != GS_STEP_MATMUL && step->kind != GS_STEP_GATED && step->kind != GS_STEP_EXPERTS) continue;
        size_t token_bytes = 0;
        for (int i = 0; i < step->part_count; i++)
            token_bytes += GS_CEIL_DIV(step->parts[i].columns, SPAN) * sizeof(activations);
        frame->shared_bytes = GS_MAX(frame->shared_bytes, GS_MAX_BATCH * token_bytes);
        frame->worker_bytes = GS_MAX(frame->worker_bytes, sizeof(worker_memory) + FEW_TOKENS * token_bytes);
    }
}

typedef struct {
    const gs_step *step;
    const gs_frame *frame;
    worker_memory *own;
    const float *in;
    float *out;
    int tokens, out_width;
    operand operands[GS_MAX_MATRICES];
} job;

/* Quantizes the input once for each type among the parts. For a few tokens every worker makes its own copy, which
 * is quicker than meeting at a barrier. */
static void prepare_operands(job *j, gs_worker *worker) {
    const bool shared = j->tokens > FEW_TOKENS;
    const int padded = padded_tokens(j->tokens), columns = j->step->parts->columns;
    const gs_range mine = shared ? gs_share(worker, padded) : (gs_range){0, padded};
    activations *unused = shared ? (activations *)j->frame->shared_scratch : j->own->few;
    for (int p = 0; p < j->step->part_count; p++) {
        const gs_type type = j->step->parts[p].type;
        if (p && type == j->step->parts[p - 1].type) {
            j->operands[p] = j->operands[p - 1];
            continue;
        }
        j->operands[p] = (operand){j->tokens, j->in, columns, unused};
        if (gs_is_float(type)) continue;
        for (int t = mine.first; t < mine.end; t++) gs_quantize_token(type, columns, &j->operands[p], t, unused);
        unused += (size_t)GS_CEIL_DIV(columns, SPAN) * padded;
    }
    if (shared) worker->barrier(worker);
}

static void multiply_part(const job *j, int part, int first, int count, float (*sums)[PANEL_ROWS]) {
    const gs_matrix *matrix = &j->step->parts[part];
    /* The two kernels for floats round differently. A quantized model's routers keep to one. */
    const bool may_be_router = matrix->type == GS_F32 && matrix->rows <= j->frame->plan->experts;
    (j->tokens > FEW_TOKENS || may_be_router ? gs_multiply_panel
     : gs_is_float(matrix->type)             ? gs_multiply_rows
                                             : gs_multiply_lanes)(matrix, first, count, &j->operands[part], sums);
    for (int t = 0; matrix->bias && t < j->tokens; t++)
        for (int i = 0; i < count; i++) sums[t][i] += matrix->bias[first + i];
}

/* v times the normal distribution's mass below it, by Abramowitz and Stegun's 7.1.26, which errs by 1.5e-7. */
GS_INLINE vfloat exact_gelu(vfloat v) {
    static const float TERMS[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    const vfloat size = larger(v, -v), t = 1 / (1 + size * (0.3275911f * (float)M_SQRT1_2));
    vfloat series = splat(1.061405429f);
    for (int i = 0; i < GS_COUNT(TERMS); i++) series = multiply_add(series, t, splat(TERMS[i]));
    const vfloat tail = 0.5f * series * t * exponential(-0.5f * v * v);
    return v * pick(v < 0, tail, 1 - tail);
}

/* The others are forms of the logistic function, since tanh(x) = 2 / (1 + e^-2x) - 1. */
GS_INLINE vfloat activated(const gs_step *step, vfloat v) {
    if (step->activation == GS_IDENTITY) return v;
    if (step->activation == GS_SOFT_CAP) return (2 / (1 + exponential(v * (-2 / step->scale))) - 1) * step->scale;
    if (step->activation == GS_EXACT_GELU) return exact_gelu(v);
    const vfloat slope = step->activation == GS_GELU ? 1.5957691f * (1 + 0.044715f * v * v)
                                                     : splat(step->activation == GS_SILU ? 1 : 1.702f);
    return v / (1 + exponential(-slope * v));
}

/* Computes `count` rows of a part, which starts at `column` of the output. */
static void compute_rows(const job *j, int part, int column, int first, int count) {
    const bool gated = j->step->kind == GS_STEP_GATED;
    multiply_part(j, part, first, count, j->own->sums[0]);
    if (gated) multiply_part(j, 1, first, count, j->own->sums[1]);
    for (int t = 0; t < j->tokens; t++) {
        float *out = j->out + (size_t)t * j->out_width + column + first;
        for (int i = 0; i < count; i += LANES) {
            __builtin_prefetch((const void *)((uintptr_t)(out + i) + TOKENS_AHEAD * j->out_width * sizeof *out), 1);
            vfloat v = activated(j->step, load(&j->own->sums[0][t][i]));
            if (gated) v *= load(&j->own->sums[1][t][i]);
            if (j->step->accumulates) v += load_some(out + i, count - i);
            store_some(out + i, v, count - i);
        }
    }
}

void gs_multiply(const gs_step *step, const gs_frame *frame, gs_worker *worker, const float *in, float *out,
                 int out_width, int tokens) {
    job j = {.step = step,
             .frame = frame,
             .own = gs_own_scratch(frame, worker),
             .in = in,
             .out = out,
             .tokens = tokens,
             .out_width = out_width};
    prepare_operands(&j, worker);
    const int parts = step->kind == GS_STEP_GATED ? 1 : step->part_count;
    int rows = 0;
    for (int part = 0; part < parts; part++) rows += step->parts[part].rows;
    /* Panels shrink until each worker can expect four. */
    const int tiles = rows / TILE_ROWS;
    const int size = GS_MIN(GS_MAX(tiles / (4 * worker->count), 1) * TILE_ROWS, PANEL_ROWS);
    int tasks = 0;
    for (int part = 0; part < parts; part++) tasks += GS_CEIL_DIV(step->parts[part].rows, size);
    for (int task; (task = gs_take_task(worker, tasks)) >= 0;) {
        int part = 0, column = 0, first = task * size;
        for (; first >= step->parts[part].rows; column += step->parts[part++].rows)
            first -= GS_ROUND_UP(step->parts[part].rows, size);
        compute_rows(&j, part, column, first, GS_MIN(size, step->parts[part].rows - first));
    }
}

void gs_matmul(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    gs_multiply(step, frame, worker, frame->buffers[step->in], frame->buffers[step->out] + step->column,
                frame->plan->widths[step->out], gs_step_rows(step, frame->batch));
}
