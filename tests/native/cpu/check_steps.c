/* check-steps [DEVICE]: holds the chosen variant's kernels, or a device's, to the plain reference, at awkward sizes and
 * thread counts. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "format/codebooks.h"
#include "ggsmith.h"
#include "model/weights.h"
#include "plan/indexer.h"
#include "plan/ngrams.h"
#include "plan/recurrent.h"
#include "plan/reference.h"
#include "runtime/runner.h"

enum { MOST_BUFFERS = 8, SEQUENCES = 3, LENGTH = 1500 };

static gs_arena arena;
static gs_batch batch;
static int checks, failures;
static const gs_device *device;
static gs_cache_types cache_types;
static gs_float_rounding float_rounding;
static bool has_adapters; /* most new matrices then get a low-rank term */

static void require(bool succeeded) {
    if (!succeeded) exit(printf("%s\n", gs_error()) > 0);
}

static uint32_t random_below(uint32_t limit) {
    static uint64_t counter;
    return gs_mix64(++counter) % limit;
}

static float random_real(void) { return (float)random_below(20001) / 10000 - 1; }

static float *random_floats(size_t count) {
    float *values = GS_NEW(&arena, float, count);
    for (size_t i = 0; i < count; i++) values[i] = random_real();
    return values;
}

static gs_weight random_vector(int length) { return gs_computed_vector(random_floats(length), length); }

/* The back end and the reference, on the same plan and the same random buffers. */
typedef struct {
    gs_plan plan;
    gs_step steps[8];
    gs_buffer buffers[MOST_BUFFERS]; /* the first is the plan's output, which no step uses */
    gs_state cache, *states[1];
    gs_runner runner;
    gs_placed placed;
    gs_device_arena weights;
    gs_reference reference;
} pair;

static pair *new_pair(void) {
    pair *p = GS_NEW(&arena, pair, 1);
    p->plan = (gs_plan){p->steps, p->buffers, p->states, .buffer_count = 1, .has_adapters = has_adapters};
    p->states[0] = &p->cache;
    return p;
}

/* It may have columns on either side, which a step must leave alone. */
static gs_view new_view(pair *p, int width) {
    const int column = (int)random_below(3), stride = column + width + (int)random_below(2);
    p->buffers[p->plan.buffer_count].width = stride;
    return (gs_view){p->plan.buffer_count++, column, width, stride};
}

static void add_step(pair *p, gs_step step) {
    if (!step.scale) step.scale = 1;
    if (step.state) p->plan.state_count = 1;
    p->steps[p->plan.step_count++] = step;
}

static float *tested_row(pair *p, gs_view view, int t) {
    return gs_rows_in(p->runner.cpu.frame.buffers, view, t).first;
}

static float *reference_row(pair *p, gs_view view, int t) { return gs_rows_in(p->reference.buffers, view, t).first; }

static void fill(pair *p, int buffer) {
    for (size_t i = 0; i < (size_t)batch.count * p->buffers[buffer].width; i++)
        p->runner.cpu.frame.buffers[buffer][i] = p->reference.buffers[buffer][i] = random_real();
}

static void open_pair(pair *p) {
    const gs_plan *plan = &p->plan;
    p->placed = (gs_placed){.is_demanded = true, .on_device = GS_NEW(&arena, bool, plan->step_count)};
    memset(p->placed.on_device, true, plan->step_count);
    require(!device || (gs_device_open(&p->weights, device) && gs_upload_plan(plan, &p->placed, &p->weights, &arena)));
    gs_team *team = gs_team_create(1 + random_below(6));
    const gs_extent extent = {SEQUENCES, LENGTH, GS_MAX_BATCH, cache_types, .float_rounding = float_rounding};
    require(team && gs_runner_open(&p->runner, plan, &p->placed, team, extent, NULL));
    p->reference =
        (gs_reference){GS_NEW(&arena, float *, MOST_BUFFERS), GS_NEW(&arena, float *, 1), LENGTH, cache_types};
    const int token_floats = p->cache.kv_heads * (p->cache.head_sizes[GS_KEYS] + p->cache.head_sizes[GS_VALUES]) +
                             (p->cache.kind == GS_FULL_CACHE ? p->cache.floats : 0);
    p->reference.caches[0] = GS_NEW(&arena, float, SEQUENCES *(LENGTH * token_floats + p->cache.floats));
    for (int buffer = 1; buffer < plan->buffer_count; buffer++) {
        p->reference.buffers[buffer] = GS_NEW(&arena, float, GS_MAX_BATCH * p->buffers[buffer].width);
        fill(p, buffer);
    }
}

static void close_pair(pair *p) {
    gs_team_free(p->runner.cpu.team);
    gs_runner_close(&p->runner);
    gs_device_close(&p->weights);
    gs_arena_free(&arena);
}

/* The tolerance is a share of the largest expected value in the view. */
static void judge(pair *p, const char *what, gs_view view, int rows, double tolerance) {
    const float *got = p->runner.cpu.frame.buffers[view.buffer], *want = p->reference.buffers[view.buffer];
    require(gs_runner_fetch(&p->runner, view.buffer));
    double largest = 0, error = 0;
    for (int i = 0; i < rows * view.stride; i++) {
        const int column = i % view.stride - view.column;
        if (column >= 0 && column < view.width) largest = fmax(largest, fabsf(want[i]));
        error = fmax(error, isnan(got[i] - want[i]) ? INFINITY : fabsf(got[i] - want[i]));
    }
    checks++;
    if (largest > 0 && error <= tolerance * largest) return;
    printf("%s, %d tokens, widths %d and %d: error %g of %g\n", what, batch.count, p->buffers[1].width, view.width,
           error, largest);
    failures++;
}

static void run_both(pair *p) {
    require(gs_runner_run(&p->runner, &batch, 1, NULL));
    for (int i = 0; i < p->plan.step_count; i++) gs_reference_step(&p->reference, &p->steps[i], &batch);
}

/* Exactly sized, so that a sanitizer sees any read past it. */
static uint8_t *encoded(gs_type type, const float *values, size_t count) {
    uint8_t *data = malloc(gs_bytes_of(type, count));
    require(gs_quantize(GS_F32, values, count, type, data));
    return data;
}

/* About as large as the weights that it adds to. */
static gs_low_rank random_term(int matrices, int rows, int columns) {
    static const int RANKS[] = {0, 1, 3, 16, 67};
    const int rank = has_adapters ? RANKS[random_below(GS_COUNT(RANKS))] : 0;
    if (!rank) return (gs_low_rank){0};
    const gs_type type = random_below(2) ? GS_F16 : GS_F32;
    const size_t stride = matrices * rows + GS_LOW_RANK_PADDING, a_count = (size_t)matrices * rank * columns;
    float *scales = random_floats(rank);
    for (int k = 0; k < rank; k++) scales[k] *= 2 / sqrtf((float)rank);
    const uint8_t *a = encoded(type, random_floats(a_count), a_count);
    return (gs_low_rank){type, rank, scales, a, encoded(type, random_floats(rank * stride), rank * stride), stride};
}

