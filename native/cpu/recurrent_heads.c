/* The gated delta rule and Mamba-2's scan, token by token, so that a token's result has the same bits in any batch. The
 * scan is the delta rule with nothing recalled.
 *
 * The columns of a head's state do not affect each other. It is stored in tiles of them, [tile][key][column], and a
 * tile stays in the L1 cache while a run of tokens goes through it. */
#include "cpu/decode.h"
#include "cpu/simd/wide.h"
#include "cpu/steps.h"
#include "plan/recurrent.h"

enum {
    VECTORS = WIDE_LANES == 16 ? 2 : 4, /* enough sums to hide the latency of a multiply-add */
    COLUMNS = VECTORS * WIDE_LANES,     /* of a tile. They divide GS_STATE_COLUMNS */
    RUN_TOKENS = 32,
};

/* Less counts as 0, which keeps slow subnormal numbers out of the products. */
#define LEAST_DECAY 1e-20f

/* A token as one head sees it. */
typedef struct {
    const float *query, *key; /* in the delta rule, normed */
    const float *value;
    float *out;
    float decay, beta, skip;
} token;

typedef struct {
    token tokens[RUN_TOKENS];
    alignas(64) float normed[]; /* [token][query, key][key_size] */
} worker_memory;

GS_INLINE wide_float load_floats(const float *from) { return (wide_float)wide_load(from); }

/* What the tile gives for a key. It adds in the order of `update`. */
GS_INLINE void recall(const float *tile, int key_size, const float *key, wide_float recalled[VECTORS]) {
    GS_UNROLL
    for (int v = 0; v < VECTORS; v++) recalled[v] = (wide_float){0};
    for (int i = 0; i < key_size; i++, tile += COLUMNS) {
        GS_UNROLL
        for (int v = 0; v < VECTORS; v++)
            recalled[v] = wide_multiply_add(load_floats(tile + v * WIDE_LANES), wide_broadcast(key[i]), recalled[v]);
    }
}

/* One pass writes this token into the tile, answers its query, and recalls the next token's key, if there is one. */
GS_INLINE void update(float *tile, int key_size, int columns, int first, const token *own, bool has_next,
                      wide_float recalled[VECTORS]) {
    const float *const query = own->query, *const key = own->key, *const next_key = has_next ? own[1].key : NULL;
    const wide_float decay = wide_broadcast(own->decay);
    float edge[COLUMNS]; /* stands in for the rows at a head's end, where the tile is not full */
    const float *value = own->value + first;
    if (columns < COLUMNS) value = memcpy(memset(edge, 0, sizeof edge), value, columns * sizeof *value);
    wide_float change[VECTORS], answer[VECTORS];
    GS_UNROLL
    for (int v = 0; v < VECTORS; v++) {
        const wide_float values = load_floats(value + v * WIDE_LANES);
        change[v] = wide_multiply_add(-decay, recalled[v], values) * own->beta;
        answer[v] = values * own->skip;
        recalled[v] = (wide_float){0};
    }
    _Pragma("GCC unroll 2") for (int i = 0; i < key_size; i++, tile += COLUMNS) {
        const wide_float k = wide_broadcast(key[i]), q = wide_broadcast(query[i]);
        const wide_float next = wide_broadcast(has_next ? next_key[i] : 0);
        GS_UNROLL
        for (int v = 0; v < VECTORS; v++) {
            const wide_float state = wide_multiply_add(load_floats(tile + v * WIDE_LANES), decay, k * change[v]);
            wide_store(tile + v * WIDE_LANES, (wide_bits)state);
            answer[v] = wide_multiply_add(state, q, answer[v]);
            if (has_next) recalled[v] = wide_multiply_add(state, next, recalled[v]);
        }
    }
    float *out = columns < COLUMNS ? edge : own->out + first;
    GS_UNROLL
    for (int v = 0; v < VECTORS; v++) wide_store(out + v * WIDE_LANES, (wide_bits)answer[v]);
    if (columns < COLUMNS) memcpy(own->out + first, edge, columns * sizeof *edge);
}

static void delta_tile(float *tile, const gs_recurrent_heads *args, int first, const token *tokens, int count) {
    const int key_size = args->key_size, columns = GS_MIN(COLUMNS, args->value_size - first);
    wide_float recalled[VECTORS];
    recall(tile, key_size, tokens->key, recalled);
    for (int t = 0; t < count - 1; t++) {
        __builtin_prefetch(tokens[t + 1].value + first);
        __builtin_prefetch(tokens[t + 1].value + first + columns - 1);
        update(tile, key_size, columns, first, &tokens[t], true, recalled);
    }
    update(tile, key_size, columns, first, &tokens[count - 1], false, recalled);
}

static void scan_tile(float *tile, const gs_recurrent_heads *args, int first, const token *tokens, int count) {
    const int columns = GS_MIN(COLUMNS, args->value_size - first);
    for (int t = 0; t < count; t++) {
        wide_float nothing[VECTORS] = {0};
        if (t + 1 < count) __builtin_prefetch(tokens[t + 1].value + first);
        update(tile, args->key_size, columns, first, &tokens[t], false, nothing);
    }
}

