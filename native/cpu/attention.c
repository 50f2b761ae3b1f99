/* The KV cache: RoPE writes it, and attention reads it a page at a time with an online softmax.
 *
 * Each sequence, layer and KV head has its own row of pages. A page holds 64 tokens as keys[width][64], then
 * values[64][width], where `width` is the head size padded to a tile. With the keys transposed, both of attention's
 * products broadcast one side and leave no sum across lanes. */
#include <float.h>

#include "cpu/dense.h"
#include "cpu/steps.h"

enum { PAGE = 64, QUERIES = 32 };

/* The queries that share one pass over a KV head: several heads of several consecutive tokens. */
typedef struct {
    float q[QUERIES * GS_MAX_HEAD_SIZE], out[QUERIES * GS_MAX_HEAD_SIZE]; /* [query][width] */
    float scores[QUERIES][PAGE];
    float highest[QUERIES], total[QUERIES]; /* the softmax so far: out is a sum weighted by e^(score - highest) */
    gs_seen visible[QUERIES];               /* the cached tokens that the query may see */
} queries;

static int padded_width(const gs_attention *a) { return GS_ROUND_UP(a->head_size, DENSE_COLUMNS); }
static size_t page_bytes(const gs_attention *a) {
    return 2 * PAGE * padded_width(a) * (a->caches_floats ? sizeof(float) : sizeof(gs_half));
}
static size_t head_bytes(const gs_frame *frame) {
    return GS_CEIL_DIV(frame->length, PAGE) * page_bytes(&frame->plan->attention);
}

void gs_measure_attention(gs_frame *frame) {
    const gs_attention *a = &frame->plan->attention;
    frame->cache_bytes = (size_t)a->layers * a->kv_heads * head_bytes(frame);
    frame->worker_bytes = GS_MAX(frame->worker_bytes, sizeof(queries));
}

static uint8_t *pages_of(const gs_frame *frame, int sequence, int layer, int kv_head) {
    uint8_t *cache = frame->cache + sequence * frame->cache_bytes;
    return cache + ((size_t)layer * frame->plan->attention.kv_heads + kv_head) * head_bytes(frame);
}

GS_INLINE void rotate(float *head, const float *restrict turn, int pairs, int stride, int gap) {
    for (int i = 0; i < pairs; i++) {
        float *first = head + i * stride, x = first[0], y = first[gap];
        first[0] = x * turn[2 * i] - y * turn[2 * i + 1];
        first[gap] = x * turn[2 * i + 1] + y * turn[2 * i];
    }
}

static void prepare_head(const gs_attention *a, const gs_step *norm, const float *turn, float *head) {
    if (norm->gain) gs_norm_row(norm, head, head, a->head_size);
    if (a->pairs_apart) rotate(head, turn, a->rope_pairs, 1, a->rope_pairs);
    else rotate(head, turn, a->rope_pairs, 2, 1);
}

static void cache_token(const gs_attention *a, uint8_t *pages, int index, const float *key, const float *value) {
    const int width = padded_width(a);
    void *page = pages + index / PAGE * page_bytes(a);
    if (a->caches_floats) {
        for (int i = 0; i < a->head_size; i++) ((float *)page)[i * PAGE + index % PAGE] = key[i];
        memcpy((float *)page + (PAGE + index % PAGE) * width, value, a->head_size * sizeof *value);
        return;
    }
    gs_half *keys = page, *values = keys + PAGE * width;
    for (int i = 0; i < a->head_size; i += LANES) {
        gs_half halves[LANES];
        store_halves(halves, load_some(key + i, a->head_size - i));
        for (int lane = 0; lane < LANES; lane++) keys[(i + lane) * PAGE + index % PAGE] = halves[lane];
        store_halves(values + index % PAGE * width + i, load_some(value + i, a->head_size - i));
    }
}

void gs_rope(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_attention *a = &frame->plan->attention;
    const int tokens = frame->batch->count, group = a->heads / a->kv_heads;
    const gs_step q_norm = {.epsilon = step->epsilon, .gain = step->q_gain};
    const gs_step k_norm = {.epsilon = step->epsilon, .gain = step->k_gain};
    const gs_range mine = gs_share(worker, a->kv_heads * tokens);
    for (int item = mine.first; item < mine.end; item++) {
        const int kv_head = item / tokens, t = item % tokens;
        const gs_row *row = &frame->batch->rows[t];
        const float *turn = gs_frame_row(frame, step->in, t);
        float *q = gs_frame_row(frame, step->out, t), *key = q + (a->heads + kv_head) * a->head_size;
        for (int head = kv_head * group; head < (kv_head + 1) * group; head++)
            prepare_head(a, &q_norm, turn, q + head * a->head_size);
        prepare_head(a, &k_norm, turn, key);
        cache_token(a, pages_of(frame, row->sequence, step->layer, kv_head), row->index, key,
                    key + a->kv_heads * a->head_size);
    }
}