static bool is_expanded(gs_type type) { return gs_has_codebook(type) || gs_is_ternary(type); }

/* Picks among a few blocks of random bytes whose values are of a usual size. That is quicker than a codebook's search,
 * and needs no quantizer. */
static uint8_t *random_blocks(gs_type type, size_t count) {
    enum { KINDS = 23, MOST_BYTES = 128 };
    static uint8_t blocks[GS_LAST_TYPE + 1][KINDS][MOST_BYTES];
    static int made[GS_LAST_TYPE + 1];
    const gs_layout layout = gs_layout_of(type);
    while (made[type] < KINDS) {
        float values[256], sum = 0;
        for (int i = 0; i < layout.bytes; i++) blocks[type][made[type]][i] = random_below(256);
        gs_dequantize(type, blocks[type][made[type]], layout.values, values);
        for (int i = 0; i < layout.values; i++) sum += fabsf(values[i]);
        made[type] += sum > 32 && sum < 256;
    }
    uint8_t *data = malloc(gs_bytes_of(type, count));
    for (size_t i = 0; i < count / layout.values; i++)
        memcpy(data + i * layout.bytes, blocks[type][random_below(KINDS)], layout.bytes);
    return data;
}

/* F16 and BF16 may multiply as int16, whose steps are powers of two. At these sizes none is coarser than this grid. */
static float on_short_grid(float value) {
    return float_rounding == GS_ROUNDS_NO_FLOATS ? value : roundf(value * 2048) / 2048;
}

/* Extreme weights have their highest or lowest code nearly everywhere, which is where int16 sums could overflow. */
static gs_weight random_stack(gs_type type, int matrices, int rows, int columns, bool extreme) {
    const size_t count = (size_t)matrices * rows * columns;
    float *values = random_floats(count);
    if (extreme)
        for (size_t i = 0; i < count; i++)
            values[i] = (i % 16 && i / columns % 2 ? 1.f : -1.f) * (i / columns % 4 < 2 ? 1 : -1);
    for (size_t i = 0; i < count && (type == GS_F16 || type == GS_BF16); i++) values[i] = on_short_grid(values[i]);
    const bool is_random = gs_is_ternary(type) || (gs_has_codebook(type) && !extreme);
    uint8_t *data = is_random ? random_blocks(type, count) : encoded(type, values, count);
    if (extreme && type == GS_Q8_0)
        for (size_t i = 0; i < count / 32; i += 3) memset(((gs_q8_0 *)data)[i].codes, -128, 32);
    return (gs_weight){type, matrices, rows, columns, data, .low_rank = random_term(matrices, rows, columns)};
}

static void free_matrices(const gs_step *step) {
    for (const gs_weight *weight = step->weights; weight < step->weights + GS_MAX_MATRICES; weight++) {
        free((void *)weight->data);
        free((void *)weight->low_rank.a);
        free((void *)weight->low_rank.b);
    }
}

/* Some codebook types have fewer steps than 127. A run's peak and zero are exact with any number of them. */
typedef enum { ANY_CODES, PEAKS_AND_ZEROS, EQUAL_PEAKS } code_kind;

/* The reference gets values that int8 holds exactly. Kernels that quantize get them off by under half a step, and
 * must round back to them. A low-rank term takes them unrounded. */
static void fill_with_steps(pair *p, gs_view in, bool quantizes, code_kind kind) {
    const int columns = in.width;
    for (int t = 0; t < batch.count; t++)
        for (int first = 0; first < columns; first += 32) {
            const float step = on_short_grid((1.5f + random_real()) / 127);
            const int peak = (int)random_below(32);
            for (int i = 0; i < GS_MIN(32, columns - first); i++) {
                const float code = kind == EQUAL_PEAKS || i == peak ? (t % 2 ? -127 : 127)
                                   : kind == PEAKS_AND_ZEROS        ? ((float)random_below(3) - 1) * 127
                                                                    : (float)random_below(253) - 126;
                const float noise = quantizes && !has_adapters && fabsf(code) < 127 ? 0.45f * random_real() : 0;
                reference_row(p, in, t)[first + i] = code * step;
                tested_row(p, in, t)[first + i] = (code + noise) * step;
            }
        }
}

/* On the CPU, with quantized weights, a token's result has the same bits in any batch. */
static void compare_with_one_token(pair *p, const char *what) {
    const gs_step *step = p->steps;
    const size_t bytes = step->out.width * sizeof(float);
    const float *out = tested_row(p, step->out, 0), *together = memcpy(GS_NEW(&arena, char, bytes), out, bytes);
    gs_batch *alone = GS_NEW(&arena, gs_batch, 1);
    alone->count = 1;
    require(gs_runner_run(&p->runner, alone, 1, NULL));
    if (!memcmp(together, out, bytes) || getenv("CHECK_STEPS_FAST_MATH")) return;
    printf("%s, width %d: a token alone differs from one of %d\n", what, step->in[0].width, batch.count);
    failures++;
}

static void check_product(gs_op op, const gs_type *types, int count, int rows, int columns, bool extreme) {
    static const gs_activation OF_MATMUL[] = {GS_IDENTITY,   GS_IDENTITY, GS_GELU,    GS_EXACT_GELU,
                                              GS_QUICK_GELU, GS_SOFT_CAP, GS_SIGMOID, GS_SQUARED_RELU};
    gs_step step = {op, .args.product.cap = 30, .scale = random_below(2) ? 1 : 0.3f, .accumulates = random_below(2)};
    if (op == GS_OP_GATED) step.args.product.activation = random_below(2) ? GS_SILU : GS_GELU;
    else if (!step.accumulates && !extreme) step.args.product.activation = OF_MATMUL[random_below(GS_COUNT(OF_MATMUL))];
    int width = 0;
    bool quantizes = true, has_codebook = false;
    for (int i = 0; i < count; i++) {
        const int own_rows = op == GS_OP_GATED ? rows : rows + 5 * i;
        step.weights[i] = random_stack(types[i], 1, own_rows, columns, extreme);
        if (random_below(2)) step.weights[GS_BIASES + i] = random_vector(own_rows);
        if (!i || op == GS_OP_MATMUL) width += own_rows;
        quantizes &= !gs_is_float(types[i]);
        has_codebook |= gs_has_codebook(types[i]);
    }
    char what[64];
    snprintf(what, sizeof what, "%s%s of type %d", extreme ? "extreme " : "", gs_op_name(op), *types);
    pair *p = new_pair();
    step.in[0] = new_view(p, columns);
    step.out = new_view(p, width);
    add_step(p, step);
    open_pair(p);
    fill_with_steps(p, step.in[0], quantizes, extreme ? EQUAL_PEAKS : has_codebook ? PEAKS_AND_ZEROS : ANY_CODES);
    run_both(p);
    judge(p, what, step.out, batch.count, 2e-5);
    if (!device && quantizes && !step.accumulates && batch.count > 1) compare_with_one_token(p, what);
    close_pair(p);
    free_matrices(&step);
}

