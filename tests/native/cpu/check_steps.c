/* check-steps [DEVICE]: holds the chosen variant's kernels, or a device's, to the plain reference, at awkward sizes and
 * thread counts. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "ggsmith.h"
#include "plan/reference.h"
#include "runtime/runner.h"

enum { IN, OUT, THIRD, ROUTES, UNUSED_OUTPUT, SEQUENCES = 3, LENGTH = 300 };

static gs_arena arena;
static gs_batch batch;
static int checks, failures;
static const gs_device *device;
static gs_cache_shape cache = {LENGTH};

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

/* The back end and the reference, on the same plan and the same random buffers. */
typedef struct {
    gs_runner runner;
    gs_placed placed;
    gs_device_arena weights;
    gs_reference reference;
} pair;

static void fill(pair *p, int buffer) {
    size_t count = (size_t)batch.count * p->reference.plan->widths[buffer];
    for (size_t i = 0; i < count; i++)
        p->runner.cpu.frame.buffers[buffer][i] = p->reference.buffers[buffer][i] = random_real();
}

static void open_pair(pair *p, gs_plan *plan) {
    plan->output = UNUSED_OUTPUT;
    *p = (pair){.placed = {.is_demanded = true, .on_device = GS_NEW(&arena, bool, plan->step_count)}};
    memset(p->placed.on_device, true, plan->step_count);
    require(!device || (gs_device_open(&p->weights, device) && gs_upload_plan(plan, &p->placed, &p->weights, &arena)));
    gs_team *team = gs_team_create(1 + random_below(6));
    require(team &&
            gs_runner_open(&p->runner, plan, &p->placed, team, (gs_extent){SEQUENCES, cache, GS_MAX_BATCH}, NULL));
    const gs_attention *a = &plan->attention;
    p->reference =
        (gs_reference){plan, .shape = cache,
                       .cache = GS_NEW(&arena, float, SEQUENCES * LENGTH * 2 * a->layers * a->kv_heads * a->head_size)};
    for (int buffer = 0; buffer < UNUSED_OUTPUT; buffer++) {
        p->reference.buffers[buffer] = GS_NEW(&arena, float, GS_MAX_BATCH * plan->widths[buffer]);
        fill(p, buffer);
    }
}

static void close_pair(pair *p) {
    gs_team_free(p->runner.cpu.team);
    gs_runner_close(&p->runner);
    gs_device_close(&p->weights);
    gs_arena_free(&arena);
}

/* The tolerance is a share of the largest expected value. */
static void judge(pair *p, const char *what, int buffer, double tolerance) {
    const gs_plan *plan = p->reference.plan;
    const float *got = p->runner.cpu.frame.buffers[buffer], *want = p->reference.buffers[buffer];
    require(gs_runner_fetch(&p->runner, buffer, batch.count));
    double largest = 0, error = 0;
    for (int i = 0; i < batch.count * plan->widths[buffer]; i++) {
        largest = fmax(largest, fabsf(want[i]));
        error = fmax(error, isnan(got[i] - want[i]) ? INFINITY : fabsf(got[i] - want[i]));
    }
    checks++;
    if (largest > 0 && error <= tolerance * largest) return;
    printf("%s, %d tokens, widths %d and %d: error %g of %g\n", what, batch.count, plan->widths[IN], plan->widths[OUT],
           error, largest);
    failures++;
}

static void compare(pair *p, const char *what, int buffer, double tolerance) {
    const gs_plan *plan = p->reference.plan;
    require(gs_runner_run(&p->runner, &batch, 1, NULL));
    for (int i = 0; i < plan->step_count; i++) gs_reference_step(&p->reference, &plan->steps[i], &batch);
    judge(p, what, buffer, tolerance);
}

/* Extreme weights have their highest or lowest code nearly everywhere, which is where int16 sums could overflow. */
static gs_matrix random_matrix(gs_type type, int rows, int columns, bool extreme) {
    const size_t count = (size_t)rows * columns;
    float *values = random_floats(count);
    for (size_t i = 0; extreme && i < count; i++)
        values[i] = (i % 16 && i / columns % 2 ? 1.f : -1.f) * (i / columns % 4 < 2 ? 1 : -1);
    uint8_t *data = malloc(gs_bytes_of(type, count)); /* exactly sized, so that a sanitizer sees any read past it */
    require(gs_quantize(GS_F32, values, count, type, data));
    for (size_t i = 0; extreme && type == GS_Q8_0 && i < count / 32; i += 3)
        memset(((gs_q8_0 *)data)[i].codes, -128, 32);
    return (gs_matrix){type, rows, columns, data, random_below(2) ? random_floats(rows) : NULL};
}

/* The reference gets values that int8 holds exactly. Kernels that quantize get them off by under half a step, and
 * must round back to them. */
