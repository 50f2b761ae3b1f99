/* RoPE, which also writes the KV cache. */
#include "cpu/cache.h"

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

/* Returns the scale. It is not finite if a value is not. */
static gs_half round_to_bytes(const float *values, int count, int8_t *codes, int step) {
    vfloat largest = splat(0), poison = splat(0);
    for (int i = 0; i < count; i += LANES) {
        const vfloat v = load_some(values + i, count - i);
        largest = larger(largest, magnitude(v)), poison += v * 0;
    }
    const gs_half scale = gs_half_from_float(largest_lane(largest) / 127 + sum_of_lanes(poison));
    for (int i = 0; i < count; i += LANES) {
        const vint rounded = nearest_int(clamp(load_some(values + i, count - i) / gs_half_to_float(scale), -127, 127));
        for (int lane = 0; lane < LANES; lane++) codes[(i + lane) * step] = (int8_t)rounded[lane];
    }
    return scale;
}

GS_INLINE void cache_head(const page_layout *p, int side, uint8_t *page, int slot, const float *head, int size) {
    const int first = side == KEYS ? slot : slot * p->width, step = side == KEYS ? PAGE : 1;
    void *to = page + side * p->bytes[KEYS];
    for (int i = 0; p->types[side] == GS_F32 && i < size; i++) ((float *)to)[first + i * step] = head[i];
    for (int i = 0; p->types[side] == GS_F16 && i < size; i += LANES) {
        gs_half halves[LANES];
        store_halves(halves, load_some(head + i, size - i));
        for (int lane = 0; lane < LANES; lane++) ((gs_half *)to)[first + (i + lane) * step] = halves[lane];
    }
    for (int i = 0; p->types[side] == GS_Q8_0 && i < size; i += RUN) {
        gs_half *scales = (gs_half *)((int8_t *)to + PAGE * p->width);
        scales[i / RUN * PAGE + slot] =
            round_to_bytes(head + i, GS_MIN(RUN, size - i), (int8_t *)to + first + i * step, step);
    }
}

void gs_rope(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_attention *a = &frame->plan->attention;
    const int tokens = frame->batch->count, group = a->heads / a->kv_heads;
    const gs_step q_norm = {.epsilon = step->epsilon, .gain = step->q_gain};
    const gs_step k_norm = {.epsilon = step->epsilon, .gain = step->k_gain};
    const page_layout pages = layout_of_pages(frame);
    const gs_range mine = gs_share(worker, a->kv_heads * tokens);
    for (int item = mine.first; item < mine.end; item++) {
        const int kv_head = item / tokens, t = item % tokens;
        const gs_row *row = &frame->batch->rows[t];
        const float *turn = gs_frame_row(frame, step->in, t);
        float *q = gs_frame_row(frame, step->out, t), *key = q + (a->heads + kv_head) * a->head_size;
        for (int head = kv_head * group; head < (kv_head + 1) * group; head++)
            prepare_head(a, &q_norm, turn, q + head * a->head_size);
        prepare_head(a, &k_norm, turn, key);
        uint8_t *page = page_of(frame, &pages, row->sequence, step->layer, kv_head, row->index);
        cache_head(&pages, KEYS, page, row->index % PAGE, key, a->head_size);
        cache_head(&pages, VALUES, page, row->index % PAGE, key + a->kv_heads * a->head_size, a->head_size);
    }
}
