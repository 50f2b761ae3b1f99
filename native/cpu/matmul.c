/* The matmul and gated steps: shares the rows out, and finishes each product with its adapters, bias, activation,
 * gate or residual. */
#include "cpu/activate.h"
#include "cpu/low_rank.h"
#include "cpu/product.h"
#include "cpu/steps.h"

enum { TOKENS_AHEAD = 4 }; /* of the output, whose rows lie too far apart for the CPU's own prefetcher */

/* The variance of a logit that rounding its input may cause. Half of it is the KL divergence that it adds. */
#define HARMLESS_LOGIT_NOISE 0.008f

typedef struct {
    float sums[2][GS_MAX_BATCH][PANEL_ROWS];
    activations few[]; /* [part][span][FEW_TOKENS] */
} worker_memory;

gs_scratch gs_product_scratch(const gs_step *step) {
    size_t token_bytes = 0;
    for (const gs_weight *weight = step->weights; weight < step->weights + GS_MAX_MATRICES; weight++) {
        const size_t low_bytes = 2 * weight->low_rank.rank * sizeof(float); /* one matrix may be both gate and up */
        token_bytes += GS_CEIL_DIV(weight->columns, SPAN) * sizeof(activations) + GS_ROUND_UP(low_bytes, CACHE_LINE);
    }
    if (step->args.product.logit_weight_size) token_bytes *= 2; /* for the remainder */
    return (gs_scratch){GS_MAX_BATCH * token_bytes, sizeof(worker_memory) + FEW_TOKENS * token_bytes};
}

typedef struct {
    const gs_product *product;
    worker_memory *own;
    gs_rows in, out;
    int tokens;
    bool is_generating; /* the batch has few tokens but for drafts */
    operand operands[GS_MAX_MATRICES];
    const float *lows[GS_MAX_MATRICES]; /* [tokens][rank], for a part with a low-rank term */
    operand remainder;                  /* of the first part's rounding; absent unless a token needs it */
} job;

/* An outlier makes the steps of its run coarse. Before the output matrix that goes straight into the logits, as in
 * GPT-2. So such a token's remainder is multiplied too, while the weights are in the cache. */
static float harmless_rounding(const gs_product *p) {
    const float size = p->args.logit_weight_size * p->scale;
    return size && !gs_is_float(p->parts->type) ? HARMLESS_LOGIT_NOISE / (size * size) : INFINITY;
}

static void *quantize_remainder(job *j, gs_range tokens, activations *unused) {
    const gs_matrix *matrix = j->product->parts;
    const float harmless = harmless_rounding(j->product);
    if (harmless == INFINITY) return unused;
    j->remainder = (operand){j->tokens, .quantized = unused};
    for (int t = tokens.first; t < tokens.end; t++)
        gs_quantize_remainder(matrix->type, matrix->columns, j->operands, t, harmless, unused);
    return unused + (size_t)GS_CEIL_DIV(matrix->columns, SPAN) * padded_tokens(j->tokens);
}

static bool needs_remainder(const job *j) {
    for (int t = 0; t < j->remainder.tokens; t++)
        if (gs_rounding_squares(j->product->parts->columns, j->operands, t) > harmless_rounding(j->product))
            return true;
    return false;
}

/* Quantizes the input once for each type among the parts. Returns the memory that it left unused. */
static void *quantize_input(job *j, bool shared, const gs_frame *frame, gs_worker *worker) {
    const gs_matrix *parts = j->product->parts;
    const int padded = padded_tokens(j->tokens), columns = parts->columns;
    const gs_range mine = shared ? gs_share(worker, padded) : (gs_range){0, padded};
    activations *unused = shared ? (activations *)frame->shared_scratch : j->own->few;
    for (int p = 0; p < j->product->part_count; p++) {
        const gs_type type = parts[p].type;
        if (p && type == parts[p - 1].type) {
            j->operands[p] = j->operands[p - 1];
            continue;
        }
        j->operands[p] = (operand){j->tokens, j->in.first, j->in.stride, unused};
        if (gs_is_float(type)) continue;
        for (int t = mine.first; t < mine.end; t++) gs_quantize_token(type, columns, &j->operands[p], t, unused);
        unused += (size_t)GS_CEIL_DIV(columns, SPAN) * padded;
    }
    return quantize_remainder(j, mine, unused);
}