static void fill_with_steps(pair *p, bool quantizes, bool extreme) {
    const int columns = p->reference.plan->widths[IN];
    for (int t = 0; t < batch.count; t++)
        for (int first = 0; first < columns; first += 32) {
            const float step = (1.5f + random_real()) / 127;
            const int peak = (int)random_below(32);
            for (int i = 0; i < GS_MIN(32, columns - first); i++) {
                const float code = extreme || i == peak ? (t % 2 ? -127 : 127) : (float)random_below(253) - 126;
                const float noise = quantizes && fabsf(code) < 127 ? 0.45f * random_real() : 0;
                p->reference.buffers[IN][t * columns + first + i] = code * step;
                p->runner.cpu.frame.buffers[IN][t * columns + first + i] = (code + noise) * step;
            }
        }
}

/* On the CPU, with quantized weights, a token's result has the same bits in any batch. */
static void compare_with_one_token(pair *p, const char *what) {
    const size_t bytes = p->reference.plan->widths[OUT] * sizeof(float);
    const float *out = p->runner.cpu.frame.buffers[OUT], *together = memcpy(GS_NEW(&arena, char, bytes), out, bytes);
    gs_batch *alone = GS_NEW(&arena, gs_batch, 1);
    alone->count = 1;
    require(gs_runner_run(&p->runner, alone, 1, NULL));
    if (!memcmp(together, out, bytes) || getenv("CHECK_STEPS_FAST_MATH")) return;
    printf("%s, width %d: a token alone differs from one of %d\n", what, p->reference.plan->widths[IN], batch.count);
    failures++;
}

static void check_product(gs_step_kind kind, const gs_type *types, int count, int rows, int columns, bool extreme) {
    gs_step step = {kind, IN, OUT, .part_count = count, .accumulates = kind == GS_STEP_MATMUL && random_below(2)};
    static const gs_activation OF_MATMUL[] = {GS_IDENTITY,   GS_IDENTITY,   GS_GELU,
                                              GS_EXACT_GELU, GS_QUICK_GELU, GS_SOFT_CAP};
    if (kind == GS_STEP_GATED) step.activation = random_below(2) ? GS_SILU : GS_GELU;
    else if (!step.accumulates && !extreme) step.activation = OF_MATMUL[random_below(GS_COUNT(OF_MATMUL))];
    step.scale = 30;
    step.column = kind == GS_STEP_MATMUL ? random_below(3) : 0;
    gs_plan plan = {&step, 1, {[IN] = columns, [OUT] = step.column}};
    bool quantizes = true;
    for (int i = 0; i < count; i++) {
        step.parts[i] = random_matrix(types[i], kind == GS_STEP_GATED ? rows : rows + 5 * i, columns, extreme);
        if (!i || kind == GS_STEP_MATMUL) plan.widths[OUT] += step.parts[i].rows;
        quantizes &= !gs_is_float(types[i]);
    }
    char what[64];
    snprintf(what, sizeof what, "%s of type %d",
             kind == GS_STEP_GATED ? "gated"
             : extreme             ? "extreme matmul"
                                   : "matmul",
             *types);
    pair p;
    open_pair(&p, &plan);
    fill_with_steps(&p, quantizes, extreme);
    compare(&p, what, OUT, 2e-5);
    if (!device && quantizes && !step.accumulates && batch.count > 1) compare_with_one_token(&p, what);
    close_pair(&p);
    for (int i = 0; i < count; i++) free((void *)step.parts[i].data);
}

#define LISTED(type) type,
static const gs_type TYPES[] = {GS_EACH_FLOAT_TYPE(LISTED) GS_EACH_QUANTIZED_TYPE(LISTED)};

static void check_products(void) {
    static const int TOKENS[] = {1, 2, 3, 5, 8, 23}, ROWS[] = {7, 16, 61};
    for (int t = 0; t < GS_COUNT(TOKENS); t++)
        for (int i = 0; i < GS_COUNT(TYPES); i++) {
            batch.count = TOKENS[t];
            const int block = gs_layout_of(TYPES[i]).values;
            for (int r = 0; r < GS_COUNT(ROWS); r++)
                check_product(GS_STEP_MATMUL, &TYPES[i], 1, ROWS[r], block * (1 + random_below(600 / block)), false);
            /* Enough rows for whole panels. They are short, and only for few tokens, since the reference is slow. */
            if (t % 3 == 0) check_product(GS_STEP_MATMUL, &TYPES[i], 1, 531, GS_MAX(block, 96), false);
            check_product(GS_STEP_MATMUL, &TYPES[i], 1, 20, 512, true);
            const gs_type mixed[] = {TYPES[i], TYPES[t % 2 ? i : (int)random_below(GS_COUNT(TYPES))],
                                     TYPES[random_below(GS_COUNT(TYPES))]};
            check_product(GS_STEP_MATMUL, mixed, 3, 13, 512, false);
            check_product(GS_STEP_GATED, mixed, 2, 37, 256, false);
        }
    batch.count = GS_MAX_BATCH;
    check_product(GS_STEP_GATED, (gs_type[]){GS_Q4_K, GS_Q8_0}, 2, 9, 256, false);
}