static void check_head_products(gs_type type, int tokens, int heads, int rows, int columns) {
    batch.count = tokens;
    pair *p = new_pair();
    gs_step step = {GS_OP_MATMUL, .in = {new_view(p, heads * columns)}};
    step.out = new_view(p, heads * rows);
    step.weights[0] = random_stack(type, heads, rows, columns, false);
    add_step(p, step);
    open_pair(p);
    fill_with_steps(p, step.in[0], !gs_is_float(type), ANY_CODES);
    run_both(p);
    judge(p, "a product for each head", step.out, tokens, 2e-5);
    close_pair(p);
    free_matrices(&step);
}

typedef enum { OFF_THE_GRID, WITH_OUTLIERS, LONGEST_CODES, TINY_AND_HUGE } short_case;

/* Rounding to int16 must cost no more than rounding to F16 may: 2^-11. */
static void check_short_product(gs_type type, short_case kind) {
    enum { ROWS = 70, COLUMNS = 300, COUNT = ROWS * COLUMNS };
    const float longest = 0.703125f; /* 128 of them are just shorter than a power of two */
    batch.count = 9;
    float *weights = random_floats(COUNT);
    for (int i = 0; i < COUNT && kind == LONGEST_CODES; i++) weights[i] = i / COLUMNS % 2 ? longest : -longest;
    for (int i = 0; i < COUNT && kind == TINY_AND_HUGE; i++) weights[i] *= 1e4f;
    pair *p = new_pair();
    gs_step step = {GS_OP_MATMUL, .in = {new_view(p, COLUMNS)}};
    step.out = new_view(p, ROWS);
    step.weights[0] = (gs_weight){type, 1, ROWS, COLUMNS, encoded(type, weights, COUNT)};
    add_step(p, step);
    open_pair(p);
    for (int t = 0; t < batch.count; t++)
        for (int i = 0; i < COLUMNS; i++) {
            float value = kind == LONGEST_CODES ? longest : random_real();
            if (kind == WITH_OUTLIERS && i % 200 == t) value = t % 2 ? 1023.9f : -1023.9f;
            if (kind == TINY_AND_HUGE) value *= i < 128 ? 1e-25f : 1e-9f;
            reference_row(p, step.in[0], t)[i] = tested_row(p, step.in[0], t)[i] = value;
        }
    run_both(p);
    judge(p, "a product of any floats", step.out, batch.count, 0x1p-11);
    close_pair(p);
    free_matrices(&step);
}

#define LISTED(type) type,
static const gs_type TYPES[] = {GS_EACH_FLOAT_TYPE(LISTED) GS_EACH_QUANTIZED_TYPE(LISTED)};

static void check_products(void) {
    static const int TOKENS[] = {1, 2, 3, 5, 8, 23}, ROWS[] = {7, 16, 61};
    for (int t = 0; t < GS_COUNT(TOKENS); t++)
        for (int i = 0; i < GS_COUNT(TYPES); i++) {
            batch.count = TOKENS[t];
            /* These share their kernels, so one batch for each kernel is enough. */
            if (is_expanded(TYPES[i]) && batch.count != 1 && batch.count != 3 && batch.count != 5) continue;
            const int block = gs_layout_of(TYPES[i]).values;
            for (int r = 0; r < GS_COUNT(ROWS); r++)
                check_product(GS_OP_MATMUL, &TYPES[i], 1, ROWS[r], block * (1 + random_below(600 / block)), false);
            /* Enough rows for whole panels. They are short, and only for few tokens, since the reference is slow. */
            if (t % 3 == 0) check_product(GS_OP_MATMUL, &TYPES[i], 1, 531, GS_ROUND_UP(96, block), false);
            check_product(GS_OP_MATMUL, &TYPES[i], 1, 20, 512, true);
            const gs_type mixed[] = {TYPES[i], TYPES[t % 2 ? i : (int)random_below(GS_COUNT(TYPES))],
                                     TYPES[random_below(GS_COUNT(TYPES))]};
            check_product(GS_OP_MATMUL, mixed, 3, 13, 512, false);
            check_product(GS_OP_GATED, mixed, 2, 37, 256, false);
        }
    check_head_products(GS_Q5_0, 1, 33, 9, 64);
    check_head_products(GS_Q4_K, 7, 3, 70, 256);
    check_head_products(GS_F16, 3, 5, 13, 21);
    check_head_products(GS_F32, 66, 2, 5, 7);
    batch.count = GS_MAX_BATCH;
    check_product(GS_OP_GATED, (gs_type[]){GS_Q4_K, GS_Q8_0}, 2, 9, 256, false);
}

enum { IS_FUSED = 1, HAS_BIASES = 2, HAS_NO_GATE = 4 }; /* biases go with scales and a clamp */

static void add_expert_biases(gs_step *step) {
    for (int i = 0; i < GS_MAX_MATRICES; i++) {
        const gs_weight *stack = &step->weights[i];
        if (stack->rows)
            step->weights[GS_BIASES + i] = (gs_weight){GS_F32, 1, stack->count, stack->rows,
                                                       (const uint8_t *)random_floats(stack->count * stack->rows)};
    }
    step->args.product = (gs_product_args){GS_CLAMPED_SWIGLU, 3};
}

/* The second product rounds what the first gave, which the reference does not: to 8 bits with a quantized type, and
 * to 15 or 16 where floats may be rounded. */
static void check_experts(gs_type type, int tokens, int experts, int used, bool accumulates, int features) {
    const int width = gs_is_float(type) ? 45 : 256, hidden = gs_is_float(type) ? 19 : 256;
    batch.count = tokens;
    pair *p = new_pair();
    const gs_view in = new_view(p, width), out = new_view(p, width);
    const gs_view scores = new_view(p, experts), routes = new_view(p, 2 * used);
    gs_step step = {GS_OP_EXPERTS, .in = {in, routes},        .out = out, .args.product = {GS_SILU},
                    .scale = 0.7f, .accumulates = accumulates};
    if (features & HAS_NO_GATE) step.args.product.activation = GS_SQUARED_RELU;
    else step.weights[GS_GATE] = random_stack(type, experts, features & IS_FUSED ? 2 * hidden : hidden, width, false);
    if (!(features & IS_FUSED)) step.weights[GS_UP] = random_stack(type, experts, hidden, width, false);
    step.weights[GS_DOWN] = random_stack(type, experts, width, hidden, false);
    gs_step route = {GS_OP_ROUTE, .in = {scores}, .out = routes};
    if (features & HAS_BIASES) {
        add_expert_biases(&step);
        route.weights[GS_EXPERT_SCALES] = random_vector(experts);
    }
    add_step(p, route);
    add_step(p, step);
    open_pair(p);
    fill_with_steps(p, in, !gs_is_float(type), ANY_CODES);
    run_both(p);
    const bool is_exact = gs_is_float(type) && float_rounding == GS_ROUNDS_NO_FLOATS;
    judge(p, "experts", out, tokens, is_exact ? 2e-5 : 2.0 / (gs_is_float(type) ? 16383 : 127));
    close_pair(p);
    free_matrices(&step);
}

