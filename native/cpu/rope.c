/* RoPE, which also writes the KV cache. */
#include "cpu/cache.h"

GS_INLINE void rotate(float *head, const float *restrict turn, int pairs, int stride, int gap) {
    for (int i = 0; i < pairs; i++) {
        float *first = head + i * stride;
        const float x = first[0], y = first[gap];
        first[0] = x * turn[2 * i] - y * turn[2 * i + 1];
        first[gap] = x * turn[2 * i + 1] + y * turn[2 * i];
    }
}

static void prepare_head(const gs_step *step, int gain_slot, const float *turn, float *head) {
    const gs_rope_args *args = &step->args.rope;
    const gs_norm norm = {gs_floats_of(&step->weights[gain_slot]), .args = {args->epsilon}, .scale = 1};
    const int pairs = step->in[2].width / 2;
    if (norm.gain) gs_norm_row(&norm, head, head, args->head_size);
    if (args->neox_rope) rotate(head + args->unrotated, turn, pairs, 1, pairs);
    else rotate(head + args->unrotated, turn, pairs, 2, 1);
}

/* Returns the scale. It is not finite if a value is not. */
static gs_half round_to_bytes(const float *values, int count, int8_t *codes, int stride) {
    vfloat largest = splat(0), poison = splat(0);
    for (int i = 0; i < count; i += LANES) {
        const vfloat v = load_some(values + i, count - i);
        largest = larger(largest, magnitude(v));
        poison += v * 0;
    }
    const gs_half scale = gs_half_from_float(largest_lane(largest) / 127 + sum_of_lanes(poison));
    for (int i = 0; i < count; i += LANES) {
        const vint rounded = nearest_int(clamp(load_some(values + i, count - i) / gs_half_to_float(scale), -127, 127));
        for (int lane = 0; lane < LANES; lane++) codes[(i + lane) * stride] = (int8_t)rounded[lane];
    }
    return scale;
}

GS_INLINE void cache_side(const cached_head *head, int side, int index, const float *values) {
    const side_layout *layout = &head->layout->sides[side];
    const int slot = index % PAGE, size = layout->size;
    const int first = side == GS_KEYS ? slot : slot * layout->width, stride = side == GS_KEYS ? PAGE : 1;
    void *page = page_with(head, index) + layout->offset;
    if (layout->type == GS_F32) {
        for (int i = 0; i < size; i++) ((float *)page)[first + i * stride] = values[i];
    } else if (layout->type == GS_F16) {
        for (int i = 0; i < size; i += LANES) {
            gs_half halves[LANES];
            store_halves(halves, load_some(values + i, size - i));
            for (int lane = 0; lane < LANES; lane++) ((gs_half *)page)[first + (i + lane) * stride] = halves[lane];
        }
    } else {
        int8_t *codes = page;
        gs_half *scales = (gs_half *)(codes + PAGE * layout->width);
        for (int i = 0; i < size; i += RUN)
            scales[i / RUN * PAGE + slot] =
                round_to_bytes(values + i, GS_MIN(RUN, size - i), codes + first + i * stride, stride);
    }
}

/* A head lies a whole row from the same one of the next token, too far for the CPU's own prefetcher. */
GS_INLINE void prefetch_later_token(const float *head, int size, gs_view view) {
    enum { TOKENS_AHEAD = 6 };
    const uintptr_t later = (uintptr_t)head + TOKENS_AHEAD * sizeof *head * view.stride;
    for (size_t at = 0; at < size * sizeof *head; at += CACHE_LINE) __builtin_prefetch((const void *)(later + at));
}

/* An item is one token's KV head with its heads of Q. Without a cache, it is one head of Q. */
static void rope(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const gs_state *cache = step->state;
    const int heads = step->args.rope.heads, size = step->args.rope.head_size;
    const int q_stride = step->args.rope.is_gated ? 2 * size : size;
    const int groups = cache ? cache->kv_heads : heads, group_size = heads / groups;
    const int tokens = gs_step_rows(step, frame->batch);
    const head_layout layout = cache ? layout_of_head(cache, frame->cache_types) : (head_layout){0};
    const gs_range mine = gs_share(worker, groups * tokens);
    for (int item = mine.first; item < mine.end; item++) {
        const int group = item / tokens, t = item % tokens;
        const float *turn = gs_rows_in(frame->buffers, step->in[2], frame->first_row + t).first;
        float *q = gs_row_at(gs_rows_of(frame, step->out), t);
        for (int head = group * group_size; head < (group + 1) * group_size; head++)
            prepare_head(step, GS_Q_GAIN, turn, q + head * q_stride);
        if (!cache) continue;
        float *key = q + heads * q_stride + group * size;
        prefetch_later_token(key, size, step->out);
        prepare_head(step, GS_K_GAIN, turn, key);
        const gs_row *row = &frame->batch->rows[t];
        const cached_head head = {&layout, &frame->states[cache->number], row->sequence, group};
        cache_side(&head, GS_KEYS, row->index, key);
        if (cache->has_only_keys) continue;
        const float *value = gs_row_at(gs_rows_of(frame, step->in[1]), t) + group * cache->head_sizes[GS_VALUES];
        prefetch_later_token(value, cache->head_sizes[GS_VALUES], step->in[1]);
        cache_side(&head, GS_VALUES, row->index, value);
    }
}

const gs_kernel KERNEL(rope) = {rope};
