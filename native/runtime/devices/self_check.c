#include "runtime/devices/self_check.h"

#include "base/error.h"
#include "runtime/runner.h"

enum { WIDTH = 256, HEAD_SIZE = 64, HEADS = 2, Q_WIDTH = HEADS * HEAD_SIZE, PROMPT = 9 };
enum { INPUT, NORMED, QKV, ATTENDED, OUTPUT, BUFFERS };
enum { STEPS = 5 };

/* Of a result's largest value. The CPU rounds activations to 8 bits, which puts it up to 2% from exact arithmetic. */
#define TOLERANCE 0.05f

typedef struct {
    gs_step steps[STEPS];
    gs_buffer buffers[BUFFERS];
    gs_state cache, *states[1];
    gs_plan plan;
    bool on_device[STEPS];
    gs_placed placed;
    gs_device_arena weights;
    gs_runner cpu, device;
    gs_batch batch;
    float values[WIDTH * WIDTH], cpu_output[PROMPT * WIDTH], device_output[PROMPT * WIDTH];
    uint64_t draws;
} trial;

static void draw(trial *t, float *values, int count, float largest) {
    for (int i = 0; i < count; i++) values[i] = largest * ((float)(gs_mix64(++t->draws) % 2001) / 1000 - 1);
}

static bool draw_matrix(trial *t, gs_weight *weight, gs_type type, int columns, gs_arena *arena) {
    uint8_t *data = GS_NEW(arena, uint8_t, gs_bytes_of(type, WIDTH * columns));
    *weight = (gs_weight){type, 1, WIDTH, columns, data};
    draw(t, t->values, WIDTH * columns, 0.125f);
    return data && gs_quantize(GS_F32, t->values, WIDTH * columns, type, data);
}

/* A norm, a product, attention over a cache, and a gated product, with weights of three types. */
static bool make_plan(trial *t, gs_arena *arena) {
    gs_view views[BUFFERS];
    for (int i = 0; i < BUFFERS; i++) {
        const int width = t->buffers[i].width = i == ATTENDED ? Q_WIDTH : WIDTH;
        views[i] = (gs_view){i, 0, width, width};
    }
    const gs_view q = gs_columns(views[QKV], 0, Q_WIDTH), qk = gs_columns(views[QKV], 0, Q_WIDTH + HEAD_SIZE);
    const gs_view v = gs_columns(views[QKV], qk.width, HEAD_SIZE);
    t->cache = (gs_state){GS_FULL_CACHE, 1, {HEAD_SIZE, HEAD_SIZE}};
    t->states[0] = &t->cache;
    const gs_step steps[STEPS] = {
        {GS_OP_NORM, .in = {views[INPUT]}, .out = views[NORMED], .args.norm = {1e-5f}},
        {GS_OP_MATMUL, .in = {views[NORMED]}, .out = views[QKV]},
        {GS_OP_ROPE, .in = {qk, v}, .out = qk, .state = &t->cache, .args.rope = {HEADS, HEAD_SIZE}},
        {GS_OP_ATTENTION, .in = {q}, .out = views[ATTENDED], .state = &t->cache, .args.attention = {HEADS, 0.125f}},
        {GS_OP_GATED, .in = {views[ATTENDED]}, .out = views[OUTPUT], .args.product = {GS_SILU}},
    };
    for (int i = 0; i < STEPS; i++) {
        t->steps[i] = steps[i];
        t->steps[i].scale = 1;
        t->on_device[i] = true;
    }
    t->plan = (gs_plan){t->steps, t->buffers, t->states, STEPS, BUFFERS, 1, .output = OUTPUT};
    t->placed = (gs_placed){.is_demanded = true, .on_device = t->on_device};
    gs_weight *product = t->steps[1].weights, *gated = t->steps[STEPS - 1].weights;
    return draw_matrix(t, product, GS_Q4_K, WIDTH, arena) && draw_matrix(t, &gated[GS_GATE], GS_Q8_0, Q_WIDTH, arena) &&
           draw_matrix(t, &gated[GS_UP], GS_F16, Q_WIDTH, arena);
}

static bool compare(trial *t, const gs_step *step) {
    const int buffer = step->out.buffer;
    if (!gs_runner_fetch(&t->device, buffer)) return false;
    const float *want = t->cpu.cpu.frame.buffers[buffer], *got = t->device.cpu.frame.buffers[buffer];
    float largest = 0, error = 0;
    for (int i = 0; i < t->batch.count * step->out.stride; i++) {
        largest = fmaxf(largest, fabsf(want[i]));
        error = fmaxf(error, isfinite(got[i]) ? fabsf(got[i] - want[i]) : INFINITY);
    }
    const gs_device *device = t->weights.device;
    return error <= TOLERANCE * largest ||
           gs_fail("%s (%s) failed its self-check: the %s step on %d token%s is %.2g%% off the CPU's result. Update "
                   "its driver, or build ggsmith again for it.",
                   device->name, device->facts.description, gs_op_name(step->op), t->batch.count,
                   t->batch.count == 1 ? "" : "s", 100 * error / largest);
}

static bool run_pass(trial *t, int first, int count) {
    t->batch.count = count;
    for (int i = 0; i < count; i++) t->batch.rows[i] = (gs_row){.index = first + i};
    float *input = t->cpu.cpu.frame.buffers[INPUT];
    draw(t, input, count * WIDTH, 3);
    memcpy(t->device.cpu.frame.buffers[INPUT], input, count * WIDTH * sizeof *input);
    if (!gs_runner_run(&t->cpu, &t->batch, 1, t->cpu_output) ||
        !gs_runner_run(&t->device, &t->batch, 1, t->device_output))
        return false;
    for (int i = 0; i < STEPS; i++)
        if (!compare(t, &t->steps[i])) return false;
    return true;
}

/* A prompt and a single token go through different kernels. */
static bool run_trial(trial *t, const gs_device *device, gs_team *team, gs_arena *arena) {
    const gs_extent extent = {1, PROMPT + 1, PROMPT, {{GS_F16, GS_F16}}};
    return make_plan(t, arena) && gs_device_open(&t->weights, device) &&
           gs_upload_plan(&t->plan, &t->placed, &t->weights, arena) &&
           gs_runner_open(&t->cpu, &t->plan, NULL, team, extent, NULL) &&
           gs_runner_open(&t->device, &t->plan, &t->placed, team, extent, NULL) && run_pass(t, 0, PROMPT) &&
           run_pass(t, PROMPT, 1);
}

bool gs_check_device(const gs_device *device) {
    gs_arena arena = {0};
    trial *t = GS_NEW(&arena, trial, 1);
    if (!t) return false;
    gs_team *team = gs_team_create(1);
    const bool passed = team && run_trial(t, device, team, &arena);
    gs_runner_close(&t->device);
    gs_runner_close(&t->cpu);
    gs_device_close(&t->weights);
    gs_team_free(team);
    gs_arena_free(&arena);
    return passed;
}