static void check_short_products(void) {
    static const int TOKENS[] = {5, 23, 200};
    static const gs_type SHORT_TYPES[] = {GS_F16, GS_BF16};
    float_rounding = GS_ROUNDS_F16_AND_BF16;
    for (const gs_type *type = SHORT_TYPES; type < SHORT_TYPES + GS_COUNT(SHORT_TYPES); type++) {
        for (int t = 0; t < GS_COUNT(TOKENS); t++) {
            batch.count = TOKENS[t];
            check_product(GS_OP_MATMUL, type, 1, t ? 61 : 531, 1 + random_below(300), false);
            check_product(GS_OP_MATMUL, type, 1, 20, 256, true);
            check_product(GS_OP_MATMUL, (gs_type[]){*type, GS_Q8_0, GS_F16}, 3, 7, 160, false);
            check_product(GS_OP_GATED, (gs_type[]){*type, GS_BF16}, 2, 13, 129, false);
        }
        for (short_case kind = OFF_THE_GRID; kind <= TINY_AND_HUGE; kind++) check_short_product(*type, kind);
        check_head_products(*type, 7, 5, 13, 21);
        check_experts(*type, 70, 6, 3, false, 0);
    }
    float_rounding = GS_ROUNDS_NO_FLOATS;
}

/* The tolerance goes by the shares, since the experts' numbers are far larger. */
static void check_routing(gs_route_args args, int experts, int used) {
    batch.count = 9;
    pair *p = new_pair();
    gs_step step = {GS_OP_ROUTE, .in = {new_view(p, experts)}, .args.route = args};
    step.out = new_view(p, 2 * used);
    if (args.is_sigmoid) step.weights[GS_CHOICE_BIASES] = random_vector(experts);
    add_step(p, step);
    open_pair(p);
    run_both(p);
    judge(p, "routes", gs_columns(step.out, used, used), batch.count, 1e-6);
    close_pair(p);
}

typedef struct {
    int heads, kv_heads, key_size, value_size, pairs;
    float score_scale;
    int window;
    bool neox_rope, qk_norm;
    gs_cache_types types;
    bool is_gated, has_sinks, has_only_keys;
    float score_cap, temperature_scale;
    int chosen_blocks, block_tokens;
} attention_case;

enum { ANGLES_STEP, ROPE_STEP, ATTENTION_STEP, SHARED_ROPE_STEP, SHARED_ATTENTION_STEP };

/* A layer, and a second one that has only queries and reads the first one's cache. */
static pair *new_attention(attention_case c) {
    cache_types = c.types;
    pair *p = new_pair();
    p->cache = (gs_state){c.window ? GS_RING_CACHE : GS_FULL_CACHE,
                          c.kv_heads,
                          {c.key_size, c.value_size},
                          c.window,
                          .has_only_keys = c.has_only_keys};
    const int q_width = c.heads * c.key_size * (c.is_gated ? 2 : 1);
    const gs_view qk = new_view(p, q_width + c.kv_heads * c.key_size), v = new_view(p, c.kv_heads * c.value_size);
    const gs_view angles = new_view(p, 2 * c.pairs), second_q = new_view(p, q_width);
    float *axes = GS_NEW(&arena, float, c.pairs);
    for (int i = 0; i < c.pairs; i++) axes[i] = (float)random_below(GS_POSITION_AXES);
    gs_step turn = {GS_OP_ANGLES, .out = angles, .args.angles = {1.25f}};
    turn.weights[GS_FREQUENCIES] = random_vector(c.pairs);
    turn.weights[GS_LONG_FREQUENCIES] = random_vector(c.pairs);
    turn.weights[GS_AXES] = gs_computed_vector(axes, c.pairs);
    add_step(p, turn);
    gs_step rope = {
        GS_OP_ROPE, .in = {qk, v, angles}, .out = qk, .state = &p->cache,
        .args.rope = {c.heads, c.key_size, 0.01f, c.neox_rope, c.is_gated, c.has_only_keys ? c.value_size : 0}};
    if (c.qk_norm) {
        rope.weights[GS_Q_GAIN] = random_vector(c.key_size);
        rope.weights[GS_K_GAIN] = random_vector(c.key_size);
    }
    add_step(p, rope);
    gs_step attend = {GS_OP_ATTENTION, .in = {gs_columns(qk, 0, q_width)}, .out = new_view(p, c.heads * c.value_size),
                      .state = &p->cache, .args.attention = {c.heads, c.score_scale, .is_gated = c.is_gated}};
    attend.args.attention.score_cap = c.score_cap;
    attend.args.attention.temperature_scale = c.temperature_scale;
    attend.args.attention.temperature_length = c.temperature_scale ? 7000 : 0;
    attend.args.attention.block_tokens = c.block_tokens;
    if (c.chosen_blocks) attend.in[1] = new_view(p, c.chosen_blocks);
    if (c.has_sinks) attend.weights[GS_SINKS] = random_vector(c.heads);
    add_step(p, attend);
    rope.in[0] = rope.out = attend.in[0] = second_q;
    rope.in[1] = (gs_view){0};
    rope.state = NULL;
    attend.out = new_view(p, attend.out.width);
    add_step(p, rope);
    add_step(p, attend);
    open_pair(p);
    return p;
}

/* A key that differs in its last bit may round to another value in the cache. So RoPE is judged by itself, and
 * the reference then goes on with the kernel's results. */
static void compare_rope(pair *p, gs_step step) {
    gs_reference_step(&p->reference, &step, &batch);
    judge(p, "RoPE", step.out, batch.count, 1e-6);
    for (int t = 0; t < batch.count; t++)
        memcpy(reference_row(p, step.out, t), tested_row(p, step.out, t), step.out.width * sizeof(float));
    step.in[2] = (gs_view){0};
    memset(step.weights, 0, sizeof step.weights);
    gs_reference_step(&p->reference, &step, &batch);
}

/* As an indexer might. */
static void choose_blocks(pair *p, const gs_step *attend) {
    const gs_view chosen = attend->in[1];
    for (int t = 0; t < batch.count; t++) {
        const int blocks = GS_MAX((batch.rows[t].index + 1) / attend->args.attention.block_tokens, chosen.width);
        for (int block = 0, count = 0; count < chosen.width; block++) {
            if ((int)random_below(blocks - block) >= chosen.width - count) continue;
            tested_row(p, chosen, t)[count] = reference_row(p, chosen, t)[count] = (float)block;
            count++;
        }
    }
}