static const float *with_length(const float *in, int size, float length, float *out) {
    vfloat squares = splat(0);
    for (int i = 0; i < size; i += LANES) {
        const vfloat v = load_some(in + i, size - i);
        squares = multiply_add(v, v, squares);
    }
    const float factor = length / sqrtf(sum_of_lanes(squares) + GS_DELTA_EPSILON);
    for (int i = 0; i < size; i += LANES) store_some(out + i, load_some(in + i, size - i) * factor, size - i);
    return out;
}

static float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

static token prepare(const gs_step *step, const gs_frame *frame, int head, int t, float *normed) {
    const gs_recurrent_heads *args = &step->args.recurrent;
    const bool is_delta_net = step->op == GS_OP_DELTA_NET;
    const gs_head_columns at = gs_head_columns_of(args, is_delta_net, head);
    const float *in = gs_row_at(gs_rows_of(frame, step->in[0]), t),
                *gates = gs_row_at(gs_rows_of(frame, step->in[1]), t);
    const float time_step = softplus(gates[at.alpha] + gs_floats_of(&step->weights[GS_TIME_BIASES])[head]);
    const float decay = expf(gs_floats_of(&step->weights[GS_DECAY_RATES])[head] * time_step);
    token own = {in + at.query, in + at.key, in + at.value,
                 .out = gs_row_at(gs_rows_of(frame, step->out), t) + head * args->value_size,
                 .decay = decay < LEAST_DECAY ? 0 : decay};
    if (is_delta_net) {
        own.query = with_length(own.query, args->key_size, 1 / sqrtf((float)args->key_size), normed);
        own.key = with_length(own.key, args->key_size, 1, normed + args->key_size);
        own.beta = 1 / (1 + expf(-gates[at.beta]));
    } else {
        own.beta = time_step;
        own.skip = gs_floats_of(&step->weights[GS_SKIPS])[head];
    }
    return own;
}

/* Some tiles of a head, through all the rows of one sequence. A run of tokens ends before a snapshot. */
static void run_sequence(const gs_step *step, const gs_frame *frame, worker_memory *own, int head, gs_range tiles,
                         int t) {
    const gs_recurrent_heads *args = &step->args.recurrent;
    const gs_pages *pages = &frame->states[step->state->number];
    const gs_row *rows = frame->batch->rows;
    const int row_count = frame->batch->count;
    const size_t tile_floats = (size_t)args->key_size * COLUMNS;
    const size_t offset = (size_t)head * gs_head_state_floats(args) + tiles.first * tile_floats;
    const size_t bytes = (tiles.end - tiles.first) * tile_floats * sizeof(float);
    float *state = gs_live_floats(pages, &rows[t]) + offset;
    if (!rows[t].index) memset(state, 0, bytes);
    while (t < row_count) {
        if (rows[t].snapshot_page) memcpy(gs_snapshot_floats(pages, &rows[t]) + offset, state, bytes);
        int count = 0;
        do {
            own->tokens[count] = prepare(step, frame, head, t, own->normed + 2 * count * args->key_size);
            count++;
            t = gs_next_row(rows, row_count, t);
        } while (t < row_count && count < RUN_TOKENS && !rows[t].snapshot_page);
        for (int tile = tiles.first; tile < tiles.end; tile++) {
            float *floats = state + (tile - tiles.first) * tile_floats;
            if (step->op == GS_OP_DELTA_NET) delta_tile(floats, args, tile * COLUMNS, own->tokens, count);
            else scan_tile(floats, args, tile * COLUMNS, own->tokens, count);
        }
    }
}

/* A task is a head of one sequence, or a part of one where the workers would otherwise get under two each. */
static void recurrent_heads(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_recurrent_heads *args = &step->args.recurrent;
    const gs_first_rows firsts = gs_first_rows_of(frame->batch->rows, frame->batch->count);
    const int tiles = GS_CEIL_DIV(args->value_size, COLUMNS);
    const int parts = GS_MIN(GS_CEIL_DIV(2 * worker->count, args->value_heads), tiles);
    for (int task; (task = gs_take_task(worker, args->value_heads * parts * firsts.count)) >= 0;) {
        const int head = task / firsts.count / parts, part = task / firsts.count % parts;
        const gs_range own_tiles = {tiles * part / parts, tiles * (part + 1) / parts};
        run_sequence(step, frame, gs_own_scratch(frame, worker), head, own_tiles, firsts.rows[task % firsts.count]);
    }
}

static gs_scratch scratch(const gs_step *step) {
    return (gs_scratch){0, sizeof(worker_memory) + RUN_TOKENS * 2 * step->args.recurrent.key_size * sizeof(float)};
}

const gs_kernel KERNEL(delta_net) = {recurrent_heads, scratch};
const gs_kernel KERNEL(selective_scan) = {recurrent_heads, scratch};
