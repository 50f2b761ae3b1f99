/* The KV cache: RoPE writes it, and attention reads it a tile at a time with an online softmax. */
#pragma once

#include <float.h>

#include "gpu/rowwise.h"

namespace gpu {

struct Cache {
    gs_attention a;
    uint8_t *memory;
    gs_cache_shape shape;
    int key_bytes, token_bytes;

    GS_DEVICE uint8_t *place(int sequence, int kv_head, int index) const {
        return memory + (((size_t)sequence * a.kv_heads + kv_head) * shape.length + index) * token_bytes;
    }

    /* Side 0 is the key, and side 1 the value. */
    GS_DEVICE float load(const uint8_t *token, int side, int i) const {
        const void *head = token + side * key_bytes;
        if (shape.types[side] == GS_F32) return ((const float *)head)[i];
        if (shape.types[side] == GS_F16) return from_half(((const gs_half *)head)[i]);
        const gs_q8_0 &block = ((const gs_q8_0 *)head)[i / WARP];
        return from_half(block.d) * (float)block.codes[i % WARP];
    }

    /* A warp stores 32 neighbouring values together. Those past the head are 0. */
    GS_DEVICE void store(uint8_t *token, int side, int i, float value) const {
        void *head = token + side * key_bytes;
        const gs_half d =
            shape.types[side] == GS_Q8_0 ? to_half(largest_lane(fabs(value)) / 127 + sum_of_lanes(0 * value)) : 0;
        if (i >= a.head_size) return;
        if (shape.types[side] == GS_F32) ((float *)head)[i] = value;
        else if (shape.types[side] == GS_F16) ((gs_half *)head)[i] = to_half(value);
        else {
            gs_q8_0 &block = ((gs_q8_0 *)head)[i / WARP];
            if (i % WARP == 0) block.d = d;
            block.codes[i % WARP] = (int8_t)fmax(-fmax(-rint(value / from_half(d)), -127.f), -127.f);
        }
    }
};

/* Groups take tokens along x, and along y the heads of Q, K and V. */
struct Rope : Cache {
    static constexpr int THREADS = 64;
    using Shared = GroupSum<THREADS>;
    gs_step step;
    const gs_row *rows;
    const float *angles;
    float *qkv;

    GS_DEVICE void operator()(Shared &sum) const {
        const int head = group_y(), cached = head - a.heads;
        float *values = qkv + ((size_t)group_x() * (a.heads + 2 * a.kv_heads) + head) * a.head_size;
        if (cached < a.kv_heads) {
            const Norming norming = {cached < 0 ? step.q_gain : step.k_gain, nullptr, step.epsilon};
            if (norming.gain) norming.apply(values, values, a.head_size, sum);
            sync_group();
            for (int i = thread_index(); i < a.rope_pairs; i += THREADS) {
                const float *turn = angles + ((size_t)group_x() * a.rope_pairs + i) * 2;
                const int first = a.pairs_apart ? i : 2 * i, second = first + (a.pairs_apart ? a.rope_pairs : 1);
                const float x = values[first], y = values[second];
                values[first] = x * turn[0] - y * turn[1];
                values[second] = x * turn[1] + y * turn[0];
            }
            sync_group();
        }
        if (cached < 0) return;
        const gs_row &row = rows[group_x()];
        for (int i = thread_index(); i < GS_ROUND_UP(a.head_size, THREADS); i += THREADS)
            store(place(row.sequence, cached % a.kv_heads, row.index), cached / a.kv_heads, i,
                  i < a.head_size ? values[i] : 0);
    }
};

/* A softmax so far: the sums that go with it are weighted by e^(score - highest). */
struct Softmax {
    float highest, total;
};

/* Query i of a KV head is head i % group of its group, in token i / group. Groups take QUERIES of them along x, and KV
 * heads along y. Few queries would leave most of a GPU idle, so along z the keys are split too.
 *
 * LANES threads share a query. Each has EACH of a tile's keys, and then EACH of every CHUNK values of the head. */
struct Attend : Cache {
    static constexpr int QUERIES = 16, LANES = 16, THREADS = QUERIES * LANES, EACH = 4;
    static constexpr int KEYS = LANES * EACH, CHUNK = KEYS, CHUNKS = GS_MAX_HEAD_SIZE / CHUNK;
    struct Shared {
        float ours[QUERIES][CHUNK + 1]; /* a chunk of the queries, and later the keys' weights */
        float cached[KEYS][CHUNK + 1];  /* a chunk of the keys, and later of the values */
    };
    gs_step step;
    const gs_row *rows;
    const float *in;
    float *out; /* [token][head][split][head_size] */
    int in_width, tokens, splits;
    Softmax *softmaxes; /* [token][head][split], if there are several splits */

