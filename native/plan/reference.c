#include "plan/reference.h"

#include <math.h>
#include <stdlib.h>

#include "plan/ngrams.h"
#include "plan/product.h"

/* One row of one step. */
typedef struct {
    const gs_reference *memory;
    const gs_step *step;
    const gs_batch *batch;
    int number;
    const gs_row *row;
    float *in[GS_MAX_INPUTS], *out;
} task;

static void put(const task *t, int column, double value) {
    t->out[column] = (t->step->accumulates ? t->out[column] : 0) + t->step->scale * value;
}

/* What a low-rank term adds to one weight. */
static double low_rank_at(const gs_low_rank *term, int columns, size_t row, int column) {
    double sum = 0;
    for (size_t k = 0; k < (size_t)term->rank; k++) {
        float a, b;
        gs_dequantize(term->type, term->a + gs_bytes_of(term->type, k * columns + column), 1, &a);
        gs_dequantize(term->type, term->b + gs_bytes_of(term->type, k * term->b_stride + row), 1, &b);
        sum += (double)b * term->scales[k] * a;
    }
    return sum;
}

static void run_gather(const task *t) {
    const gs_weight *table = &t->step->weights[GS_TABLE];
    const gs_gather_args *args = &t->step->args.gather;
    const float *embedding = gs_embedding_for(t->step, t->row);
    float *values = calloc(t->step->out.width, sizeof *values);
    const int row = args->by_position ? t->row->position[0] : t->row->token;
    if (table->rows) gs_dequantize(table->type, gs_weight_row(table, row), table->columns, values);
    for (int i = 0; i < t->step->out.width; i++) {
        const double value = values[i] + low_rank_at(&table->low_rank, table->columns, row, i);
        put(t, i, embedding ? embedding[i] : value * args->table_scale);
    }
    free(values);
}

static void run_ngrams(const task *t) {
    const gs_ngrams_args *args = &t->step->args.ngrams;
    const gs_weight *weights = t->step->weights, *table = &weights[GS_TABLE];
    int32_t tokens[GS_MAX_NGRAM] = {t->row->embedding ? args->image_token : t->row->token};
    for (int back = 1; back < args->longest; back++) {
        const bool is_cut_off = back > t->row->index || (back > 1 && tokens[back - 1] == args->end_token);
        const int32_t earlier = t->row->earlier_tokens[back - 1];
        tokens[back] = is_cut_off ? args->end_token : earlier == GS_IMAGE_TOKEN ? args->image_token : earlier;
    }
    for (int head = 0; head < t->step->out.width / table->columns; head++) {
        uint64_t hash = 0;
        for (int back = 0; back < 2 + head / args->heads_per_ngram; back++)
            hash ^= tokens[back] * gs_whole_number(&weights[GS_MULTIPLIERS], back);
        const int64_t size = gs_whole_number(&weights[GS_HEAD_SIZES], head);
        const size_t row = gs_whole_number(&weights[GS_HEAD_OFFSETS], head) + ((int64_t)hash % size + size) % size;
        gs_dequantize(table->type, gs_weight_row(table, row), table->columns, t->out + head * table->columns);
    }
}

static void run_angles(const task *t) {
    const float *frequencies = gs_floats_of(&t->step->weights[t->row->is_long ? GS_LONG_FREQUENCIES : GS_FREQUENCIES]);
    const float *axes = gs_floats_of(&t->step->weights[GS_AXES]);
    for (int i = 0; i < t->step->out.width / 2; i++) {
        const double angle = (double)t->row->position[(int)axes[i]] * frequencies[i];
        t->out[2 * i] = t->step->args.angles.magnitude * cos(angle);
        t->out[2 * i + 1] = t->step->args.angles.magnitude * sin(angle);
    }
}

static double root_mean_square(const float *values, int count, double mean, double epsilon) {
    double squares = 0;
    for (int i = 0; i < count; i++) squares += (values[i] - mean) * (values[i] - mean);
    return sqrt(squares / count + epsilon);
}