static void compare_attention(pair *p) {
    for (int buffer = 1; buffer < p->plan.buffer_count; buffer++) fill(p, buffer);
    if (p->steps[ATTENTION_STEP].in[1].width) choose_blocks(p, &p->steps[ATTENTION_STEP]);
    require(gs_runner_run(&p->runner, &batch, 1, NULL));
    gs_reference_step(&p->reference, &p->steps[ANGLES_STEP], &batch);
    compare_rope(p, p->steps[ROPE_STEP]);
    compare_rope(p, p->steps[SHARED_ROPE_STEP]);
    gs_reference_step(&p->reference, &p->steps[ATTENTION_STEP], &batch);
    gs_reference_step(&p->reference, &p->steps[SHARED_ATTENTION_STEP], &batch);
    judge(p, "attention", p->steps[ATTENTION_STEP].out, batch.count, 2e-5);
    judge(p, "attention on a shared cache", p->steps[SHARED_ATTENTION_STEP].out, batch.count, 2e-5);
}

/* Mostly of sequence 1, with the others in between. */
static void next_batch(int count, int used[SEQUENCES]) {
    batch.count = count;
    for (int t = 0; t < count; t++) {
        const int sequence = count > 100 || random_below(6) ? 1 : (int)random_below(SEQUENCES);
        batch.rows[t] =
            (gs_row){0, sequence, used[sequence]++, {random_below(99999), random_below(50), t}, random_below(2)};
    }
}

/* The counts of the batches end in 0. */
static void check_attention(attention_case c, const int *counts) {
    batch.count = 0;
    pair *p = new_attention(c);
    int used[SEQUENCES] = {0};
    for (; *counts; counts++) {
        next_batch(*counts, used);
        compare_attention(p);
    }
    close_pair(p);
}

static void check_attentions(void) {
    static const int MIXED[] = {1, 70, 3, 1, 130, 40, 2, 0}, FEW[] = {70, 1, 5, 0};
    static const int TWICE_AROUND_A_RING[] = {63, GS_MAX_BATCH, 2, 300, 1, GS_MAX_BATCH, 30, 0};
    check_attention((attention_case){4, 4, 64, 64, 32, 0.5f, .types = {{GS_F16, GS_F16}}}, MIXED);
    check_attention((attention_case){9, 3, 22, 22, 7, 2.0f, 37, .neox_rope = true, .types = {{GS_F16, GS_Q8_0}}},
                    MIXED);
    check_attention((attention_case){40, 1, 2, 2, 1, 9.0f, 1, .types = {{GS_Q8_0, GS_F16}}}, MIXED);
    check_attention((attention_case){2, 1, 152, 152, 76, 0.1f, 100, true, true, {{GS_Q8_0, GS_Q8_0}}}, MIXED);
    check_attention((attention_case){1, 1, GS_MAX_HEAD_SIZE, GS_MAX_HEAD_SIZE, 3, 0.05f, 20, .qk_norm = true,
                                     .types = {{GS_F16, GS_F32}}},
                    MIXED);
    check_attention((attention_case){2, 1, GS_MAX_KEY_SIZE, 40, 32, 0.05f, .types = {{GS_Q8_0, GS_F16}}}, FEW);
    check_attention((attention_case){2, 2, 6, 70, 2, 1.0f, .types = {{GS_F32, GS_Q8_0}}}, FEW);
    check_attention((attention_case){6, 2, 20, 20, 4, 0.5f, 0, true, true, {{GS_F16, GS_F16}}, .is_gated = true},
                    MIXED);
    check_attention((attention_case){4, 1, 8, 8, 4, 0.5f, 150, .types = {{GS_F32, GS_F16}}, .has_sinks = true}, MIXED);
    check_attention((attention_case){2, 1, 8, 8, 4, 2.0f, .types = {{GS_F16, GS_F16}}, .score_cap = 1.5f,
                                     .temperature_scale = 0.3f},
                    FEW);
    static const gs_type OF_KEYS[] = {GS_F16, GS_F32, GS_Q8_0};
    for (int i = 0; i < GS_COUNT(OF_KEYS); i++)
        check_attention((attention_case){5, 1, 43, 37, 3, 0.4f, .types = {{OF_KEYS[i], GS_F16}}, .has_only_keys = true},
                        FEW);
    static const int SEVERAL_STRANDS[] = {GS_MAX_BATCH, 1, 8, 3, 0};
    check_attention(
        (attention_case){3, 1, 4, 4, 2, 2.0f, .types = {{GS_F16, GS_Q8_0}}, .is_gated = true, .has_sinks = true},
        SEVERAL_STRANDS);
    check_attention(
        (attention_case){2, 1, 4, 4, 2, 2.0f, .types = {{GS_F16, GS_F16}}, .chosen_blocks = 70, .block_tokens = 4},
        SEVERAL_STRANDS);
    check_attention((attention_case){2, 2, 4, 4, 2, 2.0f, 66, .types = {{GS_F16, GS_F16}}}, TWICE_AROUND_A_RING);
    check_attention((attention_case){6, 2, 20, 20, 4, 0.5f, .types = {{GS_F16, GS_F32}}, .is_gated = true,
                                     .chosen_blocks = 18, .block_tokens = 4},
                    MIXED);
    check_attention(
        (attention_case){2, 1, 40, 70, 4, 0.5f, .types = {{GS_Q8_0, GS_Q8_0}}, .chosen_blocks = 23, .block_tokens = 3},
        MIXED);
    check_attention(
        (attention_case){2, 2, 8, 8, 4, 0.5f, .types = {{GS_F32, GS_F16}}, .chosen_blocks = 1, .block_tokens = 5}, FEW);
}

/* Small whole numbers give exact scores, and many ties. */
static void check_indexer(int heads, int size, int block_tokens, int wanted, const int *counts) {
    batch.count = 0;
    pair *p = new_pair();
    p->cache = (gs_state){GS_FULL_CACHE, .floats = gs_block_keys_in_page(block_tokens) * size};
    const gs_view in = new_view(p, (heads + 1) * size), out = new_view(p, wanted);
    add_step(p, (gs_step){GS_OP_INDEXER, .in = {gs_columns(in, 0, heads * size), gs_columns(in, heads * size, size)},
                          .out = out, .state = &p->cache, .args.indexer = {block_tokens}});
    open_pair(p);
    for (int used[SEQUENCES] = {0}; *counts; counts++) {
        next_batch(*counts, used);
        fill(p, out.buffer);
        for (int t = 0; t < batch.count; t++)
            for (int i = 0; i < in.width; i++)
                tested_row(p, in, t)[i] = reference_row(p, in, t)[i] = (float)random_below(5) - 2;
        run_both(p);
        judge(p, "indexer", out, batch.count, 0);
    }
    close_pair(p);
}

static void check_indexers(void) {
    check_indexer(4, 37, 4, 5, (int[]){1, 70, 3, 1, 130, 40, 2, 0});
    check_indexer(1, 8, 7, 2, (int[]){70, 1, 90, 0});
    check_indexer(2, 3, 1, 140, (int[]){GS_MAX_BATCH, 30, 1, 2, 0});
}

