/* check-states: moves and copies sequences at random over every kind of state. It stands in for the kernels: a
 * token's entry is a hash of its whole prefix, so any entry that is stale, lost or misplaced shows. */
#include <stdio.h>
#include <stdlib.h>

#include "plan/recurrent.h"
#include "runtime/state.h"

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

enum { SEQUENCES = 3, LENGTH = 6000 };

static void fail(int line, const char *condition) {
    printf("line %d: %s (%s)\n", line, condition, gs_error());
    exit(EXIT_FAILURE);
}

static uint32_t random_below(uint32_t limit) {
    static uint64_t counter;
    return gs_mix64(++counter) % limit;
}

static gs_plan plan;
static gs_states states;
static gs_batch batch;
static int32_t lengths[SEQUENCES];
static uint64_t hashes[SEQUENCES][LENGTH]; /* of each prefix */

static void open_states(gs_state *all, int count) {
    static gs_step steps[8];
    for (int i = 0; i < count; i++) {
        all[i].number = i;
        steps[i].state = &all[i];
    }
    plan = (gs_plan){steps, .step_count = count, .state_count = count};
    memset(lengths, 0, sizeof lengths);
    gs_states_close(&states);
    CHECK(gs_states_open(&states, &plan, (gs_extent){SEQUENCES, LENGTH, GS_MAX_BATCH, {{GS_F16, GS_F16}}}, NULL, NULL));
}

static uint64_t *entry_of(const gs_state *state, int sequence, int index) {
    uint64_t *page = (uint64_t *)gs_page_of(&states.pages[state->number], sequence, index);
    return state->kind == GS_RECURRENT ? page : page + index % GS_PAGE_TOKENS;
}

static void write_entries(const gs_state *state, bool fails) {
    for (const gs_row *row = batch.rows; row < batch.rows + batch.count; row++) {
        uint64_t *entry = entry_of(state, row->sequence, row->index);
        if (state->kind == GS_RECURRENT && row->index && !fails) CHECK(*entry == hashes[row->sequence][row->index - 1]);
        if (state->kind == GS_RECURRENT && row->snapshot_page)
            *(uint64_t *)gs_snapshot_floats(&states.pages[state->number], row) = fails ? 0 : *entry;
        *entry = fails ? 0 : hashes[row->sequence][row->index];
    }
}

/* Attention reads whole pages, also what lies before its window. A sequence's first row sees furthest back. */
static void check_visible_entries(const gs_state *cache) {
    bool is_checked[SEQUENCES] = {0};
    for (const gs_row *row = batch.rows; row < batch.rows + batch.count; row++) {
        const gs_range seen = gs_visible_to(row, GS_MASK_CAUSAL, cache->window);
        const int first = is_checked[row->sequence] ? row->index : seen.first / GS_PAGE_TOKENS * GS_PAGE_TOKENS;
        for (int index = first; index < seen.end; index++)
            CHECK(*entry_of(cache, row->sequence, index) == hashes[row->sequence][index]);
        is_checked[row->sequence] = true;
    }
}

static void run_batch(bool fails) {
    CHECK(gs_states_begin_batch(&states, &batch));
    for (int i = 0; i < plan.step_count; i++) {
        const gs_state *state = plan.steps[i].state;
        write_entries(state, fails);
        if (state->kind != GS_RECURRENT && !fails) check_visible_entries(state);
    }
    if (!fails) gs_states_end_batch(&states, &batch);
    batch.count = batch.selected_count = 0;
}

static void add_row(int sequence, int index) {
    batch.rows[batch.count++] = (gs_row){.sequence = sequence, .index = index};
}

static void add_new_row(int sequence) {
    const int index = lengths[sequence]++;
    hashes[sequence][index] = gs_mix64((index ? hashes[sequence][index - 1] : 1) + random_below(1000));
    add_row(sequence, index);
}

/* Returns how many tokens ran again. */
static int catch_up(int sequence) {
    const int32_t foreseen = gs_states_reach(&states, sequence);
    const int32_t start = gs_states_resume(&states, sequence, lengths[sequence]);
    CHECK(start == foreseen && start >= 0 && start <= lengths[sequence]);
    for (int index = start; index < lengths[sequence]; index++) {
        add_row(sequence, index);
        if (batch.count == GS_MAX_BATCH || index == lengths[sequence] - 1) run_batch(false);
    }
    return lengths[sequence] - start;
}

static void cut(int sequence, int32_t length) {
    lengths[sequence] = length;
    gs_states_truncate(&states, sequence, length);
}

static void copy(int from, int to, int32_t length) {
    lengths[to] = length;
    memcpy(hashes[to], hashes[from], sizeof hashes[to]);
    CHECK(gs_states_copy(&states, from, to, length));
}

static void run_mixed_batch(bool fails) {
    int32_t before[SEQUENCES];
    memcpy(before, lengths, sizeof before);
    for (int i = 0; i < SEQUENCES; i++) catch_up(i);
    const int count = random_below(3) ? 1 + (int)random_below(GS_MAX_BATCH) : GS_MAX_BATCH;
    const int busiest = (int)random_below(SEQUENCES), is_alone = (int)random_below(2);
    for (int i = 0; i < count; i++) {
        const int sequence = is_alone || random_below(8) ? busiest : (int)random_below(SEQUENCES);
        if (lengths[sequence] < LENGTH) add_new_row(sequence);
    }
    for (int i = 0; i < batch.count; i++) batch.rows[i].starts_turn = batch.rows[i].index && !random_below(100);
    if (batch.count && random_below(2)) batch.selected[batch.selected_count++] = batch.count - 1;
    run_batch(fails);
    if (fails)
        for (int i = 0; i < SEQUENCES; i++) cut(i, before[i]);
}

