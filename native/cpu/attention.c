/* Attention, a page of the cache at a time, with an online softmax.
 *
 * The cached tokens are dealt out to strands, a stretch to each in turn. Each strand has a softmax of its own, and
 * these are merged in order. So the result has the same bits whether one worker goes through them all, or many share
 * them. */
#include "cpu/cache.h"
#include "cpu/softmax.h"
#include "plan/indexer.h"

enum {
    QUERIES = 32,
    STRANDS = 32,
    STRETCH = 4 * PAGE,
    MOST_SHARED_ROWS = 8, /* of a batch whose strands are shared out */
    SUMS_FLOATS = QUERIES * (sizeof(weighted_sum) / sizeof(float) + GS_MAX_HEAD_SIZE),
};

/* The queries that share one pass over a KV head: several heads of several consecutive tokens. */
typedef struct {
    float q[QUERIES * GS_MAX_KEY_SIZE]; /* [query][the keys' width] */
    float of_strand[SUMS_FLOATS], merged[SUMS_FLOATS];
    float scores[QUERIES][PAGE], expanded[PAGE * GS_MAX_KEY_SIZE];
    float values[PAGE * GS_MAX_HEAD_SIZE]; /* of a page that has only keys */
    gs_range visible[QUERIES];             /* the cached tokens that the query may see */
    uint8_t gathered[];                    /* a page, in a step with an indexer */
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
    product.b = page + layout->offset;
    product.next_b = next_page ? next_page + layout->offset : NULL;
    if (layout->type == GS_Q8_0) {
        if (next_page) prefetch_range((uintptr_t)product.next_b, layout->bytes);
        expand_bytes(side, layout->width, product.b, w->expanded);
        product.b = w->expanded;
        product.next_b = NULL;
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
    if (visible.first <= page_start && visible.end >= page_start + count) return;
    for (int i = 0; i < count; i += LANES) {
        const vint index = lane_numbers() + (page_start + i);
        store(scores + i, pick((index >= visible.first) & (index < visible.end), load(scores + i), splat(-INFINITY)));
    }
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

static void apply_gate(float *values, const float *gate, int count) {
    for (int i = 0; i < count; i += LANES)
        store_some(values + i, load_some(values + i, count - i) * sigmoid(load_some(gate + i, count - i)), count - i);
}

/* One worker's view of the step. Query i of a KV head is head i % group of its group, in token i / group. */
typedef struct {
    const gs_step *step;
    const gs_frame *frame;
    queries *w;
    head_layout layout;
    int group, width; /* of the values */
} job;

static const gs_row *row_of(const job *j, int t) { return gs_step_row(j->step, j->frame->batch, t); }

static gs_choice choice_of(const job *j, int t) {
    const gs_step *step = j->step;
    return gs_choice_of(gs_rows_of(j->frame, step->in[1]), step->in[1].width, step->args.attention.block_tokens,
                        j->frame->batch->rows, t);
}

/* A token with a choice counts the cached ones by their places in it. */
static gs_range visible_to(const job *j, int t) {
    const gs_choice choice = choice_of(j, t);
    if (choice.blocks) return (gs_range){0, choice.tokens};
    return gs_visible_to(row_of(j, t), j->step->args.attention.mask, j->step->state->window);
}

/* The first token of a strand that is not before `from`. */
static int first_in_strand(int strand, int from) {
    const int turns = (unsigned)(strand - from / STRETCH) % STRANDS;
    return turns ? (from / STRETCH + turns) * STRETCH : from;
}

static bool sees_strand(gs_range visible, int strand) { return first_in_strand(strand, visible.first) < visible.end; }

static int strands_up_to(int end) { return GS_MIN(GS_CEIL_DIV(end, STRETCH), STRANDS); }

static int head_of(const job *j, int kv_head, int query) { return kv_head * j->group + query % j->group; }

/* A gate follows it, if the step has gates. */
static const float *query_at(const job *j, int kv_head, int query) {
    const int stride = j->layout.sides[GS_KEYS].size * (j->step->args.attention.is_gated ? 2 : 1);
    return gs_row_at(gs_rows_of(j->frame, j->step->in[0]), query / j->group) + head_of(j, kv_head, query) * stride;
}

static void load_queries(const job *j, int kv_head, gs_range own) {
    const side_layout keys = j->layout.sides[GS_KEYS];
    for (int i = 0; i < own.end - own.first; i++) {
        const int t = (own.first + i) / j->group;
        const float *q = query_at(j, kv_head, own.first + i);
        const float scale = gs_score_scale(&j->step->args.attention, row_of(j, t));
        for (int k = 0; k < keys.size; k++) j->w->q[i * keys.width + k] = q[k] * scale;
        j->w->visible[i] = visible_to(j, t);
    }
}

GS_INLINE void weigh_page(const job *j, void *sums, int count, int first, int scores) {
    const float cap = j->step->args.attention.score_cap;
    for (int i = 0; i < count; i++) {
        if (cap) cap_scores(j->w->scores[i], scores, cap);
        mask_scores(j->w->scores[i], scores, j->w->visible[i], first);
        weigh_scores(sum_at(sums, j->width, i), j->width, j->w->scores[i], scores);
    }
}

/* For the queries that have been loaded. Those with a choice are one token's. */
static void attend_strand(const job *j, int kv_head, gs_range own, int strand, void *sums) {
    queries *w = j->w;
    const int t = own.first / j->group, count = own.end - own.first, end = w->visible[count - 1].end;
    const cached_head head = {&j->layout, &j->frame->states[j->step->state->number], row_of(j, t)->sequence, kv_head};
    const side_layout *keys = &j->layout.sides[GS_KEYS];
    const gs_choice choice = choice_of(j, t);
    const int start = first_in_strand(strand, w->visible[0].first);
    const bool reads_across = j->frame->reads_across_pages && j->layout.bytes % PAGE_GROUP == 0;
    if (start >= end) return;
    for (int i = 0; i < count; i++) start_sum(sum_at(sums, j->width, i), j->width, NULL);
    for (int first = start / PAGE * PAGE, next; first < end; first = next) {
        next = first_in_strand(strand, first + PAGE);
        const int filled = GS_MIN(PAGE, end - first);
        const int ahead = next < end ? next : first_in_strand(strand + 1, w->visible[0].first);
        const uint8_t *next_page = ahead < end && !choice.blocks ? page_with(&head, ahead) : NULL;
        const uint8_t *next_run = reads_across ? next_page : NULL;
        const uint8_t *page =
            choice.blocks ? gather_page(&head, &choice, first, filled, w->gathered) : page_with(&head, first);
        memset(w->scores, 0, count * sizeof *w->scores);
        multiply_by(&j->layout, GS_KEYS, page, next_page, w,
                    (dense_product){*w->scores, w->q, NULL, PAGE, keys->width, PAGE, keys->size, .next_run = next_run},
                    count, GS_ROUND_UP(filled, DENSE_COLUMNS));
        if (filled == PAGE) weigh_page(j, sums, count, first, PAGE); /* which unrolls */
        else weigh_page(j, sums, count, first, GS_ROUND_UP(filled, LANES));
        float *values = sum_at(sums, j->width, 0)->values;
        const dense_product weighted = {values, *w->scores, NULL,   floats_in_sum(j->width),
                                        PAGE,   j->width,   filled, .next_run = next_run};
        if (j->layout.sides[GS_VALUES].bytes)
            multiply_by(&j->layout, GS_VALUES, page, next_page, w, weighted, count, j->width);
        else multiply_by_starts_of_keys(&j->layout, page, w, weighted, count);
    }
}

static void start_answer(const job *j, int kv_head, int query, weighted_sum *sum) {
    const float *sinks = gs_floats_of(&j->step->weights[GS_SINKS]);
    start_sum(sum, j->width, sinks ? sinks + head_of(j, kv_head, query) : NULL);
}

static void write_answer(const job *j, int kv_head, int query, const weighted_sum *sum) {
    const int size = j->layout.sides[GS_VALUES].size;
    float *to = gs_row_at(gs_rows_of(j->frame, j->step->out), query / j->group) + head_of(j, kv_head, query) * size;
    const float inverse = 1 / sum->total;
    for (int k = 0; k < size; k++) to[k] = sum->values[k] * inverse;
    if (j->step->args.attention.is_gated)
        apply_gate(to, query_at(j, kv_head, query) + j->layout.sides[GS_KEYS].size, size);
}

static void attend_all_strands(const job *j, int kv_head, gs_range own) {
    queries *w = j->w;
    const int count = own.end - own.first;
    for (int i = 0; i < count; i++) start_answer(j, kv_head, own.first + i, sum_at(w->merged, j->width, i));
    for (int strand = 0; strand < strands_up_to(w->visible[count - 1].end); strand++) {
        attend_strand(j, kv_head, own, strand, w->of_strand);
        for (int i = 0; i < count; i++)
            if (sees_strand(w->visible[i], strand))
                merge_sums(sum_at(w->merged, j->width, i), sum_at(w->of_strand, j->width, i), j->width);
    }
    for (int i = 0; i < count; i++) write_answer(j, kv_head, own.first + i, sum_at(w->merged, j->width, i));
}

/* Strands that are shared out leave their sums in the shared memory, as [strand][KV head][query]. */
static weighted_sum *shared_sum(const job *j, int strand, int kv_head, int query) {
    const size_t queries_of_head = (size_t)gs_step_rows(j->step, j->frame->batch) * j->group;
    return sum_at(j->frame->shared_scratch, j->width,
                  (strand * j->step->state->kv_heads + kv_head) * queries_of_head + query);
}

static void merge_shared_strands(const job *j, gs_worker *worker) {
    const int kv_heads = j->step->state->kv_heads;
    const gs_range mine = gs_share(worker, gs_step_rows(j->step, j->frame->batch) * j->group * kv_heads);
    weighted_sum *sum = sum_at(j->w->merged, j->width, 0);
    for (int i = mine.first; i < mine.end; i++) {
        const int kv_head = i % kv_heads, query = i / kv_heads;
        const gs_range visible = visible_to(j, query / j->group);
        start_answer(j, kv_head, query, sum);
        for (int strand = 0; strand < STRANDS; strand++)
            if (sees_strand(visible, strand)) merge_sums(sum, shared_sum(j, strand, kv_head, query), j->width);
        write_answer(j, kv_head, query, sum);
    }
}

/* Of neighbouring rows of one sequence, or of one token with a choice. Returns their count. */
static int find_runs(const job *j, gs_range *runs) {
    int count = 1;
    runs[0] = (gs_range){0, 1};
    for (int t = 1; t < gs_step_rows(j->step, j->frame->batch); t++) {
        const bool joins = row_of(j, t)->sequence == row_of(j, t - 1)->sequence &&
                           t - runs[count - 1].first < QUERIES && !choice_of(j, t).blocks;
        if (!joins) runs[count++].first = t;
        runs[count - 1].end = t + 1;
    }
    return count;
}

/* How many strands each run's tasks are split into: 1 unless the batch is small and the workers would get few. */
static int strands_to_share(const job *j, int tasks, const gs_worker *worker) {
    const int rows = gs_step_rows(j->step, j->frame->batch);
    if (rows > MOST_SHARED_ROWS || worker->count == 1 || tasks >= GS_TASKS_PER_WORKER * worker->count) return 1;
    int end = 0;
    for (int t = 0; t < rows; t++) end = GS_MAX(end, visible_to(j, t).end);
    return strands_up_to(end);
}

/* A run's queries are shared out too: in whole passes at no cost, and in smaller parts only if workers would idle. */
static int shares_of_a_run(int queries_in_run, int tasks, const gs_worker *worker) {
    const int passes = GS_CEIL_DIV(queries_in_run, QUERIES);
    return GS_MAX(GS_MIN(GS_CEIL_DIV(GS_TASKS_PER_WORKER * worker->count, tasks), passes),
                  GS_CEIL_DIV(worker->count, tasks));
}

static void attention(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const int kv_heads = step->state->kv_heads, group = step->args.attention.heads / kv_heads;
    const head_layout layout = layout_of_head(step->state, frame->cache_types);
    const job j = {step, frame, gs_own_scratch(frame, worker), layout, group, layout.sides[GS_VALUES].width};
    gs_range runs[GS_MAX_BATCH];
    const int count = find_runs(&j, runs), strands = strands_to_share(&j, kv_heads * count, worker);
    const int shares = shares_of_a_run(runs[0].end * group, kv_heads * count * strands, worker);
    for (int task; (task = gs_take_task(worker, kv_heads * shares * count * strands)) >= 0;) {
        const int strand = task % strands, share = task / strands / count % shares;
        const int kv_head = task / strands / count / shares;
        const gs_range run = runs[task / strands % count];
        const int size = GS_CEIL_DIV((run.end - run.first) * group, shares);
        const int start = run.first * group + share * size, end = GS_MIN(start + size, run.end * group);
        for (int first = start; first < end; first += QUERIES) {
            const gs_range own = {first, GS_MIN(first + QUERIES, end)};
            const gs_range seen = {visible_to(&j, first / group).first, visible_to(&j, (own.end - 1) / group).end};
            if (strands > 1 && !sees_strand(seen, strand)) continue;
            load_queries(&j, kv_head, own);
            if (strands == 1) attend_all_strands(&j, kv_head, own);
            else attend_strand(&j, kv_head, own, strand, shared_sum(&j, strand, kv_head, first));
        }
    }
    if (strands == 1) return;
    worker->barrier(worker);
    merge_shared_strands(&j, worker);
}

static gs_scratch scratch(const gs_step *step) {
    const head_layout layout = layout_of_head(step->state, (gs_cache_types){{GS_F32, GS_F32}});
    const size_t sums = (size_t)STRANDS * MOST_SHARED_ROWS * step->args.attention.heads;
    return (gs_scratch){sums * floats_in_sum(layout.sides[GS_VALUES].width) * sizeof(float),
                        sizeof(queries) + (step->in[1].width ? layout.bytes : 0)};
}

const gs_kernel KERNEL(attention) = {attention, scratch};