/* Multiplies the input by each part's A. The work is an item for each token and row, of which these are done. */
static void project_input(job *j, float *unused, gs_range items) {
    for (int p = 0; p < j->product->part_count; p++) {
        const gs_matrix *part = &j->product->parts[p];
        const int count = j->tokens * part->low_rank.rank;
        gs_project(part, &j->operands[p], (gs_range){GS_MAX(items.first, 0), GS_MIN(items.end, count)}, unused);
        items = (gs_range){items.first - count, items.end - count};
        j->lows[p] = unused;
        unused += count;
    }
}

/* For a few tokens every worker quantizes its own copy, which is quicker than meeting at a barrier. But A is too large
 * for each to read, unless the worker `is_alone` with this product. */
static void prepare_operands(job *j, bool is_alone, const gs_frame *frame, gs_worker *worker) {
    const bool has_many = j->tokens > FEW_TOKENS;
    float *unused = quantize_input(j, has_many, frame, worker);
    int items = 0;
    for (int p = 0; p < j->product->part_count; p++) items += j->tokens * j->product->parts[p].low_rank.rank;
    if (items && is_alone) project_input(j, unused, (gs_range){0, items});
    else if (items) project_input(j, has_many ? unused : (float *)frame->shared_scratch, gs_share(worker, items));
    if (has_many || (items && !is_alone)) worker->barrier(worker);
    if (!needs_remainder(j)) j->remainder = (operand){0};
}

static void multiply_part(const job *j, int part, int first, int count, float (*sums)[PANEL_ROWS]) {
    const gs_matrix *matrix = &j->product->parts[part];
    const operand *x = &j->operands[part];
    if (matrix->low_rank.rank) gs_prefetch_low_rank(&matrix->low_rank, first, count);
    /* The two kernels for floats round differently, so drafts must not decide between them. */
    const bool keeps_to_one = matrix->type == GS_F32 && j->product->args.is_batch_invariant;
    const bool has_many = j->tokens > FEW_TOKENS && !(gs_is_float(matrix->type) && j->is_generating);
    if (has_many || keeps_to_one) gs_multiply_panel(matrix, first, count, x, sums);
    else if (gs_is_float(matrix->type)) gs_multiply_rows(matrix, first, count, x, sums);
    else gs_multiply_lanes(matrix, first, count, x, sums);
    if (matrix->low_rank.rank) gs_add_low_rank(&matrix->low_rank, first, count, j->lows[part], j->tokens, sums);
    if (!matrix->bias) return;
    for (int t = 0; t < j->tokens; t++)
        for (int i = 0; i < count; i++) sums[t][i] += matrix->bias[first + i];
}

static void add_remainder(const job *j, int first, int count) {
    float (*sums)[PANEL_ROWS] = j->own->sums[0], (*more)[PANEL_ROWS] = j->own->sums[1];
    product *multiply = j->tokens > FEW_TOKENS ? gs_multiply_panel : gs_multiply_lanes;
    multiply(j->product->parts, first, count, &j->remainder, more);
    for (int t = 0; t < j->tokens; t++)
        for (int i = 0; i < count; i++) sums[t][i] += more[t][i];
}

/* Computes `count` rows of a part, which starts at `column` of the output. */
static void compute_rows(const job *j, int part, int column, int first, int count) {
    const gs_product_args args = j->product->args;
    const bool is_gated = j->product->is_gated, accumulates = j->product->accumulates;
    const float scale = j->product->scale;
    const size_t bytes_ahead = TOKENS_AHEAD * j->out.stride * sizeof(float);
    worker_memory *own = j->own;
    multiply_part(j, part, first, count, own->sums[0]);
    if (is_gated) multiply_part(j, 1, first, count, own->sums[1]);
    if (j->remainder.tokens) add_remainder(j, first, count);
    for (int t = 0; t < j->tokens; t++) {
        float *out = gs_row_at(j->out, t) + column + first;
        for (int i = 0; i < count; i += LANES) {
            __builtin_prefetch((const void *)((uintptr_t)(out + i) + bytes_ahead), 1);
            vfloat v = activated(args, load(&own->sums[0][t][i]));
            if (is_gated) v *= gated_side(args, load(&own->sums[1][t][i]));
            v *= scale;
            if (accumulates) v += load_some(out + i, count - i);
            store_some(out + i, v, count - i);
        }
    }
}

