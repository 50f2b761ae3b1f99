/* Attention, a page of the cache at a time, with an online softmax. */
#include <float.h>

#include "cpu/cache.h"

enum { QUERIES = 32 };

/* The queries that share one pass over a KV head: several heads of several consecutive tokens. */
typedef struct {
    float q[QUERIES * GS_MAX_HEAD_SIZE], out[QUERIES * GS_MAX_HEAD_SIZE]; /* [query][width] */
    float scores[QUERIES][PAGE], expanded[PAGE * GS_MAX_HEAD_SIZE];
    float highest[QUERIES], total[QUERIES]; /* the softmax so far: out is a sum weighted by e^(score - highest) */
    gs_range visible[QUERIES];              /* the cached tokens that the query may see */
} queries;

void gs_measure_attention(gs_frame *frame) {
    frame->cache_bytes = GS_CEIL_DIV(frame->shape.length, PAGE) * layout_of_pages(frame).stride;
    frame->worker_bytes = GS_MAX(frame->worker_bytes, sizeof(queries));
}

GS_INLINE void expand_bytes(const page_layout *p, int side, const int8_t *restrict codes, float *restrict out) {
    for (int first = 0; first < p->width; first += RUN) {
        const gs_half *halves = (const gs_half *)(codes + PAGE * p->width) + first / RUN * PAGE;
        float scales[PAGE];
        for (int t = 0; t < PAGE; t += LANES) store(scales + t, load_halves(halves + t));
        const int end = GS_MIN(first + RUN, p->width);
        for (int i = first; side == KEYS && i < end; i++)
            for (int t = 0; t < PAGE; t++) out[i * PAGE + t] = codes[i * PAGE + t] * scales[t];
        for (int t = 0; side == VALUES && t < PAGE; t++)
            for (int at = t * p->width + first; at < t * p->width + end; at += DENSE_COLUMNS)
                for (int i = 0; i < DENSE_COLUMNS; i++) out[at + i] = codes[at + i] * scales[t];
    }
}

/* Meanwhile the same side of the head's next page is fetched, which lies too far away for the CPU to guess. */
GS_INLINE void multiply_by(const page_layout *p, int side, const uint8_t *page, bool has_next, queries *w,
                           dense_product product, int count, int columns) {
    product.b = page += side * p->bytes[KEYS];
    for (size_t i = 0; has_next && i < p->bytes[side]; i += CACHE_LINE) __builtin_prefetch(page + p->stride + i, 0, 2);
    if (p->types[side] == GS_Q8_0) expand_bytes(p, side, product.b, w->expanded), product.b = w->expanded;
    gs_multiply_dense(p->types[side] == GS_F16 ? GS_F16 : GS_F32, &product, count, columns);
}

/* Turns a page's scores into weights, and rescales what came before if the highest score has risen. */
static void weigh_scores(queries *w, int query, int page_start, int width) {
    const gs_range visible = w->visible[query];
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

static void attend_pages(const gs_attention *a, const page_layout *p, queries *w, int count, const uint8_t *page) {
    const int width = p->width, length = w->visible[count - 1].end;
    for (int first = w->visible[0].first / PAGE * PAGE; first < length; first += PAGE, page += p->stride) {
        const int filled = GS_MIN(PAGE, length - first);
        const bool has_next = first + PAGE < length;
        memset(w->scores, 0, count * sizeof *w->scores);
        multiply_by(p, KEYS, page, has_next, w,
                    (dense_product){*w->scores, w->q, NULL, PAGE, width, PAGE, a->head_size}, count,
                    GS_ROUND_UP(filled, DENSE_COLUMNS));
        for (int i = 0; i < count; i++) weigh_scores(w, i, first, width);
        multiply_by(p, VALUES, page, has_next, w, (dense_product){w->out, *w->scores, NULL, width, PAGE, width, filled},
                    count, width);
    }
}

/* Query i of a KV head is head i % group of its group, in token i / group. */
static void attend_queries(const gs_step *step, const gs_frame *frame, queries *w, int kv_head, int first, int count) {
    const gs_attention *a = &frame->plan->attention;
    const page_layout p = layout_of_pages(frame);
    const int group = a->heads / a->kv_heads, width = p.width;
    memset(w->out, 0, count * width * sizeof(float));
    for (int i = 0; i < count; i++) {
        const int t = (first + i) / group, head = kv_head * group + (first + i) % group;
        const float *q = gs_frame_row(frame, step->in, t) + head * a->head_size;
        for (int k = 0; k < a->head_size; k++) w->q[i * width + k] = q[k] * a->scale;
        w->highest[i] = -FLT_MAX; /* finite, for a first page that lies wholly before the window */
        w->total[i] = 0;
        w->visible[i] = gs_seen_by(step, &frame->batch->rows[t]);
    }
    const int sequence = frame->batch->rows[first / group].sequence;
    attend_pages(a, &p, w, count, page_of(frame, &p, sequence, step->layer, kv_head, w->visible[0].first));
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
    /* With more workers than that gives tasks, a block's queries are shared out too. */
    const int shares = GS_CEIL_DIV(worker->count, a->kv_heads * count);
    for (int task; (task = gs_take_task(worker, a->kv_heads * count * shares)) >= 0;) {
        const gs_range block = blocks[task / shares % count];
        const int size = GS_CEIL_DIV((block.end - block.first) * group, shares),
                  start = block.first * group + task % shares * size;
        for (int first = start, end = GS_MIN(start + size, block.end * group); first < end; first += QUERIES)
            attend_queries(step, frame, gs_own_scratch(frame, worker), task / shares / count, first,
                           GS_MIN(QUERIES, end - first));
    }
}