/* With a quantized type, the second product rounds what the first gave to 8 bits, which the reference does not. */
static void check_experts(gs_type type, int tokens, int experts, int used) {
    const int width = gs_is_float(type) ? 45 : 256, hidden = gs_is_float(type) ? 19 : 256;
    batch.count = tokens;
    gs_step steps[] = {
        {GS_STEP_ROUTE, THIRD, .out = ROUTES},
        {GS_STEP_EXPERTS, IN, OUT, .accumulates = true, .part_count = 3, .activation = GS_SILU, .routes = ROUTES},
    };
    for (int i = 0; i < 3; i++) {
        const int rows = i < 2 ? hidden : width;
        steps[1].parts[i] = random_matrix(type, experts * rows, i < 2 ? width : hidden, false);
        steps[1].parts[i].rows = rows;
        steps[1].parts[i].bias = NULL;
    }
    gs_plan plan = {
        steps, GS_COUNT(steps), {width, width, experts, 2 * used}, .experts = experts, .experts_used = used};
    pair p;
    open_pair(&p, &plan);
    fill_with_steps(&p, !gs_is_float(type), false);
    compare(&p, "experts", OUT, gs_is_float(type) ? 2e-5 : 2.0 / 127);
    close_pair(&p);
    for (int i = 0; i < 3; i++) free((void *)steps[1].parts[i].data);
}

/* A key that differs in its last bit may round to another value in the cache. So RoPE is judged by itself, and
 * the reference then caches the kernel's keys, unturned. */
static void compare_attention(pair *p, gs_plan *plan) {
    require(gs_runner_run(&p->runner, &batch, 1, NULL));
    for (int i = 0; i < 2; i++) gs_reference_step(&p->reference, &plan->steps[i], &batch);
    judge(p, "RoPE", IN, 1e-6);
    memcpy(p->reference.buffers[IN], p->runner.cpu.frame.buffers[IN], sizeof(float) * batch.count * plan->widths[IN]);
    for (int i = 0; i < batch.count * plan->widths[THIRD]; i++) p->reference.buffers[THIRD][i] = i % 2 ? 0 : 1;
    gs_reference_step(&p->reference, &(gs_step){GS_STEP_ROPE, THIRD, IN, .layer = 1}, &batch);
    gs_reference_step(&p->reference, &plan->steps[2], &batch);
    judge(p, "attention", OUT, 2e-5);
}

static void check_attention(gs_attention a, int window, bool norms_heads, gs_type keys, gs_type values) {
    cache = (gs_cache_shape){LENGTH, {keys, values}};
    const float *q_gain = norms_heads ? random_floats(a.head_size) : NULL,
                *k_gain = q_gain ? random_floats(a.head_size) : NULL;
    uint8_t *axes = GS_NEW(&arena, uint8_t, a.rope_pairs);
    for (int i = 0; i < a.rope_pairs; i++) axes[i] = random_below(GS_POSITION_AXES);
    gs_step steps[] = {
        {GS_STEP_ANGLES, .out = THIRD, .frequencies = {random_floats(a.rope_pairs), random_floats(a.rope_pairs)},
         .axes = axes, .magnitude = 1.25f},
        {GS_STEP_ROPE, THIRD, IN, .epsilon = 0.01f, .layer = 1, .q_gain = q_gain, .k_gain = k_gain},
        {GS_STEP_ATTENTION, IN, OUT, .layer = 1, .window = window},
    };
    gs_plan plan = {steps,
                    GS_COUNT(steps),
                    {(a.heads + 2 * a.kv_heads) * a.head_size, a.heads * a.head_size, 2 * a.rope_pairs},
                    .attention = a};
    pair p;
    open_pair(&p, &plan);
    static const int COUNTS[] = {1, 70, 3, 1, 130, 40, 2};
    int used[SEQUENCES] = {0};
    for (int i = 0; i < GS_COUNT(COUNTS); i++) {
        batch.count = COUNTS[i];
        for (int t = 0; t < batch.count; t++) { /* mostly sequence 1, with the others in between */
            const int sequence = batch.count > 100 || random_below(6) ? 1 : (int)random_below(SEQUENCES);
            batch.rows[t] =
                (gs_row){0, sequence, used[sequence]++, {random_below(99999), random_below(50), t}, random_below(2)};
        }
        fill(&p, IN);
        compare_attention(&p, &plan);
    }
    close_pair(&p);
}

