/* The indexer. It keeps the best blocks so far in a heap, so its memory does not grow with the context. */
#include "plan/indexer.h"

#include <stdlib.h>

#include "cpu/steps.h"

/* A score's bits, which are in its order since it is not negative, and then the inverted block's number. So no two are
 * equal, and the larger one wins. All are above 0. */
typedef uint64_t candidate;

static candidate candidate_of(float score, int block) {
    return (uint64_t)gs_float_bits(score) << 32 | ~(uint32_t)block;
}

static int block_of(candidate own) { return (int)~(uint32_t)own; }

/* The heap is always full, at first of zeros, and has its worst on top. */
static void offer(candidate *heap, int size, candidate offered) {
    if (offered <= *heap) return;
    int at = 0;
    for (int child = 1; child < size; child = 2 * at + 1) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (heap[child] >= offered) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = offered;
}

static float *key_of(const gs_step *step, const gs_frame *frame, const gs_row *row, int block) {
    return gs_block_key(&frame->states[step->state->number], row->sequence, block, step->args.indexer.block_tokens,
                        step->in[1].width);
}

static void keep_keys(const gs_step *step, const gs_frame *frame, gs_range tokens) {
    const int block_tokens = step->args.indexer.block_tokens;
    for (int t = tokens.first; t < tokens.end; t++) {
        const gs_row *row = &frame->batch->rows[t];
        if (gs_ends_block(row, block_tokens))
            memcpy(key_of(step, frame, row, gs_ended_blocks(row, block_tokens) - 1),
                   gs_row_at(gs_rows_of(frame, step->in[1]), t), step->in[1].width * sizeof(float));
    }
}

/* Of one among equal shares of a token's blocks. */
static void find_best(const gs_step *step, const gs_frame *frame, int t, int share, int shares, candidate *heap) {
    const gs_row *row = &frame->batch->rows[t];
    const int blocks = gs_ended_blocks(row, step->args.indexer.block_tokens), size = step->in[1].width;
    if (blocks <= step->out.width) return;
    const float *queries = gs_row_at(gs_rows_of(frame, step->in[0]), t);
    const int length = GS_CEIL_DIV(blocks, shares);
    memset(heap, 0, step->out.width * sizeof *heap);
    for (int block = share * length; block < GS_MIN((share + 1) * length, blocks); block++) {
        const float *key = key_of(step, frame, row, block);
        float score = 0;
        for (int first = 0; first < step->in[0].width; first += size) {
            const float dot = gs_dot(queries + first, key, size);
            score += dot > 0 ? dot : 0;
        }
        offer(heap, step->out.width, candidate_of(score, block));
    }
}

static int ascending(const void *a, const void *b) { return (int)(*(const float *)a - *(const float *)b); }

static void write_choice(const gs_step *step, const gs_frame *frame, int t, int shares, candidate *heaps) {
    const int wanted = step->out.width;
    float *out = gs_row_at(gs_rows_of(frame, step->out), t);
    if (gs_ended_blocks(&frame->batch->rows[t], step->args.indexer.block_tokens) <= wanted) {
        for (int i = 0; i < wanted; i++) out[i] = (float)i;
        return;
    }
    for (int i = wanted; i < shares * wanted; i++) offer(heaps, wanted, heaps[i]);
    for (int i = 0; i < wanted; i++) out[i] = (float)block_of(heaps[i]);
    qsort(out, wanted, sizeof *out, ascending);
}

/* With more workers than tokens, a token's blocks are shared out too. */
static void indexer(const gs_step *step, const gs_frame *frame, gs_worker *worker) {
    const int tokens = gs_step_rows(step, frame->batch);
    const int shares = GS_MIN(GS_CEIL_DIV(worker->count, tokens), GS_MAX_BATCH / tokens);
    const size_t wanted = step->out.width;
    const gs_range mine = gs_share(worker, tokens);
    candidate *heaps = (candidate *)frame->shared_scratch; /* [token][share][wanted] */
    keep_keys(step, frame, mine);
    worker->barrier(worker);
    for (int task; (task = gs_take_task(worker, tokens * shares)) >= 0;)
        find_best(step, frame, task / shares, task % shares, shares, heaps + task * wanted);
    worker->barrier(worker);
    for (int t = mine.first; t < mine.end; t++) write_choice(step, frame, t, shares, heaps + t * shares * wanted);
}

static gs_scratch scratch(const gs_step *step) {
    return (gs_scratch){.shared_bytes = sizeof(candidate) * GS_MAX_BATCH * step->out.width};
}

const gs_kernel KERNEL(indexer) = {indexer, scratch};
