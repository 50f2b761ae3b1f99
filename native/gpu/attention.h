/* The KV cache: RoPE writes it, and attention reads it a tile at a time with an online softmax. */
#pragma once

#include <float.h>

#include "gpu/rowwise.h"
#include "plan/indexer.h"

namespace gpu {

struct Cache {
    gs_pages pages;
    gs_cache_types types;
    int kv_heads, head_sizes[GS_CACHE_SIDES];
    int key_bytes, token_bytes; /* equal if there are only keys */

    GS_DEVICE uint8_t *place(int sequence, int kv_head, int index) const {
        return gs_page_of(&pages, sequence, index) +
               (size_t)(kv_head * GS_PAGE_TOKENS + index % GS_PAGE_TOKENS) * token_bytes;
    }

    GS_DEVICE float load(const uint8_t *token, int side, int i) const {
        if (key_bytes == token_bytes) side = GS_KEYS;
        const void *head = token + side * key_bytes;
        if (types.of[side] == GS_F32) return ((const float *)head)[i];
        if (types.of[side] == GS_F16) return from_half(((const gs_half *)head)[i]);
        const gs_q8_0 &block = ((const gs_q8_0 *)head)[i / WARP];
        return from_half(block.d) * (float)block.codes[i % WARP];
    }

    /* A warp stores 32 neighbouring values together. Those past the head are 0. */
    GS_DEVICE void store(uint8_t *token, int side, int i, float value) const {
        void *head = token + side * key_bytes;
        const gs_half d =
            types.of[side] == GS_Q8_0 ? to_half(largest_lane(fabs(value)) / 127 + sum_of_lanes(0 * value)) : 0;
        if (i >= head_sizes[side]) return;
        if (types.of[side] == GS_F32) ((float *)head)[i] = value;
        else if (types.of[side] == GS_F16) ((gs_half *)head)[i] = to_half(value);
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
    gs_rope_args args;
    const float *q_gain, *k_gain;
    const gs_row *rows;
    gs_rows qk, v, angles;
    int pairs;

    GS_DEVICE void prepare(float *head, const float *gain, Shared &sum) const {
        const Norming norming = {gain, nullptr, {args.epsilon, false}, 1, false};
        if (gain) norming.apply(head, head, args.head_size, sum);
        sync_group();
        for (int i = thread_index(); i < pairs; i += THREADS) {
            const float *turn = gs_row_at(angles, group_x()) + 2 * i;
            const int first = args.unrotated + (args.neox_rope ? i : 2 * i),
                      second = first + (args.neox_rope ? pairs : 1);
            const float x = head[first], y = head[second];
            head[first] = x * turn[0] - y * turn[1];
            head[second] = x * turn[1] + y * turn[0];
        }
        sync_group();
    }

    GS_DEVICE void operator()(Shared &sum) const {
        const int cached = group_y() - args.heads; /* below 0 for Q */
        const int side = cached < kv_heads ? GS_KEYS : GS_VALUES, kv_head = cached - side * kv_heads;
        const int gates_before = args.is_gated ? GS_MIN(group_y(), args.heads) : 0;
        float *head = side == GS_KEYS ? gs_row_at(qk, group_x()) + (group_y() + gates_before) * args.head_size
                                      : gs_row_at(v, group_x()) + kv_head * head_sizes[GS_VALUES];
        if (side == GS_KEYS) prepare(head, cached < 0 ? q_gain : k_gain, sum);
        if (cached < 0) return;
        const gs_row &row = rows[group_x()];
        for (int i = thread_index(); i < GS_ROUND_UP(head_sizes[side], THREADS); i += THREADS)
            store(place(row.sequence, kv_head, row.index), side, i, i < head_sizes[side] ? head[i] : 0);
    }
};

/* A softmax so far: the sums that go with it are weighted by e^(score - highest). */
struct Softmax {
    float highest, total;
};

/* What a head's value is divided by: 1 over the sigmoid of its gate, which follows the head in the row of Q. */
GS_DEVICE float gate_divisor(const gs_attention_args &args, const float *q_row, int head, int size, int i) {
    return args.is_gated ? 1 + exp(-q_row[(2 * head + 1) * size + i]) : 1;
}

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
    static_assert(KEYS == GS_PAGE_TOKENS, "a tile is a page of the cache");
    gs_attention_args args;
    int window;
    const gs_row *rows;
    gs_rows in, out; /* a row of `out` is [head][split][value] */
    int tokens, splits;
    Softmax *softmaxes; /* [token][head][split], if there are several splits */
    const float *sinks;
    gs_rows chosen; /* by an indexer, if there is a count */
    int chosen_count;

    /* With a choice, the keys are counted by their places in it. */
    struct Tile {
        const uint8_t *place; /* of the first key, without a choice */
        int first, count, sequence;
        gs_choice choice;
    };

    GS_DEVICE gs_choice choice_of(int token) const {
        return gs_choice_of(chosen, chosen_count, args.block_tokens, rows, token);
    }

