/* The indexer: it keeps the new keys, scores every block, and chooses. Groups take tokens along x. */
#pragma once

#include "gpu/groups.h"
#include "plan/indexer.h"

namespace gpu {

struct BlockKeys {
    gs_pages pages;
    const gs_row *rows;
    int block_tokens, size, wanted;

    GS_DEVICE int blocks() const { return gs_ended_blocks(rows + group_x(), block_tokens); }
    GS_DEVICE float *key(int block) const {
        return gs_block_key(&pages, rows[group_x()].sequence, block, block_tokens, size);
    }
};

struct KeepBlockKey : BlockKeys {
    static constexpr int THREADS = 64;
    using Shared = Nothing;
    gs_rows in;

    GS_DEVICE void operator()(Shared &) const {
        if (!gs_ends_block(rows + group_x(), block_tokens)) return;
        for (int i = thread_index(); i < size; i += THREADS) key(blocks() - 1)[i] = gs_row_at(in, group_x())[i];
    }
};

/* Along y, a group takes BLOCKS blocks, and a warp one of them at a time. */
struct ScoreBlocks : BlockKeys {
    static constexpr int WARPS = 4, THREADS = WARPS * WARP, BLOCKS = 512;
    using Shared = Nothing;
    gs_rows queries, scores;
    int heads;

    GS_DEVICE void operator()(Shared &) const {
        if (blocks() <= wanted) return;
        const int lane = thread_index() % WARP, end = GS_MIN((group_y() + 1) * BLOCKS, blocks());
        for (int block = group_y() * BLOCKS + thread_index() / WARP; block < end; block += WARPS) {
            const float *own = key(block), *query = gs_row_at(queries, group_x());
            float score = 0;
            for (int head = 0; head < heads; head++) {
                float dot = 0;
                for (int i = lane; i < size; i += WARP) dot = fma(query[head * size + i], own[i], dot);
                dot = sum_of_lanes(dot);
                score += dot > 0 ? dot : 0;
            }
            if (!lane) gs_row_at(scores, group_x())[block] = score;
        }
    }
};

/* No score is negative, so their bits are in their order. The lowest one that is chosen is found bit by bit. Each
 * thread then writes those of a run of blocks, after the earlier threads'. */
struct ChooseBlocks : BlockKeys {
    static constexpr int THREADS = 128;
    struct Shared {
        GroupSum<THREADS> sum;
        int above[THREADS], tied[THREADS];
    };
    gs_rows scores, out;

    GS_DEVICE uint32_t lowest_chosen(const uint32_t *bits, Shared &shared) const {
        const int count = blocks();
        uint32_t lowest = 0;
        for (uint32_t bit = 1u << 30; bit; bit >>= 1) {
            int reaching = 0;
            for (int block = thread_index(); block < count; block += THREADS) reaching += bits[block] >= (lowest | bit);
            if (shared.sum((float)reaching) >= (float)wanted) lowest |= bit;
        }
        return lowest;
    }

    GS_DEVICE void operator()(Shared &shared) const {
        float *chosen = gs_row_at(out, group_x());
        const int own = thread_index();
        if (blocks() <= wanted) {
            for (int i = own; i < wanted; i += THREADS) chosen[i] = (float)i;
            return;
        }
        const uint32_t *bits = (const uint32_t *)gs_row_at(scores, group_x()), lowest = lowest_chosen(bits, shared);
        const int length = GS_CEIL_DIV(blocks(), THREADS), first = own * length, end = GS_MIN(first + length, blocks());
        shared.above[own] = shared.tied[own] = 0;
        for (int block = first; block < end; block++) {
            shared.above[own] += bits[block] > lowest;
            shared.tied[own] += bits[block] == lowest;
        }
        sync_group();
        int room_for_ties = wanted, above_before = 0, tied_before = 0;
        for (int other = 0; other < THREADS; other++) {
            room_for_ties -= shared.above[other];
            above_before += other < own ? shared.above[other] : 0;
            tied_before += other < own ? shared.tied[other] : 0;
        }
        int place = above_before + GS_MIN(tied_before, room_for_ties);
        for (int block = first; block < end; block++) {
            tied_before += bits[block] == lowest;
            if (bits[block] > lowest || (bits[block] == lowest && tied_before <= room_for_ties))
                chosen[place++] = (float)block;
        }
    }
};

inline void start_indexer(Launcher &launch, const gs_step &step) {
    const gs_device_frame &frame = launch.frame;
    const BlockKeys keys = {frame.states[step.state->number], frame.rows, step.args.indexer.block_tokens,
                            step.in[1].width, step.out.width};
    const size_t most_blocks = (size_t)keys.pages.count * GS_PAGE_TOKENS / keys.block_tokens;
    const gs_rows scores = {launch.take<float>(frame.count * most_blocks), most_blocks};
    if (!launch.queue) return;
    int blocks = 0;
    for (int t = 0; t < frame.count; t++)
        blocks = GS_MAX(blocks, gs_ended_blocks(frame.host_rows + t, keys.block_tokens));
    launch(KeepBlockKey{keys, launch.rows(step.in[1])}, frame.count);
    if (blocks > keys.wanted)
        launch(ScoreBlocks{keys, launch.rows(step.in[0]), scores, step.in[0].width / keys.size}, frame.count,
               GS_CEIL_DIV(blocks, ScoreBlocks::BLOCKS));
    launch(ChooseBlocks{keys, scores, launch.rows(step.out)}, frame.count);
}

} // namespace gpu
