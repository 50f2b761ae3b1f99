/* The matmul and gated steps: shares the rows out, and finishes each product with its adapters, bias, activation,
 * gate or residual. */
#include "cpu/activate.h"
#include "cpu/low_rank.h"
#include "cpu/product.h"
#include "cpu/steps.h"

enum { TOKENS_AHEAD = 4 }; /* of the output, whose rows lie too far apart for the CPU's own prefetcher */
enum { FEWEST_SLICE_TOKENS = 32 };

/* The variance of a logit that rounding its input may cause. Half of it is the KL divergence that it adds. */
#define HARMLESS_LOGIT_NOISE 0.008f

typedef struct {
    float sums[2][GS_MAX_BATCH][PANEL_ROWS];
    activations input[]; /* [part][span][token]: a few tokens, or a bundle's */
} worker_memory;

gs_scratch gs_product_scratch(const gs_step *step) {
    size_t token_bytes = 0;
    for (const gs_weight *weight = step->weights; weight < step->weights + GS_MAX_MATRICES; weight++) {
        const size_t low_bytes = 2 * weight->low_rank.rank * sizeof(float); /* one matrix may be both gate and up */
        const int span = gs_is_float(weight->type) ? SHORT_SPAN : SPAN;
        token_bytes += GS_CEIL_DIV(weight->columns, span) * sizeof(activations) + GS_ROUND_UP(low_bytes, CACHE_LINE);
    }
    if (step->args.product.logit_weight_size) token_bytes *= 2; /* for the remainder */
    const bool has_bundles = step->weights[0].count > 1 || step->op == GS_OP_EXPERTS;
    const int own_tokens = has_bundles ? MOST_BUNDLE_TOKENS : FEW_TOKENS;
    return (gs_scratch){GS_MAX_BATCH * token_bytes, sizeof(worker_memory) + own_tokens * token_bytes};
}