static gs_weight whole_numbers(const uint64_t *numbers, int count) {
    float *pieces = GS_NEW(&arena, float, count *GS_NUMBER_PIECES);
    for (int i = 0; i < count; i++) gs_put_whole_number(pieces, i, numbers[i]);
    return gs_computed_vector(pieces, count * GS_NUMBER_PIECES);
}

/* The multipliers overflow, so half of the hashes are negative. */
static void check_ngrams(gs_type type, int size) {
    enum { LONGEST = 4, HEADS = 6, END = 2, TOKENS = 5 };
    batch = (gs_batch){.count = 60};
    for (gs_row *row = batch.rows; row < batch.rows + batch.count; row++) {
        *row = (gs_row){random_below(TOKENS), .index = random_below(8),
                        .embedding = random_below(5) ? NULL : random_floats(1)};
        for (int i = 0; i < LONGEST - 1; i++) row->earlier_tokens[i] = GS_IMAGE_TOKEN + random_below(TOKENS);
    }
    pair *p = new_pair();
    gs_step step = {GS_OP_NGRAMS, .out = new_view(p, HEADS * size), .args.ngrams = {LONGEST, 2, END, 248056}};
    step.weights[GS_TABLE] = random_stack(type, 1, 120, size, false);
    step.weights[GS_MULTIPLIERS] =
        whole_numbers((uint64_t[]){gs_mix64(1), gs_mix64(2), gs_mix64(3), gs_mix64(4)}, LONGEST);
    step.weights[GS_HEAD_OFFSETS] = whole_numbers((uint64_t[]){0, 11, 24, 41, 60, 83}, HEADS);
    step.weights[GS_HEAD_SIZES] = whole_numbers((uint64_t[]){11, 13, 17, 19, 23, 37}, HEADS);
    add_step(p, step);
    open_pair(p);
    run_both(p);
    judge(p, "n-grams", step.out, batch.count, 1e-6);
    close_pair(p);
    free((void *)step.weights[GS_TABLE].data);
}

/* The first two heads' dot products are 0, and nearly so. */
static void check_similarity(void) {
    enum { HEADS = 4, SIZE = 301 };
    batch = (gs_batch){.count = 3};
    pair *p = new_pair();
    const gs_view first = new_view(p, HEADS * SIZE), second = new_view(p, HEADS * SIZE), out = new_view(p, HEADS);
    add_step(p, (gs_step){GS_OP_SIMILARITY, .in = {first, second}, .out = out});
    open_pair(p);
    for (int i = 0; i < 2 * SIZE; i++)
        tested_row(p, first, 0)[i] = reference_row(p, first, 0)[i] = i < SIZE ? 0 : 1e-8f;
    run_both(p);
    judge(p, "similarity", out, batch.count, 2e-5);
    close_pair(p);
}

/* Patches see later ones too: those of their window, or all. */
static void check_image_attention(gs_mask mask) {
    enum { WINDOW = 20, HEADS = 3, HEAD_SIZE = 24, WIDTH = HEADS * HEAD_SIZE };
    cache_types = (gs_cache_types){{GS_F32, GS_F32}};
    batch = (gs_batch){.count = 150};
    for (int t = 0; t < batch.count; t++) {
        const int first = t - t % WINDOW;
        batch.rows[t] =
            (gs_row){.index = t, .groups = {{0, batch.count}, {first, GS_MIN(first + WINDOW, batch.count)}}};
        if (mask == GS_MASK_CAUSAL_OUTSIDE_IMAGES) /* every second run is a picture */
            batch.rows[t].groups[0] = t / WINDOW % 2 ? batch.rows[t].groups[1] : (gs_range){0};
    }
    pair *p = new_pair();
    p->cache = (gs_state){GS_FULL_CACHE, HEADS, {HEAD_SIZE, HEAD_SIZE}};
    const gs_view qkv = new_view(p, 3 * WIDTH), qk = gs_columns(qkv, 0, 2 * WIDTH), out = new_view(p, WIDTH);
    add_step(p, (gs_step){GS_OP_ROPE, .in = {qk, gs_columns(qkv, 2 * WIDTH, WIDTH)}, .out = qk, .state = &p->cache,
                          .args.rope = {HEADS, HEAD_SIZE}});
    add_step(p, (gs_step){GS_OP_ATTENTION, .in = {gs_columns(qkv, 0, WIDTH)}, .out = out, .state = &p->cache,
                          .args.attention = {HEADS, 0.5f, mask}});
    open_pair(p);
    run_both(p);
    judge(p, "attention in a picture", out, batch.count, 2e-5);
    close_pair(p);
}

/* Runs the batch's rows from `first` on again, each alone, from the snapshot before the first. They must give the same
 * bits. They are all of one sequence. */
static void compare_from_snapshot(pair *p, const char *what, int first) {
    const gs_step *step = p->steps;
    const gs_pages *pages = p->runner.states.pages;
    float *live = gs_live_floats(pages, &batch.rows[first]), *saved = gs_snapshot_floats(pages, &batch.rows[first]);
    if (device) require(gs_device_copy(&p->runner.memory, live, saved, p->cache.floats * sizeof *live));
    else memcpy(live, saved, p->cache.floats * sizeof *live);
    const size_t bytes = step->out.width * sizeof(float), all_bytes = batch.count * step->out.stride * sizeof(float);
    const float *together = memcpy(GS_NEW(&arena, char, all_bytes), tested_row(p, step->out, 0), all_bytes);
    gs_batch *alone = GS_NEW(&arena, gs_batch, 1);
    alone->count = 1;
    for (int t = first; t < batch.count; t++) {
        alone->rows[0] = (gs_row){.sequence = batch.rows[t].sequence, .index = batch.rows[t].index};
        for (const gs_view *in = step->in; in->width; in++)
            memcpy(tested_row(p, *in, 0), reference_row(p, *in, t), in->width * sizeof(float));
        require(gs_runner_run(&p->runner, alone, 1, NULL) && gs_runner_fetch(&p->runner, step->out.buffer));
        if (!memcmp(together + t * step->out.stride, tested_row(p, step->out, 0), bytes)) continue;
        if (getenv("CHECK_STEPS_FAST_MATH")) continue;
        printf("%s, width %d: token %d of %d differs when alone\n", what, step->out.width, t, batch.count);
        failures++;
    }
}

/* Sequences share the batches. One starts anew on the way, over what it left in the state. */
static void check_recurrent_step(pair *p, gs_step step, int floats) {
    static const int COUNTS[] = {1, 2, 45, 1, 9};
    enum { RESTART = 3, ALONE = 3 };
    p->cache = (gs_state){GS_RECURRENT, .floats = floats};
    step.state = &p->cache;
    add_step(p, step);
    batch = (gs_batch){0};
    open_pair(p);
    int used[SEQUENCES] = {0};
    for (int round = 0; round < GS_COUNT(COUNTS); round++) {
        batch.count = COUNTS[round];
        if (round == RESTART) used[1] = 0;
        for (int t = 0; t < batch.count; t++) {
            const int sequence = t >= batch.count - ALONE || random_below(5) ? 1 : (int)random_below(SEQUENCES);
            batch.rows[t] = (gs_row){.sequence = sequence, .index = used[sequence]++};
        }
        if (batch.count > ALONE) batch.rows[batch.count - ALONE].snapshot_page = 2;
        for (int buffer = 1; buffer < p->plan.buffer_count; buffer++) fill(p, buffer);
        run_both(p);
        judge(p, gs_op_name(step.op), step.out, batch.count, 1e-5);
        if (batch.count > ALONE) compare_from_snapshot(p, gs_op_name(step.op), batch.count - ALONE);
    }
    close_pair(p);
}

