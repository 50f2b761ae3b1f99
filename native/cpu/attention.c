/* Attention, a page of the cache at a time, with an online softmax. */
#include <float.h>

#include "cpu/activate.h"
#include "cpu/cache.h"
#include "plan/indexer.h"

enum { QUERIES = 32 };

/* The queries that share one pass over a KV head: several heads of several consecutive tokens. */
typedef struct {
    float q[QUERIES * GS_MAX_KEY_SIZE], out[QUERIES * GS_MAX_HEAD_SIZE]; /* [query][that side's width] */
    float scores[QUERIES][PAGE], expanded[PAGE * GS_MAX_KEY_SIZE];
    float values[PAGE * GS_MAX_HEAD_SIZE];  /* of a page that has only keys */
    float highest[QUERIES], total[QUERIES]; /* the softmax so far: out is a sum weighted by e^(score - highest) */
    gs_range visible[QUERIES];              /* the cached tokens that the query may see */
    uint8_t gathered[];                     /* a page, in a step with an indexer */
} queries;

GS_INLINE void expand_bytes(int side, int width, const int8_t *restrict codes, float *restrict out) {
    for (int first = 0; first < width; first += RUN) {
        const gs_half *halves = (const gs_half *)(codes + PAGE * width) + first / RUN * PAGE;
        float scales[PAGE];
        for (int t = 0; t < PAGE; t += LANES) store(scales + t, load_halves(halves + t));
        const int end = GS_MIN(first + RUN, width);
        if (side == GS_KEYS) {
            for (int i = first; i < end; i++)
                for (int t = 0; t < PAGE; t++) out[i * PAGE + t] = codes[i * PAGE + t] * scales[t];
        } else {
            for (int t = 0; t < PAGE; t++)
                for (int at = t * width + first; at < t * width + end; at += DENSE_COLUMNS)
                    for (int i = 0; i < DENSE_COLUMNS; i++) out[at + i] = codes[at + i] * scales[t];
        }
    }
}

/* Meanwhile the same side of the head's next page, if any, is fetched. It lies too far away for the CPU to guess. */
GS_INLINE void multiply_by(const head_layout *head, int side, const uint8_t *page, const uint8_t *next_page, queries *w,
                           dense_product product, int count, int columns) {
    const side_layout *layout = &head->sides[side];
    if (next_page)
        for (size_t i = 0; i < layout->bytes; i += CACHE_LINE) __builtin_prefetch(next_page + layout->offset + i, 0, 2);
    product.b = page + layout->offset;
    if (layout->type == GS_Q8_0) {
        expand_bytes(side, layout->width, product.b, w->expanded);
        product.b = w->expanded;
    }
    gs_multiply_dense(layout->type == GS_F16 ? GS_F16 : GS_F32, &product, count, columns);
}

GS_INLINE void transpose_keys(gs_type type, const void *keys, int width, int tokens, float *values) {
    for (int i = 0; i < width; i += LANES)
        for (int t = 0; t < tokens; t += LANES) {
            vint square[LANES];
            GS_UNROLL
            for (int k = 0; k < LANES; k++) square[k] = (vint)decode_floats(type, keys, (i + k) * PAGE + t);
            transpose(square);
            GS_UNROLL
            for (int k = 0; k < LANES; k++) store_bits(values + (t + k) * width + i, square[k]);
        }
}

/* For a cache that has only keys. multiply_by has just expanded them, if they are in Q8_0. */
static void multiply_by_starts_of_keys(const head_layout *head, const uint8_t *page, queries *w, dense_product product,
                                       int count) {
    const gs_type type = head->sides[GS_KEYS].type;
    const int width = head->sides[GS_VALUES].width;
    if (type == GS_F16) transpose_keys(GS_F16, page, width, product.depth, w->values);
    else transpose_keys(GS_F32, type == GS_F32 ? (const void *)page : w->expanded, width, product.depth, w->values);
    product.b = w->values;
    gs_multiply_dense(GS_F32, &product, count, width);
}

static void cap_scores(float *scores, int count, float cap) {
    for (int i = 0; i < count; i += LANES) store(scores + i, soft_cap(load(scores + i), cap));
}

GS_INLINE void mask_scores(float *scores, int count, gs_range visible, int page_start) {
    for (int i = 0; i < count; i += LANES) {
        const vint index = lane_numbers() + (page_start + i);
        store(scores + i, pick((index >= visible.first) & (index < visible.end), load(scores + i), splat(-INFINITY)));
    }
}

/* Turns the first `count` of a page's scores, whole vectors of them, into weights. What came before is rescaled if the
 * highest score has risen. */