typedef struct {
    const gs_product *product;
    worker_memory *own;
    gs_rows in, out;
    int tokens;
    bool is_generating; /* the batch has few tokens but for drafts */
    gs_float_rounding float_rounding;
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

/* The kernels for floats round differently, so drafts must not decide between them. */
static bool has_many_tokens(const job *j, gs_type type) {
    return j->tokens > FEW_TOKENS && !(gs_is_float(type) && j->is_generating);
}

static bool takes_shorts(const job *j, gs_type type) {
    const bool may_round = (type == GS_BF16 && j->float_rounding != GS_ROUNDS_NO_FLOATS) ||
                           (type == GS_F16 && j->float_rounding == GS_ROUNDS_F16_AND_BF16);
    return may_round && has_many_tokens(j, type);
}

/* Quantizes the input once for each type among the parts. Returns the memory that it left unused. */
static void *quantize_input(job *j, bool shared, const gs_frame *frame, gs_worker *worker) {
    const gs_matrix *parts = j->product->parts;
    const int padded = padded_tokens(j->tokens), columns = parts->columns;
    const gs_range mine = shared ? gs_share(worker, padded) : (gs_range){0, padded};
    activations *unused = shared ? (activations *)frame->shared_scratch : j->own->input;
    for (int p = 0; p < j->product->part_count; p++) {
        const gs_type type = parts[p].type;
        if (p && type == parts[p - 1].type) {
            j->operands[p] = j->operands[p - 1];
            continue;
        }
        j->operands[p] =
            (operand){j->tokens, j->in.first, j->in.stride, unused, .reads_across_pages = frame->reads_across_pages};
        if (!gs_is_float(type)) {
            for (int t = mine.first; t < mine.end; t++) gs_quantize_token(type, columns, &j->operands[p], t, unused);
            unused += (size_t)GS_CEIL_DIV(columns, SPAN) * padded;
        } else if (HAS_SHORT_DOTS && takes_shorts(j, type)) {
            for (int t = mine.first; t < mine.end; t++) gs_round_to_shorts(columns, &j->operands[p], t, unused);
            unused += (size_t)GS_CEIL_DIV(columns, SHORT_SPAN) * padded;
        }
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
 * for each to read. A worker that `is_alone` with this product does it all. */
static void prepare_operands(job *j, bool is_alone, const gs_frame *frame, gs_worker *worker) {
    const bool is_shared = j->tokens > FEW_TOKENS && !is_alone;
    float *unused = quantize_input(j, is_shared, frame, worker);
    int items = 0;
    for (int p = 0; p < j->product->part_count; p++) items += j->tokens * j->product->parts[p].low_rank.rank;
    if (items && is_alone) project_input(j, unused, (gs_range){0, items});
    else if (items) project_input(j, is_shared ? unused : (float *)frame->shared_scratch, gs_share(worker, items));
    if (is_shared || (items && !is_alone)) worker->barrier(worker);
    if (!needs_remainder(j)) j->remainder = (operand){0};
}

static void multiply_part(const job *j, int part, int first, int count, float (*sums)[PANEL_ROWS]) {
    const gs_matrix *matrix = &j->product->parts[part];
    const operand *x = &j->operands[part];
    if (matrix->low_rank.rank) gs_prefetch_low_rank(&matrix->low_rank, first, count);
    const bool keeps_to_one = matrix->type == GS_F32 && j->product->args.is_batch_invariant;
    if (HAS_SHORT_DOTS && takes_shorts(j, matrix->type)) gs_multiply_shorts(matrix, first, count, x, sums);
    else if (has_many_tokens(j, matrix->type) || keeps_to_one) gs_multiply_panel(matrix, first, count, x, sums);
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

/* Panels shrink until each worker can expect enough of them. */
static int panel_rows(int all_rows, int tokens, const gs_worker *worker) {
    const int least = tokens > FEW_TOKENS ? TILE_ROWS : WIDE_LANES;
    return GS_MIN(GS_MAX(all_rows / least / (GS_TASKS_PER_WORKER * worker->count), 1) * least, PANEL_ROWS);
}

/* Where even the smallest are too few, the tokens are shared out too. Each slice unpacks its panel again. */
static int token_slices(int panels, int tokens, const gs_worker *worker) {
    const int wanted = worker->count > 1 ? GS_CEIL_DIV(GS_TASKS_PER_WORKER * worker->count, panels) : 1;
    return GS_MAX(GS_MIN(wanted, tokens / FEWEST_SLICE_TOKENS), 1);
}

static operand part_of_operand(operand x, gs_range tokens) {
    const int count = tokens.end - tokens.first;
    return (operand){count, x.values ? x.values + tokens.first * x.stride : NULL, x.stride, x.quantized + tokens.first,
                     padded_tokens(x.tokens) - padded_tokens(count)};
}

/* Slices are whole tiles of tokens. */
static job slice_of(job j, int slice, int slices) {
    const int tiles = GS_CEIL_DIV(j.tokens, TILE_TOKENS);
    const gs_range tokens = {tiles * slice / slices * TILE_TOKENS,
                             GS_MIN(tiles * (slice + 1) / slices * TILE_TOKENS, j.tokens)};
    for (int p = 0; p < j.product->part_count; p++) {
        j.operands[p] = part_of_operand(j.operands[p], tokens);
        if (j.lows[p]) j.lows[p] += tokens.first * j.product->parts[p].low_rank.rank;
    }
    if (j.remainder.tokens) j.remainder = part_of_operand(j.remainder, tokens);
    j.out.first = gs_row_at(j.out, tokens.first);
    j.tokens = tokens.end - tokens.first;
    return j;
}

static job job_for(const gs_bundle *bundle, const gs_frame *frame, const gs_worker *worker) {
    const gs_batch *batch = frame->batch;
    const bool is_generating = batch->draft_count && batch->count - batch->draft_count <= FEW_TOKENS;
    return (job){&bundle->product, gs_own_scratch(frame, worker), bundle->in, bundle->out, bundle->tokens,
                 is_generating,    frame->float_rounding};
}

static void multiply_one(const gs_bundle *bundle, const gs_frame *frame, gs_worker *worker) {
    job j = job_for(bundle, frame, worker), slice;
    prepare_operands(&j, false, frame, worker);
    const gs_matrix *parts = j.product->parts;
    int rows = 0, panels = 0;
    for (int part = 0; part < gs_output_parts(j.product); part++) rows += parts[part].rows;
    const int size = panel_rows(rows, j.tokens, worker);
    for (int part = 0; part < gs_output_parts(j.product); part++) panels += GS_CEIL_DIV(parts[part].rows, size);
    const int slices = token_slices(panels, j.tokens, worker);
    for (int task; (task = gs_take_task(worker, panels * slices)) >= 0;) {
        int part = 0, column = 0, first = task % panels * size;
        while (first >= parts[part].rows) {
            first -= GS_ROUND_UP(parts[part].rows, size);
            column += parts[part].rows;
            part++;
        }
        if (slices > 1) slice = slice_of(j, task / panels, slices);
        compute_rows(slices > 1 ? &slice : &j, part, column, first, GS_MIN(size, parts[part].rows - first));
    }
}

/* A panel takes this many task numbers, of which only the first has work, so that equal shares take equal time. */
static int effort_of(const gs_bundle *bundle) { return 1 + bundle->tokens / 8; }

/* A worker's share is then whole matrices, each one long stream from memory. */
static void multiply_several(const gs_bundle *bundles, int count, const gs_frame *frame, gs_worker *worker) {
    int most_tokens = 0, effort = 0;
    for (int i = 0; i < count; i++) {
        most_tokens = GS_MAX(most_tokens, bundles[i].tokens);
        effort += effort_of(&bundles[i]);
    }
    const int rows = bundles->product.parts->rows, size = panel_rows(count * rows, most_tokens, worker);
    const int panels = GS_CEIL_DIV(rows, size);
    job j = {0};
    for (int task; (task = gs_take_task(worker, effort * panels)) >= 0;) {
        const gs_bundle *bundle = bundles;
        while (task >= effort_of(bundle) * panels) task -= effort_of(bundle++) * panels;
        if (task % effort_of(bundle)) continue;
        if (j.product != &bundle->product) {
            j = job_for(bundle, frame, worker);
            prepare_operands(&j, true, frame, worker);
        }
        const int first = task / effort_of(bundle) * size;
        compute_rows(&j, 0, 0, first, GS_MIN(size, rows - first));
    }
}

void gs_multiply_bundles(const gs_bundle *bundles, int count, const gs_frame *frame, gs_worker *worker) {
    if (count == 1) multiply_one(bundles, frame, worker);
    else multiply_several(bundles, count, frame, worker);
    worker->barrier(worker);
}

static void multiply_heads(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_weight *stack = step->weights;
    const int tokens = gs_step_rows(step, frame->batch), together = tokens > MOST_BUNDLE_TOKENS ? 1 : MOST_BUNDLES;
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
    const gs_bundle whole = {gs_step_product(step, is_gated), gs_rows_of(frame, step->in[0]),
                             gs_rows_of(frame, step->out), gs_step_rows(step, frame->batch)};
    multiply_one(&whole, frame, worker);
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