static void check_convolution(int channels, int taps, int dilation, gs_activation activation) {
    pair *p = new_pair();
    gs_step step = {GS_OP_CONVOLUTION, .in = {new_view(p, channels)}, .args.convolution = {activation, dilation}};
    if (activation != GS_IDENTITY) step.weights[GS_TAP_BIASES] = random_vector(channels);
    step.out = new_view(p, channels);
    step.weights[GS_TAPS] = (gs_weight){GS_F32, 1, channels, taps, (const uint8_t *)random_floats(channels * taps)};
    check_recurrent_step(p, step, (taps - 1) * dilation * channels);
}

/* The first head forgets at once, and the others slowly. */
static void check_heads(gs_op op, gs_recurrent_heads args) {
    const int heads = args.value_heads, width = heads * args.value_size;
    pair *p = new_pair();
    gs_step step = {op, .args.recurrent = args};
    step.in[0] = new_view(p, 2 * args.key_heads * args.key_size + width);
    step.in[1] = new_view(p, op == GS_OP_DELTA_NET ? 2 * heads : heads);
    step.out = new_view(p, width);
    float *rates = GS_NEW(&arena, float, heads);
    for (int i = 0; i < heads; i++) rates[i] = i || heads == 1 ? -0.1f * (1 + random_real()) : -120;
    step.weights[GS_DECAY_RATES] = gs_computed_vector(rates, heads);
    step.weights[GS_TIME_BIASES] = random_vector(heads);
    if (op == GS_OP_SELECTIVE_SCAN) step.weights[GS_SKIPS] = random_vector(heads);
    check_recurrent_step(p, step, heads * gs_head_state_floats(&args));
}

static void check_recurrent_steps(void) {
    check_convolution(531, 4, 1, GS_SILU);
    check_convolution(35, 4, 3, GS_SILU);
    check_convolution(7, 1, 1, GS_SILU);
    check_convolution(40, GS_MAX_TAPS, 1, GS_IDENTITY);
    check_heads(GS_OP_SELECTIVE_SCAN, (gs_recurrent_heads){1, 2, 128, 80, true});
    check_heads(GS_OP_SELECTIVE_SCAN, (gs_recurrent_heads){2, 6, 131, 5, true});
    check_heads(GS_OP_DELTA_NET, (gs_recurrent_heads){1, 2, 128, 128});
    check_heads(GS_OP_DELTA_NET, (gs_recurrent_heads){2, 6, 13, 37});
    check_heads(GS_OP_DELTA_NET, (gs_recurrent_heads){3, 6, 16, 5, .is_grouped = true});
    check_heads(GS_OP_DELTA_NET, (gs_recurrent_heads){1, 1, GS_MAX_HEAD_SIZE, 6});
}

static void check_row_steps(gs_type type, int tokens) {
    const int width = gs_is_float(type) ? 77 : 256;
    batch = (gs_batch){.count = tokens};
    for (int t = 0; t < tokens; t++) {
        batch.rows[t].token = random_below(10);
        batch.rows[t].embedding = random_below(4) ? NULL : random_floats(2 * width);
        batch.rows[t].position[0] = batch.rows[t].index = random_below(10);
        if (random_below(2) || t == tokens - 1) batch.selected[batch.selected_count++] = t;
    }
    pair *p = new_pair();
    const gs_weight table = random_stack(type, 1, 10, width, false);
    const gs_view in = new_view(p, width), out = new_view(p, width), kept = new_view(p, width);
    add_step(p, (gs_step){GS_OP_GATHER, .out = in, .weights = {table}, .args.gather.table_scale = 3, .scale = 0.5f,
                          .takes_embeddings = true});
    add_step(p, (gs_step){GS_OP_GATHER, .out = in, .weights = {table}, .args.gather = {true, 1}, .accumulates = true});
    add_step(p, (gs_step){GS_OP_NORM, .in = {in}, .out = out, .weights = {random_vector(width)}, .args.norm = {0.01f}});
    gs_step centered = {GS_OP_NORM, .in = {in}, .out = out, .args.norm.centers = true, .scale = 2, .accumulates = true};
    centered.weights[GS_GAIN] = random_vector(width);
    centered.weights[GS_SHIFT] = random_vector(width);
    add_step(p, centered);
    const gs_view part = new_view(p, width);
    add_step(p, (gs_step){GS_OP_GATHER, .out = part, .args.gather.embedding_part = 1, .takes_embeddings = true});
    add_step(p,
             (gs_step){GS_OP_GATHER, .out = part, .weights = {table}, .args.gather = {true, 1}, .accumulates = true});
    add_step(p, (gs_step){GS_OP_GATHER, .out = kept, .weights = {table}, .args.gather.table_scale = 1});
    add_step(p, (gs_step){GS_OP_SELECT, .in = {kept}, .out = kept, .selected = true});
    open_pair(p);
    run_both(p);
    judge(p, "gather and norm", out, tokens, 1e-6);
    judge(p, "gather without a table", part, tokens, 1e-6);
    judge(p, "select", kept, batch.selected_count, 1e-6);
    close_pair(p);
    free_matrices(&(gs_step){.weights = {table}});
}

static void check_multiplying(void) {
    enum { GROUP = 13, WIDTH = 3 * GROUP };
    batch = (gs_batch){.count = 7};
    pair *p = new_pair();
    const gs_view in = new_view(p, WIDTH), factors = new_view(p, WIDTH), out = new_view(p, WIDTH),
                  normed = new_view(p, WIDTH);
    add_step(p, (gs_step){GS_OP_MULTIPLY, .in = {in, factors}, .out = out, .args.product = {GS_GELU}});
    add_step(p, (gs_step){GS_OP_MULTIPLY, .in = {in, gs_columns(factors, 2, 1)}, .out = out,
                          .args.product = {GS_SIGMOID}, .scale = 2, .accumulates = true});
    add_step(p, (gs_step){GS_OP_MULTIPLY, .in = {out}, .out = out, .scale = 0.3f});
    add_step(p, (gs_step){GS_OP_NORM, .in = {in}, .out = normed, .args.norm = {0.01f, .group = GROUP}});
    add_step(p, (gs_step){GS_OP_NORM, .in = {factors}, .out = normed, .weights = {random_vector(GROUP)},
                          .args.norm.group = GROUP, .accumulates = true});
    add_step(p, (gs_step){GS_OP_NORM, .in = {out}, .out = normed, .weights = {random_vector(WIDTH)},
                          .args.norm.group = GROUP, .accumulates = true});
    open_pair(p);
    run_both(p);
    judge(p, "multiply", out, batch.count, 1e-6);
    judge(p, "norms of groups", normed, batch.count, 1e-6);
    close_pair(p);
}