    GS_DEVICE gs_range visible_to(int token) const {
        const gs_choice choice = choice_of(token);
        return choice.blocks ? gs_range{0, choice.tokens} : gs_visible_to(rows + token, args.mask, window);
    }

    GS_DEVICE const uint8_t *key_in(const Tile &tile, int key) const {
        if (!tile.choice.blocks) return tile.place + key * token_bytes;
        return place(tile.sequence, group_y(), gs_chosen_token(&tile.choice, tile.first + key));
    }

    /* Zeros stand for what lies past the tile or the head. */
    GS_DEVICE void load_chunk(Shared &shared, const Tile &tile, int side, int chunk) const {
        sync_group();
        for (int key = thread_index() / CHUNK, i = thread_index() % CHUNK; key < KEYS; key += THREADS / CHUNK) {
            const bool exists = key < tile.count && chunk + i < head_sizes[side];
            shared.cached[key][i] = exists ? load(key_in(tile, key), side, chunk + i) : 0;
        }
    }

    GS_DEVICE void score(Shared &shared, const Tile &tile, const float *q, float scale, bool is_active,
                         float (&scores)[EACH]) const {
        const int query = thread_index() / LANES, lane = thread_index() % LANES;
        for (int chunk = 0; chunk < head_sizes[GS_KEYS]; chunk += CHUNK) {
            const int depth = GS_MIN(CHUNK, head_sizes[GS_KEYS] - chunk);
            load_chunk(shared, tile, GS_KEYS, chunk);
            for (int i = lane; i < depth; i += LANES) shared.ours[query][i] = q[chunk + i] * scale;
            sync_group();
            if (!is_active) continue;
            for (int i = 0; i < depth; i++) {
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
            if (args.score_cap) scores[j] = args.score_cap * tanh(scores[j] / args.score_cap);
            if (index < seen.first || index >= seen.end) scores[j] = -INFINITY;
            highest = fmax(highest, scores[j]);
        }
        highest = largest_lane<LANES>(highest);
        sync_group();
        GS_UNROLL
        for (int j = 0; j < EACH; j++) {
            const float weight = exp(scores[j] - highest);
            shared.ours[query][lane + j * LANES] = weight;
            total += weight;
        }
        const float shrink = exp(softmax.highest - highest);
        softmax = {highest, softmax.total * shrink + sum_of_lanes<LANES>(total)};
        return shrink;
    }

    GS_DEVICE void add_values(Shared &shared, const Tile &tile, bool is_active, float shrink,
                              float (&sums)[CHUNKS][EACH]) const {
        const int query = thread_index() / LANES, lane = thread_index() % LANES;
        GS_UNROLL
        for (int c = 0; c < CHUNKS; c++) {
            if (c * CHUNK >= head_sizes[GS_VALUES]) break;
            load_chunk(shared, tile, GS_VALUES, c * CHUNK);
            sync_group();
            GS_UNROLL
            for (int j = 0; j < EACH; j++) sums[c][j] *= shrink;
            if (!is_active) continue;
            for (int key = 0; key < tile.count; key++) {
                GS_UNROLL
                for (int j = 0; j < EACH; j++)
                    sums[c][j] = fma(shared.ours[query][key], shared.cached[key][lane + j * LANES], sums[c][j]);
            }
        }
    }

    GS_DEVICE void operator()(Shared &shared) const {
        const int group = args.heads / kv_heads, lane = thread_index() % LANES;
        const int first_query = group_x() * QUERIES, last_query = GS_MIN(first_query + QUERIES, tokens * group) - 1;
        const int wanted = first_query + thread_index() / LANES, query = GS_MIN(wanted, last_query);
        const int token = query / group, head = group_y() * group + query % group;
        const float *q = gs_row_at(in, token) + head * head_sizes[GS_KEYS] * (args.is_gated ? 2 : 1);
        const float scale = gs_score_scale(&args, rows + token);
        Softmax softmax = {-FLT_MAX, 0}; /* finite, for a first tile that the query does not see */
        if (sinks && !group_z()) softmax = {sinks[head], 1};
        float sums[CHUNKS][EACH] = {};
        /* Consecutive tokens of one sequence share a pass over its cache, until they have choices of their own. */
        for (int first = first_query / group, last; first <= last_query / group; first = last + 1) {
            last = first;
            while (last < last_query / group && rows[last + 1].sequence == rows[first].sequence &&
                   !choice_of(last + 1).blocks)
                last++;
            const bool is_active = wanted == query && token >= first && token <= last;
            const gs_range seen = is_active ? visible_to(token) : gs_range{};
            const int start = visible_to(first).first / KEYS * KEYS, end = visible_to(last).end;
            for (int key = start + group_z() * KEYS; key < end; key += splits * KEYS) {
                const Tile tile = {place(rows[first].sequence, group_y(), key), key, GS_MIN(KEYS, end - key),
                                   rows[first].sequence, choice_of(first)};
                float scores[EACH] = {};
                score(shared, tile, q, scale, is_active, scores);
                add_values(shared, tile, is_active, weigh(shared, tile, seen, scores, softmax), sums);
            }
        }
        if (wanted != query) return;
        const int result = head * splits + group_z(), size = head_sizes[GS_VALUES];
        if (splits > 1 && !lane) softmaxes[token * args.heads * splits + result] = softmax;
        GS_UNROLL
        for (int j = 0; j < CHUNKS * EACH; j++)
            if (const int i = lane + j * LANES; i < size)
                gs_row_at(out, token)[result * size + i] =
                    sums[j / EACH][j % EACH] /
                    (splits > 1 ? 1 : softmax.total * gate_divisor(args, gs_row_at(in, token), head, size, i));
    }
};

/* Groups take tokens along x, and heads along y. */
struct JoinSplits {
    static constexpr int THREADS = 64;
    using Shared = Nothing;
    const Softmax *softmaxes;
    const float *sums;
    gs_rows in, out;
    gs_attention_args args;
    int splits, value_size;