    struct Tile {
        const uint8_t *place; /* of the first key */
        int first, count;
    };

    /* Zeros stand for what lies past the tile or the head. */
    GS_DEVICE void load_chunk(Shared &shared, const Tile &tile, int side, int chunk) const {
        sync_group();
        for (int key = thread_index() / CHUNK, i = thread_index() % CHUNK; key < KEYS; key += THREADS / CHUNK) {
            const bool exists = key < tile.count && chunk + i < a.head_size;
            shared.cached[key][i] = exists ? load(tile.place + key * token_bytes, side, chunk + i) : 0;
        }
    }

    GS_DEVICE void score(Shared &shared, const Tile &tile, const float *q, bool is_active,
                         float (&scores)[EACH]) const {
        const int query = thread_index() / LANES, lane = thread_index() % LANES;
        for (int chunk = 0; chunk < a.head_size; chunk += CHUNK) {
            const int depth = GS_MIN(CHUNK, a.head_size - chunk);
            load_chunk(shared, tile, 0, chunk);
            for (int i = lane; i < depth; i += LANES) shared.ours[query][i] = q[chunk + i] * a.scale;
            sync_group();
            for (int i = 0; is_active && i < depth; i++) {
                GS_UNROLL
                for (int j = 0; j < EACH; j++)
                    scores[j] = fma(shared.ours[query][i], shared.cached[lane + j * LANES][i], scores[j]);
            }
        }
    }

    /* Leaves the weights in the group's memory, and returns the factor for the sums so far. */
    GS_DEVICE float weigh(Shared &shared, const Tile &tile, gs_range seen, float (&scores)[EACH],
                          Softmax &softmax) const {
        const int query = thread_index() / LANES, lane = thread_index() % LANES;
        float highest = softmax.highest, total = 0;
        GS_UNROLL
        for (int j = 0; j < EACH; j++) {
            const int index = tile.first + lane + j * LANES;
            if (index < seen.first || index >= seen.end) scores[j] = -INFINITY;
            highest = fmax(highest, scores[j]);
        }
        highest = largest_lane<LANES>(highest);
        sync_group();
        GS_UNROLL
        for (int j = 0; j < EACH; j++) total += shared.ours[query][lane + j * LANES] = exp(scores[j] - highest);
        const float shrink = exp(softmax.highest - highest);
        softmax = {highest, softmax.total * shrink + sum_of_lanes<LANES>(total)};
        return shrink;
    }

    GS_DEVICE void add_values(Shared &shared, const Tile &tile, bool is_active, float shrink,
                              float (&sums)[CHUNKS][EACH]) const {
        const int query = thread_index() / LANES, lane = thread_index() % LANES;
        GS_UNROLL
        for (int c = 0; c < CHUNKS; c++) {
            if (c * CHUNK >= a.head_size) break;
            load_chunk(shared, tile, 1, c * CHUNK);
            sync_group();
            GS_UNROLL
            for (int j = 0; j < EACH; j++) sums[c][j] *= shrink;
            for (int key = 0; is_active && key < tile.count; key++) {
                GS_UNROLL
                for (int j = 0; j < EACH; j++)
                    sums[c][j] = fma(shared.ours[query][key], shared.cached[key][lane + j * LANES], sums[c][j]);
            }
        }
    }