static void check_at_random(void) {
    static const int FURTHEST_BACK[] = {3, 70, 700, 700, LENGTH};
    for (int round = 0; round < 1500; round++) {
        if (random_below(4)) {
            run_mixed_batch(!random_below(10));
            continue;
        }
        const int sequence = (int)random_below(SEQUENCES);
        const int back = (int)random_below(FURTHEST_BACK[random_below(GS_COUNT(FURTHEST_BACK))]);
        const int32_t length = GS_MAX(lengths[sequence] - back, 0);
        if (random_below(3)) cut(sequence, length);
        else copy(sequence, (sequence + 1) % SEQUENCES, length);
    }
}

/* Returns how many tokens ran again before it. Its last `opening` tokens follow the end of a turn. */
static int read_chat_prompt(int count, int opening) {
    const int replayed = catch_up(0);
    for (int i = 1; i <= count; i++) {
        add_new_row(0);
        batch.rows[batch.count - 1].starts_turn = i == count - opening + 1;
        if (i == count) batch.selected[batch.selected_count++] = batch.count - 1;
        if (i == count || batch.count == GS_MAX_BATCH) run_batch(false);
    }
    return replayed;
}

static int read_prompt(int count) { return read_chat_prompt(count, 0); }

static void generate(int count) {
    for (int i = 0; i < count; i++) CHECK(read_prompt(1) == 0);
}

/* What a chat does must not cost the whole conversation. */
static void check_a_chat(void) {
    enum { SYSTEM = 300, FIRST = 1500, REPLY = 900, SECOND = 1400, SECOND_START = FIRST + REPLY };
    cut(0, 0);
    read_prompt(FIRST);
    generate(REPLY);
    read_prompt(SECOND);
    generate(REPLY);

    cut(0, SECOND_START + SECOND - 3); /* the template drops the reasoning, and the tokens that opened it */
    CHECK(read_prompt(1) < GS_MAX_BATCH);
    generate(REPLY);

    cut(0, SECOND_START + 10); /* the last message is edited */
    CHECK(read_prompt(SECOND) == 10);

    cut(0, SYSTEM); /* another conversation begins with the same system prompt, and then a third */
    CHECK(read_prompt(FIRST) == SYSTEM);
    generate(REPLY);
    read_prompt(SECOND);
    cut(0, SYSTEM);
    CHECK(read_prompt(FIRST) == 0);
}

/* The template drops a reply's reasoning, and the two tokens that opened it, at the user's next message. Tool calls
 * may come between. The prompt may be short, or end just past a batch. */
static void check_dropped_reasoning(int prompt, int opening, int tool_calls) {
    enum { DROPPED = 2, REPLY = 100, MOST_UNMARKED = GS_PAGE_TOKENS };
    cut(0, 0);
    read_chat_prompt(prompt, opening);
    for (int turn = 0; turn < 3; turn++) {
        const int32_t prompt_end = lengths[0];
        generate(REPLY);
        for (int i = 0; i < tool_calls; i++) {
            CHECK(read_chat_prompt(prompt, opening) == 0);
            generate(REPLY);
        }
        cut(0, prompt_end - DROPPED);
        const int replayed = read_chat_prompt(prompt, opening);
        CHECK(opening ? replayed == opening - DROPPED : replayed < MOST_UNMARKED && replayed < prompt_end - DROPPED);
    }
}

/* A copy of a whole prompt replays nothing, and a shorter one has the original's snapshots. */
static void check_copies(void) {
    enum { FIRST = 1500, SECOND = 1400 };
    cut(0, 0);
    read_prompt(FIRST);
    read_prompt(SECOND);
    copy(0, 1, FIRST + SECOND);
    CHECK(catch_up(1) == 0);
    copy(0, 2, FIRST + 10);
    CHECK(catch_up(2) == 10);
    for (int i = 0; i < SEQUENCES; i++) add_new_row(i);
    run_batch(false);
}

static gs_state cache(int window) { return (gs_state){window ? GS_RING_CACHE : GS_FULL_CACHE, 1, {8, 8}, window}; }

int main(void) {
    const gs_state recurrent = {GS_RECURRENT, .floats = 2};
    open_states((gs_state[]){cache(0), cache(LENGTH / 2)}, 2);
    CHECK(!states.may_replay);
    gs_state plans[][4] = {
        {cache(512), cache(512), cache(0), cache(512)},
        {cache(1), cache(65), cache(66), cache(0)},
        {recurrent, cache(0), recurrent, cache(100)},
    };
    for (int i = 0; i < GS_COUNT(plans); i++) {
        open_states(plans[i], GS_COUNT(plans[i]));
        CHECK(states.may_replay);
        check_at_random();
        check_a_chat();
        check_copies();
    }
    static const int PROMPTS[] = {12, 300, GS_MAX_BATCH + 1, GS_MAX_BATCH + 3};
    for (int i = 0; i < GS_COUNT(PROMPTS); i++)
        for (int tool_calls = 0; tool_calls <= 3; tool_calls += 3) {
            check_dropped_reasoning(PROMPTS[i], 5, tool_calls);
            check_dropped_reasoning(PROMPTS[i], 0, tool_calls);
        }
    gs_states_close(&states);
    puts("ok");
}