/* Patches see later ones too: those of their window, or all. */
static void check_picture(gs_sight sight) {
    enum { WINDOW = 20, HEADS = 3, HEAD_SIZE = 24 };
    cache = (gs_cache_shape){LENGTH, {GS_F32, GS_F32}};
    batch = (gs_batch){.count = 150};
    for (int t = 0; t < batch.count; t++) {
        const int first = t - t % WINDOW;
        batch.rows[t] =
            (gs_row){.index = t, .groups = {{0, batch.count}, {first, GS_MIN(first + WINDOW, batch.count)}}};
    }
    gs_step steps[] = {{GS_STEP_ROPE, THIRD, .out = IN}, {GS_STEP_ATTENTION, IN, OUT, .sight = sight}};
    gs_plan plan = {steps,
                    GS_COUNT(steps),
                    {3 * HEADS * HEAD_SIZE, HEADS * HEAD_SIZE},
                    .attention = {1, HEADS, HEADS, HEAD_SIZE, .scale = 0.5f}};
    pair p;
    open_pair(&p, &plan);
    compare(&p, "attention in a picture", OUT, 2e-5);
    close_pair(&p);
}

static void check_row_steps(gs_type type, int tokens) {
    const int width = gs_is_float(type) ? 77 : 256;
    batch = (gs_batch){.count = tokens};
    for (int t = 0; t < tokens; t++) {
        batch.rows[t].token = random_below(10);
        batch.rows[t].embedding = random_below(4) ? NULL : random_floats(width);
        batch.rows[t].position[0] = batch.rows[t].index = random_below(10);
        if (random_below(2)) batch.selected[batch.selected_count++] = t;
    }
    const gs_matrix table = random_matrix(type, 10, width, false);
    gs_step steps[] = {
        {GS_STEP_GATHER, .out = IN, .parts = {table}, .part_count = 1, .scale = 3},
        {GS_STEP_GATHER, .out = IN, .accumulates = true, .parts = {table}, .part_count = 1, .scale = 1,
         .by_position = true},
        {GS_STEP_NORM, IN, OUT, .gain = random_floats(width), .epsilon = 0.01f},
        {GS_STEP_NORM, IN, OUT, .accumulates = true, .gain = random_floats(width), .shift = random_floats(width),
         .centers = true},
        {GS_STEP_SELECT, .out = OUT, .selected = true},
    };
    gs_plan plan = {steps, GS_COUNT(steps), {width, width}};
    pair p;
    open_pair(&p, &plan);
    compare(&p, "gather, norm and select", OUT, 1e-6);
    close_pair(&p);
    free((void *)table.data);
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
        failures += !gs_quantize(GS_F32, values, COUNT, TYPES[t], bytes);
        for (size_t i = 0; i < gs_bytes_of(TYPES[t], COUNT); i++) digest = gs_mix64(digest + bytes[i]);
    }
    return (uint32_t)digest;
}

int main(int argc, char **argv) {
    for (int i = 0; argc > 1 && i < gs_find_devices()->count; i++)
        if (!strcmp(argv[1], gs_find_devices()->all[i].name)) device = &gs_find_devices()->all[i];
    if (argc > 1 && !device) return printf("there is no device %s. %s\n", argv[1], gs_find_devices()->faults) > 0;
    check_products();
    check_attention((gs_attention){2, 4, 4, 64, 32, 0.5f}, 0, false, GS_F16, GS_F16);
    check_attention((gs_attention){2, 9, 3, 22, 7, 2.0f, .pairs_apart = true}, 37, false, GS_F16, GS_Q8_0);
    check_attention((gs_attention){3, 40, 1, 2, 1, 9.0f}, 1, false, GS_Q8_0, GS_F16);
    check_attention((gs_attention){2, 2, 1, 152, 76, 0.1f, .pairs_apart = true}, 100, true, GS_Q8_0, GS_Q8_0);
    check_attention((gs_attention){2, 1, 1, GS_MAX_HEAD_SIZE, 3, 0.05f}, 20, true, GS_F16, GS_F32);
    check_picture(GS_SEES_PICTURE);
    check_picture(GS_SEES_WINDOW);
    check_experts(GS_F16, 1, 5, 2);
    check_experts(GS_F32, 70, 9, 9);
    check_experts(GS_BF16, 4, 300, 7);
    check_experts(GS_Q4_K, 1, 3, 1);
    check_experts(GS_Q8_0, 17, 3, 2);
    for (int i = 0; i < GS_COUNT(TYPES); i++) check_row_steps(TYPES[i], 1 + 3 * i);
    const unsigned digest = digest_of_quantizers();
    printf("%s: %d checks, %d failed, quantizers %08x\n", device ? device->name : gs_variant(), checks, failures,
           digest);
    return failures > 0;
}