GS_INLINE void weigh_scores(queries *w, int query, int page_start, int count, int width) {
    const gs_range visible = w->visible[query];
    float *scores = w->scores[query];
    if (visible.first > page_start || visible.end < page_start + count) mask_scores(scores, count, visible, page_start);
    vfloat top = splat(w->highest[query]), total = splat(0);
    for (int i = 0; i < count; i += LANES) top = larger(top, load(scores + i));
    const float highest = largest_lane(top);
    for (int i = 0; i < count; i += LANES) {
        store(scores + i, exponential(load(scores + i) - highest));
        total += load(scores + i);
    }
    if (highest > w->highest[query] && w->total[query] != 0) {
        vfloat shrink = exponential(splat(w->highest[query] - highest));
        for (float *out = w->out + query * width, *end = out + width; out < end; out += LANES)
            store(out, load(out) * shrink);
        w->total[query] *= shrink[0];
    }
    w->highest[query] = highest;
    w->total[query] += sum_of_lanes(total);
}

/* Copies a run of tokens from one page to another. In both, a side's tokens are `bytes` apart in each of its lines. */
GS_INLINE void copy_run(uint8_t *to, const uint8_t *from, int place, int slot, int tokens, int lines, size_t bytes) {
    enum { USUAL_BYTES = 4 * sizeof(gs_half) };
    for (size_t line = 0; line < (size_t)lines * PAGE; line += PAGE) {
        if (tokens * bytes == USUAL_BYTES)
            memcpy(to + (line + place) * bytes, from + (line + slot) * bytes, USUAL_BYTES);
        else memcpy(to + (line + place) * bytes, from + (line + slot) * bytes, tokens * bytes);
    }
}

/* Makes a page of the tokens that have the places from `first` on in a choice. */
static const uint8_t *gather_page(const cached_head *head, const gs_choice *choice, int first, int count,
                                  uint8_t *page) {
    for (int place = 0, tokens; place < count; place += tokens) {
        const int index = gs_chosen_token(choice, first + place), slot = index % PAGE;
        const uint8_t *source = page_with(head, index);
        tokens = GS_MIN(choice->block_tokens - index % choice->block_tokens, GS_MIN(count - place, PAGE - slot));
        for (int side = 0; side < GS_CACHE_SIDES; side++) {
            const side_layout own = head->layout->sides[side];
            const size_t bytes = own.type == GS_Q8_0 ? 1 : gs_bytes_of(own.type, 1), scales = PAGE * own.width;
            uint8_t *to = page + own.offset;
            const uint8_t *from = source + own.offset;
            if (!own.bytes) continue;
            if (side == GS_KEYS) copy_run(to, from, place, slot, tokens, own.width, bytes);
            else copy_run(to, from, place, slot, tokens, 1, own.width * bytes);
            if (own.type == GS_Q8_0)
                copy_run(to + scales, from + scales, place, slot, tokens, GS_CEIL_DIV(own.width, RUN), sizeof(gs_half));
        }
    }
    return page;
}

/* Queries with a choice are one token's, and count the cached tokens by their places in it. */
static void attend_pages(const cached_head *head, const gs_choice *choice, queries *w, int count, float score_cap) {
    const side_layout *keys = &head->layout->sides[GS_KEYS];
    const int width = head->layout->sides[GS_VALUES].width, end = w->visible[count - 1].end;
    const uint8_t *page = page_with(head, w->visible[0].first);
    for (int first = w->visible[0].first / PAGE * PAGE; first < end; first += PAGE) {
        const int filled = GS_MIN(PAGE, end - first);
        const uint8_t *next_page = first + PAGE < end && !choice->blocks ? page_with(head, first + PAGE) : NULL;
        if (choice->blocks) page = gather_page(head, choice, first, filled, w->gathered);
        memset(w->scores, 0, count * sizeof *w->scores);
        multiply_by(head->layout, GS_KEYS, page, next_page, w,
                    (dense_product){*w->scores, w->q, NULL, PAGE, keys->width, PAGE, keys->size}, count,
                    GS_ROUND_UP(filled, DENSE_COLUMNS));
        for (int i = 0; i < count; i++) {
            if (score_cap) cap_scores(w->scores[i], PAGE, score_cap);
            if (filled == PAGE) weigh_scores(w, i, first, PAGE, width); /* which unrolls */
            else weigh_scores(w, i, first, GS_ROUND_UP(filled, LANES), width);
        }
        const dense_product weighted = {w->out, *w->scores, NULL, width, PAGE, width, filled};
        if (head->layout->sides[GS_VALUES].bytes)
            multiply_by(head->layout, GS_VALUES, page, next_page, w, weighted, count, width);
        else multiply_by_starts_of_keys(head->layout, page, w, weighted, count);
        page = next_page;
    }
}