/* Turns a page's scores into weights, and rescales what came before if the highest score has risen. */
static void weigh_scores(queries *w, int query, int page_start, int width) {
    const gs_seen visible = w->visible[query];
    float *scores = w->scores[query];
    vfloat top = splat(w->highest[query]), total = splat(0);
    for (int i = 0; i < PAGE && (visible.first > page_start || visible.end < page_start + PAGE); i += LANES) {
        const vint index = lane_numbers() + (page_start + i);
        store(scores + i, pick((index >= visible.first) & (index < visible.end), load(scores + i), splat(-INFINITY)));
    }
    for (int i = 0; i < PAGE; i += LANES) top = larger(top, load(scores + i));
    const float highest = largest_lane(top);
    for (int i = 0; i < PAGE; i += LANES) {
        store(scores + i, exponential(load(scores + i) - highest));
        total += load(scores + i);
    }
    if (highest > w->highest[query]) {
        vfloat shrink = exponential(splat(w->highest[query] - highest));
        for (float *out = w->out + query * width, *end = out + width; out < end; out += LANES)
            store(out, load(out) * shrink);
        w->total[query] *= shrink[0];
        w->highest[query] = highest;
    }
    w->total[query] += sum_of_lanes(total);
}

static void attend_pages(const gs_attention *a, queries *w, int count, const uint8_t *pages) {
    const gs_type type = a->caches_floats ? GS_F32 : GS_F16;
    const int width = padded_width(a), length = w->visible[count - 1].end, skipped = w->visible[0].first / PAGE;
    pages += skipped * page_bytes(a);
    for (int first = skipped * PAGE; first < length; first += PAGE, pages += page_bytes(a)) {
        const int filled = GS_MIN(PAGE, length - first);
        memset(w->scores, 0, count * sizeof *w->scores);
        gs_multiply_dense(type, &(dense_product){*w->scores, w->q, pages, PAGE, width, PAGE, a->head_size}, count,
                          GS_ROUND_UP(filled, DENSE_COLUMNS));
        for (int i = 0; i < count; i++) weigh_scores(w, i, first, width);
        gs_multiply_dense(type,
                          &(dense_product){w->out, *w->scores, pages + page_bytes(a) / 2, width, PAGE, width, filled},
                          count, width);
    }
}

/* Query i of a KV head is head i % group of its group, in token i / group. */
static void attend_queries(const gs_step *step, const gs_frame *frame, queries *w, int kv_head, int first, int count) {
    const gs_attention *a = &frame->plan->attention;
    const int group = a->heads / a->kv_heads, width = padded_width(a);
    memset(w->out, 0, count * width * sizeof(float));
    for (int i = 0; i < count; i++) {
        const int t = (first + i) / group, head = kv_head * group + (first + i) % group;
        const float *q = gs_frame_row(frame, step->in, t) + head * a->head_size;
        for (int k = 0; k < a->head_size; k++) w->q[i * width + k] = q[k] * a->scale;
        w->highest[i] = -FLT_MAX; /* finite, for a first page that lies wholly before the window */
        w->total[i] = 0;
        w->visible[i] = gs_seen_by(step, &frame->batch->rows[t]);
    }
    const uint8_t *pages = pages_of(frame, frame->batch->rows[first / group].sequence, step->layer, kv_head);
    attend_pages(a, w, count, pages);
    for (int i = 0; i < count; i++) {
        const int t = (first + i) / group, head = kv_head * group + (first + i) % group;
        float *out = gs_frame_row(frame, step->out, t) + head * a->head_size, inverse = 1 / w->total[i];
        for (int k = 0; k < a->head_size; k++) out[k] = w->out[i * width + k] * inverse;
    }
}

void gs_attend(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_attention *a = &frame->plan->attention;
    const gs_batch *batch = frame->batch;
    const int group = a->heads / a->kv_heads;
    gs_range blocks[GS_MAX_BATCH]; /* of consecutive tokens of one sequence */
    int count = 0;
    for (int t = 0; t < gs_step_rows(step, batch); t++) {
        bool joins =
            t && batch->rows[t].sequence == batch->rows[t - 1].sequence && t - blocks[count - 1].first < QUERIES;
        if (!joins) blocks[count++].first = t;
        blocks[count - 1].end = t + 1;
    }
    for (int task; (task = gs_take_task(worker, a->kv_heads * count)) >= 0;) {
        const gs_range block = blocks[task % count];
        for (int first = block.first * group, end = block.end * group; first < end; first += QUERIES)
            attend_queries(step, frame, gs_own_scratch(frame, worker), task / count, first,
                           GS_MIN(QUERIES, end - first));
    }
}