    GS_DEVICE void operator()(Shared &shared) const {
        const int group = a.heads / a.kv_heads, lane = thread_index() % LANES;
        const int first_query = group_x() * QUERIES, last_query = GS_MIN(first_query + QUERIES, tokens * group) - 1;
        const int wanted = first_query + thread_index() / LANES, query = GS_MIN(wanted, last_query);
        const int token = query / group, head = group_y() * group + query % group;
        const float *q = in + (size_t)token * in_width + head * a.head_size;
        Softmax softmax = {-FLT_MAX, 0}; /* finite, for a first tile that the query does not see */
        float sums[CHUNKS][EACH] = {};
        /* Consecutive tokens of one sequence share a pass over its cache. */
        for (int first = first_query / group, last; first <= last_query / group; first = last + 1) {
            for (last = first; last < last_query / group && rows[last + 1].sequence == rows[first].sequence;) last++;
            const bool is_active = wanted == query && token >= first && token <= last;
            const gs_range seen = is_active ? gs_seen_by(&step, rows + token) : gs_range{};
            const int end = gs_seen_by(&step, rows + last).end;
            for (int key = gs_seen_by(&step, rows + first).first + group_z() * KEYS; key < end; key += splits * KEYS) {
                const Tile tile = {place(rows[first].sequence, group_y(), key), key, GS_MIN(KEYS, end - key)};
                float scores[EACH] = {};
                score(shared, tile, q, is_active, scores);
                add_values(shared, tile, is_active, weigh(shared, tile, seen, scores, softmax), sums);
            }
        }
        if (wanted != query) return;
        const size_t result = ((size_t)token * a.heads + head) * splits + group_z();
        if (splits > 1 && !lane) softmaxes[result] = softmax;
        GS_UNROLL
        for (int j = 0; j < CHUNKS * EACH; j++)
            if (const int i = lane + j * LANES; i < a.head_size)
                out[result * a.head_size + i] = sums[j / EACH][j % EACH] / (splits > 1 ? 1 : softmax.total);
    }
};

/* A group takes one head of one token. */
struct JoinSplits {
    static constexpr int THREADS = 64;
    using Shared = Nothing;
    const Softmax *softmaxes;
    const float *sums;
    float *out;
    int splits, head_size;

    GS_DEVICE void operator()(Shared &) const {
        const int first = group_x() * splits;
        float highest = -FLT_MAX;
        for (int s = first; s < first + splits; s++) highest = fmax(highest, softmaxes[s].highest);
        for (int i = thread_index(); i < head_size; i += THREADS) {
            float sum = 0, total = 0;
            for (int s = first; s < first + splits; s++) {
                const float weight = exp(softmaxes[s].highest - highest);
                sum += weight * sums[s * head_size + i], total += weight * softmaxes[s].total;
            }
            out[group_x() * head_size + i] = sum / total;
        }
    }
};

inline Cache cache_of(const gs_device_frame &frame) {
    const gs_attention &a = frame.plan->attention;
    const int key_bytes = (int)gs_cached_bytes(&frame.shape, a.head_size, 0);
    return {a, (uint8_t *)frame.cache, frame.shape, key_bytes,
            key_bytes + (int)gs_cached_bytes(&frame.shape, a.head_size, 1)};
}

inline void rope(Launcher &launch, const gs_step &step) {
    const Rope kernel = {cache_of(launch.frame), step, launch.frame.rows, launch.buffer(step.in),
                         launch.buffer(step.out)};
    launch(kernel, launch.frame.count, kernel.a.heads + 2 * kernel.a.kv_heads);
}

inline void attend(Launcher &launch, const gs_step &step) {
    constexpr int ENOUGH_GROUPS = 512, MOST_RESULTS = ENOUGH_GROUPS * Attend::QUERIES;
    const gs_device_frame &frame = launch.frame;
    const gs_attention &a = frame.plan->attention;
    const int blocks = GS_CEIL_DIV(frame.count * (a.heads / a.kv_heads), Attend::QUERIES);
    const int splits = GS_MAX(GS_MIN(ENOUGH_GROUPS / (blocks * a.kv_heads), frame.longest / Attend::KEYS), 1);
    Softmax *softmaxes = launch.take<Softmax>(MOST_RESULTS);
    float *sums = launch.take<float>(MOST_RESULTS * a.head_size), *out = launch.buffer(step.out);
    launch(Attend{cache_of(frame), step, frame.rows, launch.buffer(step.in), splits > 1 ? sums : out,
                  launch.width(step.in), frame.count, splits, softmaxes},
           blocks, a.kv_heads, splits);
    if (splits > 1) launch(JoinSplits{softmaxes, sums, out, splits, a.head_size}, frame.count * a.heads);
}

} // namespace gpu