static void apply_gate(float *values, const float *gate, int count) {
    for (int i = 0; i < count; i += LANES)
        store_some(values + i, load_some(values + i, count - i) * sigmoid(load_some(gate + i, count - i)), count - i);
}

static gs_choice choice_of(const gs_step *step, const gs_frame *frame, int t) {
    return gs_choice_of(gs_rows_of(frame, step->in[1]), step->in[1].width, step->args.attention.block_tokens,
                        frame->batch->rows, t);
}

/* Query i of a KV head is head i % group of its group, in token i / group. */
static void attend_queries(const gs_step *step, const gs_frame *frame, queries *w, int kv_head, int first, int count) {
    const gs_attention_args args = step->args.attention;
    const gs_state *cache = step->state;
    const head_layout layout = layout_of_head(cache, frame->cache_types);
    const side_layout keys = layout.sides[GS_KEYS], values = layout.sides[GS_VALUES];
    const gs_rows in = gs_rows_of(frame, step->in[0]), out = gs_rows_of(frame, step->out);
    const int group = args.heads / cache->kv_heads, q_stride = args.is_gated ? 2 * keys.size : keys.size;
    const float *sinks = gs_floats_of(&step->weights[GS_SINKS]);
    const gs_choice choice = choice_of(step, frame, first / group);
    memset(w->out, 0, count * values.width * sizeof(float));
    for (int i = 0; i < count; i++) {
        const int t = (first + i) / group, head = kv_head * group + (first + i) % group;
        const float *q = gs_row_at(in, t) + head * q_stride;
        const float scale = gs_score_scale(&args, &frame->batch->rows[t]);
        for (int k = 0; k < keys.size; k++) w->q[i * keys.width + k] = q[k] * scale;
        w->highest[i] =
            sinks ? sinks[head] : -FLT_MAX; /* finite, for a first page that lies wholly before the window */
        w->total[i] = sinks ? 1 : 0;
        w->visible[i] = choice.blocks ? (gs_range){0, choice.tokens}
                                      : gs_visible_to(&frame->batch->rows[t], args.mask, cache->window);
    }
    const int sequence = frame->batch->rows[first / group].sequence;
    attend_pages(&(cached_head){&layout, &frame->states[cache->number], sequence, kv_head}, &choice, w, count,
                 args.score_cap);
    for (int i = 0; i < count; i++) {
        const int t = (first + i) / group, head = kv_head * group + (first + i) % group;
        const float inverse = 1 / w->total[i];
        float *to = gs_row_at(out, t) + head * values.size;
        for (int k = 0; k < values.size; k++) to[k] = w->out[i * values.width + k] * inverse;
        if (args.is_gated) apply_gate(to, gs_row_at(in, t) + head * q_stride + keys.size, values.size);
    }
}

static void attention(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_batch *batch = frame->batch;
    const int kv_heads = step->state->kv_heads, group = step->args.attention.heads / kv_heads;
    gs_range runs[GS_MAX_BATCH]; /* of consecutive tokens of one sequence, or of one token with a choice */
    int count = 0;
    for (int t = 0; t < gs_step_rows(step, batch); t++) {
        const bool joins = t && batch->rows[t].sequence == batch->rows[t - 1].sequence &&
                           t - runs[count - 1].first < QUERIES && !choice_of(step, frame, t).blocks;
        if (!joins) runs[count++].first = t;
        runs[count - 1].end = t + 1;
    }
    /* With more workers than that gives tasks, a run's queries are shared out too. */
    const int shares = GS_CEIL_DIV(worker->count, kv_heads * count);
    for (int task; (task = gs_take_task(worker, kv_heads * count * shares)) >= 0;) {
        const gs_range run = runs[task / shares % count];
        const int size = GS_CEIL_DIV((run.end - run.first) * group, shares);
        const int start = run.first * group + task % shares * size, end = GS_MIN(start + size, run.end * group);
        for (int first = start; first < end; first += QUERIES)
            attend_queries(step, frame, gs_own_scratch(frame, worker), task / shares / count, first,
                           GS_MIN(QUERIES, end - first));
    }
}

static gs_scratch scratch(const gs_step *step) {
    const size_t page_bytes = layout_of_head(step->state, (gs_cache_types){{GS_F32, GS_F32}}).bytes;
    return (gs_scratch){.worker_bytes = sizeof(queries) + (step->in[1].width ? page_bytes : 0)};
}

const gs_kernel KERNEL(attention) = {attention, scratch};