static void run_norm(const task *t) {
    const gs_norm_args *args = &t->step->args.norm;
    const int width = args->group ? args->group : t->step->out.width;
    for (int first = 0; first < t->step->out.width; first += width) {
        const float *in = t->in[0] + first;
        const float *gain = gs_floats_for_group(&t->step->weights[GS_GAIN], first);
        const float *shift = gs_floats_for_group(&t->step->weights[GS_SHIFT], first);
        double mean = 0;
        if (args->centers)
            for (int i = 0; i < width; i++) mean += (double)in[i] / width;
        const double size = root_mean_square(in, width, mean, args->epsilon);
        for (int i = 0; i < width; i++)
            put(t, first + i, (in[i] - mean) / size * (gain ? gain[i] : 1) + (shift ? shift[i] : 0));
    }
}

static double dot_of_floats(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

static void run_similarity(const task *t) {
    const int size = t->step->in[0].width / t->step->out.width;
    for (int head = 0; head < t->step->out.width; head++) {
        const double d = dot_of_floats(t->in[0] + head * size, t->in[1] + head * size, size) / sqrt(size);
        t->out[head] = ((d > 0) - (d < 0)) * sqrt(fmax(fabs(d), GS_LEAST_SIMILARITY));
    }
}

static void run_join(const task *t) {
    const gs_join_args *args = &t->step->args.join;
    const int size = args->first_size + args->second_size;
    for (int column = 0; column < t->step->out.width; column++) {
        const int head = column / size, i = column % size;
        t->out[column] = i < args->first_size ? t->in[0][head * args->first_step + i]
                                              : t->in[1][head * args->second_step + i - args->first_size];
    }
}

static void run_clamp(const task *t) {
    const float *offset = gs_floats_of(&t->step->weights[GS_CLAMP_OFFSET]);
    const float *gain = gs_floats_of(&t->step->weights[GS_CLAMP_GAIN]);
    const gs_clamp_args bounds = t->step->args.clamp;
    for (int i = 0; i < t->step->out.width; i++) {
        const double value = offset ? ((double)t->in[0][i] - offset[i]) * gain[i] : t->in[0][i];
        t->out[i] = value < bounds.lowest ? bounds.lowest : value > bounds.highest ? bounds.highest : value;
    }
}

static double dot(const gs_matrix *matrix, int row, const float *in) {
    double sum = matrix->bias ? matrix->bias[row] : 0;
    float weights[256];
    for (int at = 0, count = gs_layout_of(matrix->type).values; at < matrix->columns; at += count) {
        gs_dequantize(matrix->type, matrix->data + row * gs_row_bytes(matrix) + gs_bytes_of(matrix->type, at), count,
                      weights);
        for (int i = 0; i < count; i++)
            sum += (weights[i] + low_rank_at(&matrix->low_rank, matrix->columns, row, at + i)) * in[at + i];
    }
    return sum;
}

static double activated(const gs_product_args *args, double x) {
    switch (args->activation) {
    case GS_SILU: return x / (1 + exp(-x));
    case GS_GELU: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case GS_EXACT_GELU: return x / 2 * (1 + erf(x / sqrt(2)));
    case GS_QUICK_GELU: return x / (1 + exp(-1.702 * x));
    case GS_SOFT_CAP: return args->cap * tanh(x / args->cap);
    case GS_SIGMOID: return 1 / (1 + exp(-x));
    case GS_CLAMPED_SWIGLU: return fmin(x, args->cap) / (1 + exp(-1.702 * fmin(x, args->cap)));
    case GS_SQUARED_RELU: return x < 0 ? 0 : x * x;
    default: return x;
    }
}

static void run_multiply(const task *t) {
    const int width = t->step->in[1].width;
    for (int i = 0; i < t->step->out.width; i++)
        put(t, i, t->in[0][i] * (width ? activated(&t->step->args.product, t->in[1][i % width]) : 1));
}

static void run_matmul(const task *t) {
    int column = 0;
    for (int head = 0; head < t->step->weights->count; head++) {
        const gs_product product = gs_head_product(t->step, head);
        const float *in = t->in[0] + head * product.parts->columns;
        for (const gs_matrix *part = product.parts; part < product.parts + product.part_count; part++)
            for (int row = 0; row < part->rows; row++) put(t, column++, activated(&product.args, dot(part, row, in)));
    }
}

static double gated_value(const gs_step *step, int expert, int row, const float *in) {
    const gs_product product = gs_expert_up(step, expert);
    if (!product.is_gated) return activated(&product.args, dot(product.parts, row, in));
    const double cap = product.args.cap, up = dot(&product.parts[1], row, in);
    const bool is_clamped = product.args.activation == GS_CLAMPED_SWIGLU;
    return activated(&product.args, dot(&product.parts[0], row, in)) *
           (is_clamped ? fmax(fmin(up, cap), -cap) + 1 : up);
}

static void run_gated(const task *t) {
    for (int row = 0; row < t->step->out.width; row++) put(t, row, gated_value(t->step, 0, row, t->in[0]));
}

/* An earlier value wins a tie. */
static int rank_among(const double *values, int count, int own) {
    int rank = 0;
    for (int other = 0; other < count; other++)
        rank += values[other] > values[own] || (values[other] == values[own] && other < own);
    return rank;
}

static void exclude_groups(const gs_route_args *args, double *choices, int experts) {
    const int size = experts / args->groups;
    double sums[GS_MAX_EXPERTS] = {0};
    for (int expert = 0; expert < experts; expert++)
        if (rank_among(choices + expert / size * size, size, expert % size) < 2) sums[expert / size] += choices[expert];
    for (int expert = 0; expert < experts; expert++)
        if (rank_among(sums, args->groups, expert / size) >= args->groups_used) choices[expert] = -INFINITY;
}

static void run_route(const task *t) {
    const gs_route_args *args = &t->step->args.route;
    const float *biases = gs_floats_of(&t->step->weights[GS_CHOICE_BIASES]);
    const float *scales = gs_floats_of(&t->step->weights[GS_EXPERT_SCALES]);
    const int experts = t->step->in[0].width, used = t->step->out.width / 2;
    double scores[GS_MAX_EXPERTS], choices[GS_MAX_EXPERTS], all = 0, chosen = GS_ROUTE_EPSILON;
    for (int expert = 0; expert < experts; expert++) all += exp(t->in[0][expert]);
    for (int expert = 0; expert < experts; expert++) {
        scores[expert] = args->is_sigmoid ? 1 / (1 + exp(-t->in[0][expert])) : exp(t->in[0][expert]) / all;
        choices[expert] = scores[expert] + (biases ? biases[expert] : 0);
    }
    if (args->groups) exclude_groups(args, choices, experts);
    for (int expert = 0; expert < experts; expert++) {
        const int rank = rank_among(choices, experts, expert);
        if (rank >= used) continue;
        t->out[rank] = (float)expert;
        chosen += scores[expert];
    }
    for (int i = 0; i < used; i++) {
        const int expert = (int)t->out[i];
        t->out[used + i] = scores[expert] / (args->is_unnormalized ? 1 : chosen) * (scales ? scales[expert] : 1);
    }
}

static void run_experts(const task *t) {
    const float *routes = t->in[1];
    const int used = t->step->in[1].width / 2, width = t->step->out.width;
    const int hidden_width = t->step->weights[GS_DOWN].columns;
    float *hidden = malloc(hidden_width * sizeof *hidden);
    double *sums = calloc(width, sizeof *sums);
    for (int i = 0; i < used; i++) {
        const int expert = (int)routes[i];
        const gs_matrix down = gs_matrix_of(t->step, GS_DOWN, expert);
        for (int row = 0; row < hidden_width; row++) hidden[row] = gated_value(t->step, expert, row, t->in[0]);
        for (int row = 0; row < width; row++) sums[row] += routes[used + i] * dot(&down, row, hidden);
    }
    for (int row = 0; row < width; row++) put(t, row, sums[row]);
    free(sums);
    free(hidden);
}

/* Every token has a place of its own here, also in a ring. */
static float *cached(const task *t, int index, int side, int kv_head) {
    const gs_state *cache = t->step->state;
    const int *sizes = cache->head_sizes;
    const size_t slot = ((size_t)t->row->sequence * t->memory->length + index) * cache->kv_heads + kv_head;
    return t->memory->caches[cache->number] + slot * (sizes[GS_KEYS] + sizes[GS_VALUES]) + side * sizes[GS_KEYS];
}

static float rounded_to_q8_0(const float *head, int size, int i) {
    float largest = 0;
    for (int k = i / 32 * 32; k < GS_MIN(i / 32 * 32 + 32, size); k++) largest = fmaxf(largest, fabsf(head[k]));
    const float scale = gs_half_to_float(gs_half_from_float(largest / 127));
    return scale ? scale * fmaxf(fminf(rintf(head[i] / scale), 127), -127) : 0;
}

static void cache_heads(const task *t, int side, const float *heads) {
    const gs_type type = t->memory->types.of[side];
    const int size = t->step->state->head_sizes[side];
    for (int kv_head = 0; kv_head < t->step->state->kv_heads; kv_head++) {
        const float *head = heads + kv_head * size;
        float *to = cached(t, t->row->index, side, kv_head);
        for (int i = 0; i < size; i++) {
            if (type == GS_Q8_0) to[i] = rounded_to_q8_0(head, size, i);
            else if (type == GS_F16) to[i] = gs_half_to_float(gs_half_from_float(head[i]));
            else to[i] = head[i];
        }
    }
}

static void run_rope(const task *t) {
    const gs_rope_args *args = &t->step->args.rope;
    const float *turn = t->in[2];
    const int pairs = t->step->in[2].width / 2;
    const int before_keys = args->heads * (args->is_gated ? 2 : 1);
    for (int number = 0; number < t->step->out.width / args->head_size; number++) {
        if (args->is_gated && number < before_keys && number % 2) continue;
        float *head = t->out + number * args->head_size;
        const float *gain = gs_floats_of(&t->step->weights[number < before_keys ? GS_Q_GAIN : GS_K_GAIN]);
        if (gain) {
            const double size = root_mean_square(head, args->head_size, 0, args->epsilon);
            for (int i = 0; i < args->head_size; i++) head[i] = head[i] / size * gain[i];
        }
        for (int i = 0; i < pairs; i++) {
            const int first = args->unrotated + (args->neox_rope ? i : 2 * i),
                      second = first + (args->neox_rope ? pairs : 1);
            const float x = head[first], y = head[second];
            head[first] = x * turn[2 * i] - y * turn[2 * i + 1];
            head[second] = x * turn[2 * i + 1] + y * turn[2 * i];
        }
    }
    if (!t->step->state) return;
    cache_heads(t, GS_KEYS, t->out + before_keys * args->head_size);
    if (!t->step->state->has_only_keys) cache_heads(t, GS_VALUES, t->in[1]);
}

static void run_indexer(const task *t) {
    const int size = t->step->in[1].width, block_tokens = t->step->args.indexer.block_tokens;
    const int blocks = (t->row->index + 1) / block_tokens, wanted = t->step->out.width;
    float *keys = t->memory->caches[t->step->state->number] + (size_t)t->row->sequence * t->memory->length * size;
    if ((t->row->index + 1) % block_tokens == 0) memcpy(keys + (blocks - 1) * size, t->in[1], size * sizeof *keys);
    double *scores = calloc(blocks + wanted, sizeof *scores);
    for (int block = 0; block < blocks; block++)
        for (int first = 0; first < t->step->in[0].width; first += size)
            scores[block] += fmax(dot_of_floats(t->in[0] + first, keys + block * size, size), 0);
    for (int block = 0, count = 0; count < wanted; block++)
        if (rank_among(scores, blocks, block) < wanted) t->out[count++] = (float)block;
    free(scores);
}

static bool is_in_chosen_block(const task *t, int index) {
    const int block_tokens = t->step->args.attention.block_tokens, block = index / block_tokens;
    for (int i = 0; i < t->step->in[1].width; i++)
        if (t->in[1][i] == (float)block) return true;
    return (block + 1) * block_tokens > t->row->index + 1;
}

static void run_attention(const task *t) {
    const gs_attention_args *args = &t->step->args.attention;
    const gs_state *cache = t->step->state;
    const int key_size = cache->head_sizes[GS_KEYS], value_size = cache->head_sizes[GS_VALUES];
    const float *sinks = gs_floats_of(&t->step->weights[GS_SINKS]);
    gs_range seen = {0, t->row->index + 1};
    if (args->mask == GS_MASK_WHOLE_IMAGE) seen = t->row->groups[0];
    if (args->mask == GS_MASK_IMAGE_WINDOW) seen = t->row->groups[1];
    if (args->mask == GS_MASK_CAUSAL_OUTSIDE_IMAGES && t->row->groups[0].end) seen.end = t->row->groups[0].end;
    for (int head = 0; head < args->heads; head++) {
        const int kv_head = head / (args->heads / cache->kv_heads);
        const float *q = t->in[0] + head * key_size * (args->is_gated ? 2 : 1);
        double total = sinks ? exp(sinks[head]) : 0, sums[GS_MAX_HEAD_SIZE] = {0};
        for (int index = seen.first; index < seen.end; index++) {
            if (cache->window && t->row->index - index >= cache->window) continue;
            if (t->in[1] && !is_in_chosen_block(t, index)) continue;
            const float *key = cached(t, index, GS_KEYS, kv_head),
                        *value = cache->has_only_keys ? key : cached(t, index, GS_VALUES, kv_head);
            const double score = dot_of_floats(q, key, key_size) * gs_score_scale(args, t->row);
            const double weight = exp(args->score_cap ? args->score_cap * tanh(score / args->score_cap) : score);
            total += weight;
            for (int i = 0; i < value_size; i++) sums[i] += weight * value[i];
        }
        for (int i = 0; i < value_size; i++)
            t->out[head * value_size + i] = sums[i] / total / (args->is_gated ? 1 + exp(-q[key_size + i]) : 1);
    }
}

static float *recurrent_state(const task *t) {
    const gs_state *state = t->step->state;
    float *floats = t->memory->caches[state->number] + (size_t)t->row->sequence * state->floats;
    if (!t->row->index) memset(floats, 0, state->floats * sizeof *floats);
    return floats;
}

static void run_convolution(const task *t) {
    const gs_convolution_args *args = &t->step->args.convolution;
    const int taps = t->step->weights[GS_TAPS].columns, kept = (taps - 1) * args->dilation;
    const float *biases = gs_floats_of(&t->step->weights[GS_TAP_BIASES]);
    float *state = recurrent_state(t);
    for (int c = 0; c < t->step->out.width; c++) {
        const float *weights = gs_floats_of(&t->step->weights[GS_TAPS]) + c * taps;
        float *past = state + c * kept;
        double sum = (double)weights[taps - 1] * t->in[0][c] + (biases ? biases[c] : 0);
        for (int i = 0; i < taps - 1; i++) sum += (double)weights[i] * past[i * args->dilation];
        for (int i = 0; i < kept; i++) past[i] = i < kept - 1 ? past[i + 1] : t->in[0][c];
        t->out[c] = activated(&(gs_product_args){args->activation}, sum);
    }
}

static double length_of(const float *values, int count) {
    return root_mean_square(values, count, 0, GS_DELTA_EPSILON / count) * sqrt(count);
}

static void run_delta_net(const task *t) {
    const gs_recurrent_heads *args = &t->step->args.recurrent;
    const int size = args->key_size, group = args->value_heads / args->key_heads;
    float *states = recurrent_state(t);
    for (int head = 0; head < args->value_heads; head++) {
        const int key_head = args->is_grouped ? head / group : head % args->key_heads;
        const float *q = t->in[0] + key_head * size, *k = q + args->key_heads * size;
        const float *v = t->in[0] + 2 * args->key_heads * size + head * args->value_size;
        const float *gates = t->in[1] + head + (args->is_grouped ? key_head * group : 0);
        const double alpha = gates[args->is_grouped ? group : args->value_heads], beta = 1 / (1 + exp(-gates[0]));
        const double time_step = log1p(exp(alpha + gs_floats_of(&t->step->weights[GS_TIME_BIASES])[head]));
        const double decay = exp(gs_floats_of(&t->step->weights[GS_DECAY_RATES])[head] * time_step);
        const double q_length = length_of(q, size) * sqrt(size), k_length = length_of(k, size);
        for (int column = 0; column < args->value_size; column++) {
            float *state = states + (head * args->value_size + column) * size;
            double recalled = 0, answer = 0;
            for (int i = 0; i < size; i++) recalled += decay * state[i] * k[i] / k_length;
            for (int i = 0; i < size; i++) {
                state[i] = decay * state[i] + k[i] / k_length * (v[column] - recalled) * beta;
                answer += state[i] * (q[i] / q_length);
            }
            t->out[head * args->value_size + column] = answer;
        }
    }
}

static void run_selective_scan(const task *t) {
    const gs_recurrent_heads *args = &t->step->args.recurrent;
    const int size = args->key_size, group = args->value_heads / args->key_heads;
    float *states = recurrent_state(t);
    for (int head = 0; head < args->value_heads; head++) {
        const float *k = t->in[0] + t->step->out.width + head / group * size, *q = k + args->key_heads * size;
        const double time_step = log1p(exp(t->in[1][head] + gs_floats_of(&t->step->weights[GS_TIME_BIASES])[head]));
        const double decay = exp(gs_floats_of(&t->step->weights[GS_DECAY_RATES])[head] * time_step);
        for (int column = head * args->value_size; column < (head + 1) * args->value_size; column++) {
            float *state = states + column * size;
            double answer = (double)gs_floats_of(&t->step->weights[GS_SKIPS])[head] * t->in[0][column];
            for (int i = 0; i < size; i++) {
                state[i] = decay * state[i] + time_step * k[i] * t->in[0][column];
                answer += (double)state[i] * q[i];
            }
            t->out[column] = answer;
        }
    }
}

static void run_select(const task *t) {
    const float *from = gs_rows_in(t->memory->buffers, t->step->in[0], t->batch->selected[t->number]).first;
    memmove(t->out, from, t->step->out.width * sizeof *from);
}

#define ROW(NAME, name) run_##name,
static void (*const OPS[])(const task *) = {GS_EACH_OP(ROW)};

void gs_reference_step(const gs_reference *memory, const gs_step *step, const gs_batch *batch) {
    for (int number = 0; number < gs_step_rows(step, batch); number++) {
        task t = {memory, step, batch, number, gs_step_row(step, batch, number)};
        for (int i = 0; i < GS_MAX_INPUTS; i++) t.in[i] = gs_rows_in(memory->buffers, step->in[i], number).first;
        t.out = gs_rows_in(memory->buffers, step->out, number).first;
        OPS[step->op](&t);
    }
}