/* Panels shrink until each worker can expect four. */
static int panel_rows(int all_rows, const gs_worker *worker) {
    return GS_MIN(GS_MAX(all_rows / TILE_ROWS / (4 * worker->count), 1) * TILE_ROWS, PANEL_ROWS);
}

void gs_multiply(const gs_product *p, const gs_frame *frame, gs_worker *worker, gs_rows in, gs_rows out, int tokens) {
    job j = {p, gs_own_scratch(frame, worker), in, out, tokens};
    j.is_generating = frame->batch->draft_count && frame->batch->count - frame->batch->draft_count <= FEW_TOKENS;
    prepare_operands(&j, false, frame, worker);
    const gs_matrix *parts = p->parts;
    int rows = 0;
    for (int part = 0; part < gs_output_parts(p); part++) rows += parts[part].rows;
    const int size = panel_rows(rows, worker);
    int tasks = 0;
    for (int part = 0; part < gs_output_parts(p); part++) tasks += GS_CEIL_DIV(parts[part].rows, size);
    for (int task; (task = gs_take_task(worker, tasks)) >= 0;) {
        int part = 0, column = 0, first = task * size;
        while (first >= parts[part].rows) {
            first -= GS_ROUND_UP(parts[part].rows, size);
            column += parts[part].rows;
            part++;
        }
        compute_rows(&j, part, column, first, GS_MIN(size, parts[part].rows - first));
    }
}

/* A worker's share is then whole matrices, each one long stream from memory. */
static void multiply_several(const gs_bundle *bundles, int count, const gs_frame *frame, gs_worker *worker) {
    const int rows = bundles->product.parts->rows, size = panel_rows(count * rows, worker);
    const int panels = GS_CEIL_DIV(rows, size);
    job j = {0};
    for (int task; (task = gs_take_task(worker, count * panels)) >= 0;) {
        const gs_bundle *bundle = &bundles[task / panels];
        if (j.product != &bundle->product) {
            j = (job){&bundle->product, gs_own_scratch(frame, worker), bundle->in, bundle->out, bundle->tokens};
            prepare_operands(&j, true, frame, worker);
        }
        const int first = task % panels * size;
        compute_rows(&j, 0, 0, first, GS_MIN(size, rows - first));
    }
}

void gs_multiply_bundles(const gs_bundle *bundles, int count, const gs_frame *frame, gs_worker *worker) {
    if (count == 1) gs_multiply(&bundles->product, frame, worker, bundles->in, bundles->out, bundles->tokens);
    else multiply_several(bundles, count, frame, worker);
    worker->barrier(worker);
}

static void multiply_heads(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_weight *stack = step->weights;
    const int tokens = gs_step_rows(step, frame->batch), together = tokens > FEW_TOKENS ? 1 : MOST_BUNDLES;
    gs_bundle bundles[MOST_BUNDLES];
    for (int first = 0; first < stack->count; first += together) {
        const int count = GS_MIN(together, stack->count - first);
        for (int head = first; head < first + count; head++) {
            const gs_view in = gs_columns(step->in[0], head * stack->columns, stack->columns);
            const gs_view out = gs_columns(step->out, head * stack->rows, stack->rows);
            bundles[head - first] =
                (gs_bundle){gs_head_product(step, head), gs_rows_of(frame, in), gs_rows_of(frame, out), tokens};
        }
        gs_multiply_bundles(bundles, count, frame, worker);
    }
}

static void multiply_step(const gs_step *step, bool is_gated, const gs_frame *frame, gs_worker *worker) {
    const gs_product p = gs_step_product(step, is_gated);
    gs_multiply(&p, frame, worker, gs_rows_of(frame, step->in[0]), gs_rows_of(frame, step->out),
                gs_step_rows(step, frame->batch));
}

static void matmul(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    if (step->weights->count > 1) multiply_heads(step, frame, worker);
    else multiply_step(step, false, frame, worker);
}

static void gated(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    multiply_step(step, true, frame, worker);
}

const gs_kernel KERNEL(matmul) = {matmul, gs_product_scratch};
const gs_kernel KERNEL(gated) = {gated, gs_product_scratch};