    GS_DEVICE void operator()(Shared &) const {
        const int first = (group_x() * args.heads + group_y()) * splits;
        float highest = -FLT_MAX;
        for (int s = first; s < first + splits; s++) highest = fmax(highest, softmaxes[s].highest);
        for (int i = thread_index(); i < value_size; i += THREADS) {
            float sum = 0, total = 0;
            for (int s = first; s < first + splits; s++) {
                const float weight = exp(softmaxes[s].highest - highest);
                sum += weight * sums[s * value_size + i];
                total += weight * softmaxes[s].total;
            }
            gs_row_at(out, group_x())[group_y() * value_size + i] =
                sum / (total * gate_divisor(args, gs_row_at(in, group_x()), group_y(), value_size, i));
        }
    }
};

inline Cache cache_of(const gs_device_frame &frame, const gs_state *state) {
    if (!state) return {};
    const int key_bytes = (int)gs_cached_bytes(state, frame.cache_types, GS_KEYS);
    const int value_bytes = (int)gs_cached_bytes(state, frame.cache_types, GS_VALUES);
    return {frame.states[state->number],
            frame.cache_types,
            state->kv_heads,
            {state->head_sizes[GS_KEYS], state->head_sizes[GS_VALUES]},
            key_bytes,
            key_bytes + value_bytes};
}

inline void start_rope(Launcher &launch, const gs_step &step) {
    const Rope kernel = {cache_of(launch.frame, step.state),
                         step.args.rope,
                         gs_floats_of(&step.weights[GS_Q_GAIN]),
                         gs_floats_of(&step.weights[GS_K_GAIN]),
                         launch.frame.rows,
                         launch.rows(step.out),
                         launch.rows(step.in[1]),
                         launch.rows(step.in[2]),
                         step.in[2].width / 2};
    launch(kernel, launch.frame.count,
           kernel.args.heads + (step.state ? gs_stored_sides(step.state) * kernel.kv_heads : 0));
}

/* The most tokens that one of the rows sees. */
inline int longest_visible(const gs_device_frame &frame, gs_mask mask, int window) {
    int longest = 0;
    for (int t = 0; t < frame.count; t++) {
        const gs_range seen = gs_visible_to(&frame.host_rows[t], mask, window);
        longest = GS_MAX(longest, seen.end - seen.first);
    }
    return longest;
}

inline void start_attention(Launcher &launch, const gs_step &step) {
    constexpr int ENOUGH_GROUPS = 512, MOST_RESULTS = ENOUGH_GROUPS * Attend::QUERIES;
    const gs_device_frame &frame = launch.frame;
    const gs_attention_args args = step.args.attention;
    const int kv_heads = step.state->kv_heads, size = step.state->head_sizes[GS_VALUES], window = step.state->window;
    const int query_groups = GS_CEIL_DIV(frame.count * (args.heads / kv_heads), Attend::QUERIES);
    const int tiles = longest_visible(frame, args.mask, window) / Attend::KEYS;
    const int splits = GS_MAX(GS_MIN(ENOUGH_GROUPS / (query_groups * kv_heads), tiles), 1);
    Softmax *softmaxes = launch.take<Softmax>(MOST_RESULTS);
    const gs_rows sums = {launch.take<float>(MOST_RESULTS * size), (size_t)args.heads * splits * size};
    const gs_rows out = launch.rows(step.out);
    launch(Attend{cache_of(frame, step.state), args, window, frame.rows, launch.rows(step.in[0]),
                  splits > 1 ? sums : out, frame.count, splits, softmaxes, gs_floats_of(&step.weights[GS_SINKS]),
                  launch.rows(step.in[1]), step.in[1].width},
           query_groups, kv_heads, splits);
    if (splits > 1)
        launch(JoinSplits{softmaxes, sums.first, launch.rows(step.in[0]), out, args, splits, size}, frame.count,
               args.heads);
}

} // namespace gpu