static void check_joining(void) {
    enum { HEADS = 3, STEP = 140 };
    batch = (gs_batch){.count = 5};
    pair *p = new_pair();
    const gs_view first = new_view(p, HEADS * STEP), second = new_view(p, 4);
    const gs_view both = new_view(p, HEADS * (131 + 4)), alone = new_view(p, HEADS * 2);
    add_step(p, (gs_step){GS_OP_JOIN, .in = {first, second}, .out = both, .args.join = {131, STEP, 4, 0}});
    add_step(p, (gs_step){GS_OP_JOIN, .in = {first}, .out = alone, .args.join = {2, STEP}});
    open_pair(p);
    run_both(p);
    judge(p, "join", both, batch.count, 0);
    judge(p, "join of one input", alone, batch.count, 0);
    close_pair(p);
}

static void check_clamping(void) {
    enum { WIDTH = 45 };
    batch = (gs_batch){.count = 7};
    pair *p = new_pair();
    const gs_view in = new_view(p, WIDTH), out = new_view(p, WIDTH);
    add_step(p, (gs_step){GS_OP_CLAMP, .in = {in}, .out = out, .weights = {random_vector(WIDTH), random_vector(WIDTH)},
                          .args.clamp = {-INFINITY, 0.3f}});
    const gs_view part = gs_columns(out, 3, 21);
    add_step(p, (gs_step){GS_OP_CLAMP, .in = {part}, .out = part, .args.clamp = {-0.1f, 0.2f}});
    open_pair(p);
    run_both(p);
    judge(p, "clamp", out, batch.count, 1e-6);
    close_pair(p);
}

/* Every variant of every build must print the same one. The values run from subnormal to large, with runs of zeros. */
static uint32_t digest_of_quantizers(void) {
    enum { COUNT = 256 * 37 };
    static float values[COUNT];
    static uint8_t bytes[sizeof values];
    for (int i = 0; i < COUNT; i++) {
        const uint32_t exponent = i < COUNT / 2 ? 120 : gs_mix64(i / 128) % 135, noise = (uint32_t)gs_mix64(i);
        values[i] = gs_float_from_bits(i / 48 % 9 ? (noise & 0x81ffffff) + (exponent << 23) : noise & 0x80000000);
    }
    uint64_t digest = 0;
    for (int t = 0; t < GS_COUNT(TYPES); t++) {
        if (gs_is_ternary(TYPES[t])) continue;
        failures += !gs_quantize(GS_F32, values, COUNT, TYPES[t], bytes);
        for (size_t i = 0; i < gs_bytes_of(TYPES[t], COUNT); i++) digest = gs_mix64(digest + bytes[i]);
    }
    return (uint32_t)digest;
}

static const gs_device *find_device(const char *name) {
    const gs_devices *devices = gs_find_devices();
    for (int i = 0; i < devices->count; i++)
        if (!strcmp(name, devices->all[i].name)) return &devices->all[i];
    printf("there is no device %s. %s\n", name, devices->faults);
    exit(EXIT_FAILURE);
}

static void check_adapters(void) {
    static const int TOKENS[] = {1, 4, 5, 9};
    has_adapters = true;
    for (int t = 0; t < GS_COUNT(TOKENS); t++) {
        batch.count = TOKENS[t];
        check_product(GS_OP_MATMUL, (gs_type[]){GS_Q4_K, GS_Q4_K, GS_Q6_K}, 3, 13, 256, false);
        check_product(GS_OP_MATMUL, (gs_type[]){GS_F16, GS_F32}, 2, 7, 21, false);
        check_product(GS_OP_MATMUL, (gs_type[]){GS_Q8_0}, 1, 150, 32, false);
        check_product(GS_OP_GATED, (gs_type[]){GS_Q5_0, GS_Q8_0}, 2, 37, 64, false);
        check_head_products(GS_Q5_0, TOKENS[t], 3, 9, 32);
        check_experts(GS_F32, 3 * TOKENS[t], 4, 2, t % 2, t < 2 ? IS_FUSED | HAS_BIASES : 0);
        check_experts(GS_F16, TOKENS[t], 3, 2, false, t % 2 ? HAS_NO_GATE : IS_FUSED);
        check_row_steps(t % 2 ? GS_F16 : GS_Q4_K, TOKENS[t]);
    }
    batch.count = 71; /* in slices */
    check_product(GS_OP_MATMUL, (gs_type[]){GS_Q4_0, GS_F16}, 2, 7, 288, false);
    has_adapters = false;
}

int main(int argc, char **argv) {
    if (argc > 1) device = find_device(argv[1]);
    check_products();
    check_attentions();
    check_recurrent_steps();
    check_image_attention(GS_MASK_WHOLE_IMAGE);
    check_image_attention(GS_MASK_IMAGE_WINDOW);
    check_image_attention(GS_MASK_CAUSAL_OUTSIDE_IMAGES);
    check_experts(GS_F16, 1, 5, 2, true, HAS_BIASES);
    check_experts(GS_F32, 70, 9, 9, false, 0);
    check_experts(GS_F32, 9, 4, 2, false, IS_FUSED | HAS_BIASES);
    check_experts(GS_BF16, 4, 300, 7, true, IS_FUSED);
    check_experts(GS_F16, 260, 6, 3, false, 0); /* about as many tokens each as a bundle may have */
    check_experts(GS_Q4_K, 1, 3, 1, false, 0);
    check_experts(GS_Q6_K, 3, 4, 3, false, IS_FUSED);
    check_experts(GS_Q8_0, 17, 3, 2, true, IS_FUSED);
    check_experts(GS_F16, 2, 6, 3, true, HAS_NO_GATE);
    check_experts(GS_F32, 30, 3, 2, false, HAS_NO_GATE);
    check_routing((gs_route_args){.is_unnormalized = true}, 140, 4);
    check_routing((gs_route_args){.is_sigmoid = true, .is_unnormalized = true}, 7, 3);
    check_routing((gs_route_args){.is_sigmoid = true, .groups = 8, .groups_used = 3}, 264, 8);
    check_multiplying();
    check_joining();
    check_indexers();
    check_ngrams(GS_BF16, 13);
    check_ngrams(GS_Q5_0, 160);
    check_similarity();
    check_clamping();
    for (int i = 0; i < GS_COUNT(TYPES); i++) check_row_steps(TYPES[i], 1 + 3 * i);
    const unsigned digest = digest_of_quantizers();
    check_adapters();
    check_short_products();
    printf("%s: %d checks, %d failed, quantizers %08x\n", device ? device->name : gs_variant(), checks, failures,
           digest);
    return failures > 0;
}
