#include "runtime/state.h"

#include "runtime/variants.h"

/* A sequence's snapshots, from the one that is replaced least often. They are taken only while a prompt is read, and
 * after a replay, so generating copies nothing. But recurrent states are also saved before each row of a draft, in
 * further snapshots that take turns. */
enum {
    AT_BRANCH,      /* where the last replay from the start ended: often the end of a system prompt */
    AT_PROMPT,      /* where the latest prompt began, for an edit of the last message */
    AT_PROMPT_END,  /* near that prompt's end, for a template that drops the reasoning of the reply after it */
    AT_FIRST_REPLY, /* the same for the earliest reply that is still as it was generated. Only with recurrent states */
    SNAPSHOTS,
    RING_SNAPSHOTS = AT_FIRST_REPLY,
    MOST_SNAPSHOTS = SNAPSHOTS + GS_MAX_DRAFT,
    NO_SNAPSHOT = -1,
};

/* A template's opening of a reply is taken to be this long, unless the end of a turn shows where it starts. */
enum { OPENING_TOKENS = 32 };

/* The states that keep the same tokens on the same side. A page of the pool has a page of each, so that a sequence's
 * memory fills from its start, and huge pages take it only as it grows. Its snapshots follow its pages. Each is a
 * small ring itself. */
typedef struct gs_pool {
    gs_state_kind kind;
    int window;
    bool on_device;
    gs_pages pages;
    int snapshot_pages;
} pool;

/* The lengths from which some copy of the states can go on, both included. It is empty if they are out of order. */
typedef struct {
    int32_t earliest, latest;
} reach;

static const reach NOWHERE = {0, -1};

typedef struct gs_progress {
    reach live, snapshots[MOST_SNAPSHOTS];
    int32_t replay_end;  /* of the replay that is going on, if the sequence has not reached it */
    int32_t first_reply; /* where the prompt of AT_FIRST_REPLY ended */
    int end_snapshot;    /* the one for the end of this prompt */
    bool is_replay_whole, is_in_prompt;
    int rows, drafts;   /* in the batch that is being begun. A draft's rows count only in the second */
    int32_t turn_start; /* the index of the last of them that follows the end of a turn, or 0 */
} progress;

static bool is_empty(reach r) { return r.earliest > r.latest; }

static int pages_for(int64_t tokens) { return (int)GS_CEIL_DIV(tokens, GS_PAGE_TOKENS); }

/* A ring has room for a pass beside the window of its first token, which need not start on a page. One that would
 * save no memory is a full cache. */
static pool pool_for(const gs_state *state, int length, int rows) {
    if (state->kind == GS_RECURRENT) return (pool){GS_RECURRENT, .pages.count = 1, .snapshot_pages = 1};
    if (state->kind == GS_RING_CACHE) {
        const int window_pages = pages_for(state->window - 1) + 1,
                  ring_pages = window_pages + pages_for(GS_MAX(rows, GS_MAX_BATCH));
        if (ring_pages + RING_SNAPSHOTS * window_pages < pages_for(length))
            return (pool){GS_RING_CACHE, state->window, .pages.count = ring_pages, .snapshot_pages = window_pages};
    }
    return (pool){GS_FULL_CACHE, .pages.count = pages_for(length)};
}

static pool *find_or_add_pool(gs_states *states, pool wanted) {
    for (pool *p = states->pools; p < states->pools + states->pool_count; p++)
        if (p->kind == wanted.kind && p->window == wanted.window && p->on_device == wanted.on_device) return p;
    states->may_replay |= wanted.kind != GS_FULL_CACHE;
    states->has_recurrent |= wanted.kind == GS_RECURRENT;
    states->pools[states->pool_count] = wanted;
    return &states->pools[states->pool_count++];
}

static size_t page_bytes(const gs_state *state, gs_cache_types types, const gs_device *device) {
    if (!state->kv_heads) return state->floats * sizeof(float);
    if (device) return state->kv_heads * gs_device_head_page_bytes(state, types);
    return state->kv_heads * gs_chosen_kernels()->head_page_bytes(state, types);
}

/* Where a state lies in each page of its pool. */
typedef struct {
    const pool *pool;
    size_t offset;
} member;

static member join_pool(gs_states *states, const gs_state *state, gs_extent extent, const gs_device *device) {
    pool wanted = pool_for(state, extent.length, extent.rows);
    wanted.on_device = device != NULL;
    pool *p = find_or_add_pool(states, wanted);
    const member joined = {p, p->pages.page_stride};
    p->pages.page_stride += page_bytes(state, extent.cache_types, device);
    return joined;
}

/* Attention reads one head's part of page after page. Were the stride a multiple of a large power of two, those would
 * all fall in the same few sets of the CPU's L2 cache. */
static size_t spread_over_cache_sets(size_t stride) {
    enum { SMALL_PAGE = 4096, WAY_BYTES = 65536 };
    return stride < WAY_BYTES ? stride : (GS_CEIL_DIV(stride, SMALL_PAGE) | 1) * SMALL_PAGE;
}

static bool allocate_pool(gs_states *states, pool *p, int sequences, gs_device_arena *device) {
    if (!p->on_device) p->pages.page_stride = spread_over_cache_sets(p->pages.page_stride);
    const int snapshots = states->has_recurrent ? SNAPSHOTS + states->draft_snapshots : RING_SNAPSHOTS;
    p->pages.sequence_stride = (p->pages.count + snapshots * p->snapshot_pages) * p->pages.page_stride;
    if (p->on_device) p->pages.first = gs_device_alloc(device, (uint64_t)sequences * p->pages.sequence_stride);
    else p->pages.first = gs_arena_alloc(&states->arena, sequences, p->pages.sequence_stride);
    return p->on_device || p->pages.first;
}

bool gs_states_open(gs_states *states, const gs_plan *plan, gs_extent extent, const gs_placed *placed,
                    gs_device_arena *device) {
    states->device = device;
    states->pages = GS_NEW(&states->arena, gs_pages, plan->state_count);
    states->pools = GS_NEW(&states->arena, pool, plan->state_count);
    states->sequences = GS_NEW(&states->arena, progress, extent.sequences);
    member *members = GS_NEW(&states->arena, member, plan->state_count);
    if (!states->pages || !states->pools || !states->sequences || !members || !gs_chosen_kernels()) return false;
    for (int i = 0; i < plan->step_count; i++) {
        const gs_state *state = plan->steps[i].state;
        if (!state || members[state->number].pool) continue;
        members[state->number] =
            join_pool(states, state, extent, placed && placed->on_device[i] ? placed->device : NULL);
    }
    states->draft_snapshots = states->has_recurrent ? extent.draft_rows : 0;
    for (int i = 0; i < states->pool_count; i++)
        if (!allocate_pool(states, &states->pools[i], extent.sequences, device)) return false;
    for (int i = 0; i < plan->state_count; i++) {
        if (!members[i].pool || !members[i].pool->pages.first) continue;
        states->pages[i] = members[i].pool->pages;
        states->pages[i].first += members[i].offset;
        if (extent.is_packed) states->pages[i].sequence_stride = states->pages[i].page_stride;
    }
    return true;
}

void gs_states_close(gs_states *states) {
    gs_arena_free(&states->arena);
    *states = (gs_states){0};
}

/* The shortest length from which `pages` pages of the pool can go on, once they have been written up to `end`. */
static int32_t earliest_in(const pool *p, int pages, int32_t end) {
    if (p->kind == GS_RECURRENT) return end;
    const int first_page = pages_for(end) - pages;
    return p->kind == GS_RING_CACHE && first_page > 0 ? first_page * GS_PAGE_TOKENS + p->window - 1 : 0;
}

static bool copy_pages(const gs_states *states, const pool *p, uint8_t *to, const uint8_t *from, int count) {
    const size_t bytes = count * p->pages.page_stride;
    if (p->on_device) return gs_device_copy(states->device, to, from, bytes);
    memcpy(to, from, bytes);
    return true;
}

typedef enum { SAVE, SAVE_RINGS, RESTORE } direction;

/* Copies the last pages before `end`, in every pool that forgets. */
static bool copy_snapshot(const gs_states *states, int sequence, int snapshot, int32_t end, direction way) {
    for (const pool *p = states->pools; p < states->pools + states->pool_count; p++) {
        if (way == SAVE_RINGS && p->kind != GS_RING_CACHE) continue;
        gs_pages saved = p->pages;
        saved.first += (p->pages.count + snapshot * p->snapshot_pages) * saved.page_stride;
        saved.count = p->snapshot_pages;
        for (int page = GS_MAX(pages_for(end) - saved.count, 0); page < pages_for(end); page++) {
            uint8_t *live = gs_page_of(&p->pages, sequence, page * GS_PAGE_TOKENS);
            uint8_t *copy = gs_page_of(&saved, sequence, page * GS_PAGE_TOKENS);
            uint8_t *to = way == RESTORE ? live : copy, *from = way == RESTORE ? copy : live;
            if (!copy_pages(states, p, to, from, 1)) return false;
        }
    }
    return true;
}

static bool save(gs_states *states, int sequence, int snapshot) {
    progress *own = &states->sequences[sequence];
    reach saved = own->live;
    for (const pool *p = states->pools; p < states->pools + states->pool_count; p++)
        saved.earliest = GS_MAX(saved.earliest, earliest_in(p, p->snapshot_pages, saved.latest));
    own->snapshots[snapshot] = NOWHERE;
    if (!copy_snapshot(states, sequence, snapshot, saved.latest, SAVE)) return false;
    own->snapshots[snapshot] = saved;
    return true;
}

void gs_states_truncate(gs_states *states, int sequence, int32_t length) {
    progress *own = &states->sequences[sequence];
    own->live.latest = GS_MIN(own->live.latest, length);
    for (int i = 0; i < MOST_SNAPSHOTS; i++) own->snapshots[i].latest = GS_MIN(own->snapshots[i].latest, length);
    own->replay_end = 0;
    own->is_in_prompt = false;
}

/* Only the pages that are in use, so that the others still take no memory. */
static bool copy_pool(const gs_states *states, const pool *p, int from, int to, int32_t length) {
    const uint8_t *source = gs_page_of(&p->pages, from, 0);
    uint8_t *target = gs_page_of(&p->pages, to, 0);
    if (!copy_pages(states, p, target, source, GS_MIN(pages_for(length), p->pages.count))) return false;
    for (int i = 0; i < MOST_SNAPSHOTS; i++) {
        if (is_empty(states->sequences[to].snapshots[i]) || !states->sequences[to].snapshots[i].latest) continue;
        const size_t offset = (p->pages.count + i * p->snapshot_pages) * p->pages.page_stride;
        if (!copy_pages(states, p, target + offset, source + offset, p->snapshot_pages)) return false;
    }
    return true;
}

bool gs_states_copy(gs_states *states, int from, int to, int32_t length) {
    states->sequences[to] = states->sequences[from];
    gs_states_truncate(states, to, length);
    for (const pool *p = states->pools; p < states->pools + states->pool_count; p++)
        if (!copy_pool(states, p, from, to, length)) return false;
    return true;
}

/* The one that goes on from the greatest length, if that is beyond the live states. Otherwise NO_SNAPSHOT. */
static int best_snapshot(const progress *own) {
    int best = NO_SNAPSHOT;
    int32_t length = is_empty(own->live) ? 0 : own->live.latest;
    for (int i = 0; i < MOST_SNAPSHOTS; i++) {
        if (is_empty(own->snapshots[i]) || own->snapshots[i].latest <= length) continue;
        best = i;
        length = own->snapshots[i].latest;
    }
    return best;
}

int32_t gs_states_reach(const gs_states *states, int sequence) {
    const progress *own = &states->sequences[sequence];
    const int best = best_snapshot(own);
    if (best != NO_SNAPSHOT) return own->snapshots[best].latest;
    return is_empty(own->live) ? 0 : own->live.latest;
}

int32_t gs_states_resume(gs_states *states, int sequence, int32_t length) {
    progress *own = &states->sequences[sequence];
    if (is_empty(own->live)) own->live = (reach){0, 0};
    if (own->live.latest == length) return length;
    const int best = best_snapshot(own);
    if (best != NO_SNAPSHOT) {
        const reach saved = own->snapshots[best];
        own->live = NOWHERE;
        if (!copy_snapshot(states, sequence, best, saved.latest, RESTORE)) return -1;
        own->live = saved;
    }
    own->replay_end = length;
    own->is_replay_whole = own->live.latest == 0;
    return own->live.latest;
}

/* Whether a replay of under a page would do, from the start or from a snapshot that lasts at least as long. */
static bool is_covered(const progress *own, int snapshot) {
    const int32_t near = own->live.latest - GS_PAGE_TOKENS;
    for (int i = 0; i <= snapshot; i++)
        if (!is_empty(own->snapshots[i]) && own->snapshots[i].latest > near &&
            own->snapshots[i].latest <= own->live.latest)
            return true;
    return near < 0;
}

/* NO_SNAPSHOT if none is due before the sequence's next rows. */
static int due_snapshot(const gs_states *states, const progress *own) {
    if (own->live.latest < own->replay_end) return NO_SNAPSHOT;
    if (own->live.latest == own->replay_end && own->is_replay_whole) return AT_BRANCH;
    if (own->rows <= 1) return NO_SNAPSHOT;
    if (!own->is_in_prompt) return AT_PROMPT;
    return states->has_recurrent ? NO_SNAPSHOT : AT_PROMPT_END; /* a ring can go back over one batch by itself */
}

/* Any batch may be its prompt's last. So each has the kernels save the recurrent states on their way, just before what
 * may be the opening of a reply. Tool calls add prompts whose replies keep their reasoning until the user's next
 * message, which then changes the first of those replies. */
static void ask_for_snapshot(progress *own, gs_batch *batch, int sequence) {
    const int32_t start = own->live.latest, end = start + own->rows, near = end - GS_PAGE_TOKENS;
    if (!own->is_in_prompt) {
        const reach first = own->snapshots[AT_FIRST_REPLY];
        const bool has_first_reply = !is_empty(first) && first.latest && start > own->first_reply + 1;
        own->end_snapshot = has_first_reply ? AT_PROMPT_END : AT_FIRST_REPLY;
    }
    if (own->end_snapshot == AT_FIRST_REPLY) own->first_reply = end;
    reach *snapshot = &own->snapshots[own->end_snapshot];
    const bool has_turn_start = own->turn_start > GS_MAX(near, 0);
    if (!has_turn_start && !is_empty(*snapshot) && snapshot->latest > GS_MAX(near, 0)) return;
    const int32_t index = has_turn_start ? own->turn_start : GS_MAX(end - GS_MIN(OPENING_TOKENS, end / 2), start);
    *snapshot = NOWHERE;
    for (gs_row *row = batch->rows; row < batch->rows + batch->count; row++)
        if (row->sequence == sequence && row->index == index) row->snapshot_page = 1 + own->end_snapshot;
}

/* A span has no batch. */
static bool begin_rows(gs_states *states, gs_batch *batch, int sequence) {
    progress *own = &states->sequences[sequence];
    const int snapshot = due_snapshot(states, own);
    if (snapshot != NO_SNAPSHOT && !is_covered(own, snapshot) && !save(states, sequence, snapshot)) return false;
    const bool is_in_prompt = own->live.latest >= own->replay_end && own->rows > 1;
    if (is_in_prompt && batch && states->has_recurrent) ask_for_snapshot(own, batch, sequence);
    own->is_in_prompt = is_in_prompt;
    /* What the rows overwrite is lost, also if the batch fails. */
    const int32_t end = own->live.latest + own->rows + own->drafts;
    for (const pool *p = states->pools; p < states->pools + states->pool_count; p++)
        own->live.earliest = GS_MAX(own->live.earliest, earliest_in(p, p->pages.count, end));
    return true;
}

static void add_row(const gs_states *states, gs_row *row) {
    progress *own = &states->sequences[row->sequence];
    if (row->is_draft) own->drafts++;
    else own->rows++;
    if (row->starts_turn) own->turn_start = row->index;
    if (!row->is_draft || !row->index || !states->draft_snapshots) return;
    const int snapshot = SNAPSHOTS + row->index % states->draft_snapshots;
    own->snapshots[snapshot] = NOWHERE;
    row->snapshot_page = (int8_t)(1 + snapshot);
}

bool gs_states_begin_batch(gs_states *states, gs_batch *batch) {
    if (!states->may_replay) return true;
    const gs_row *const end = batch->rows + batch->count;
    for (gs_row *row = batch->rows; row < end; row++) add_row(states, row);
    bool done = true;
    for (const gs_row *row = batch->rows; row < end; row++) {
        progress *own = &states->sequences[row->sequence];
        if (own->rows || own->drafts) done = done && begin_rows(states, batch, row->sequence);
        own->rows = own->drafts = own->turn_start = 0;
    }
    return done;
}

bool gs_states_begin_span(gs_states *states, int sequence, int rows) {
    if (!states->may_replay) return true;
    states->sequences[sequence].rows = rows;
    const bool done = begin_rows(states, NULL, sequence);
    states->sequences[sequence].rows = 0;
    return done;
}

void gs_states_end_batch(gs_states *states, const gs_batch *batch) {
    for (const gs_row *row = batch->rows; row < batch->rows + batch->count; row++) {
        progress *own = &states->sequences[row->sequence];
        const int snapshot = row->snapshot_page - 1;
        if (row->snapshot_page && copy_snapshot(states, row->sequence, snapshot, row->index, SAVE_RINGS))
            own->snapshots[snapshot] = (reach){row->index, row->index};
        own->live.latest = row->index + 1;
    }
    /* A prompt ends with the token whose logits are wanted. */
    for (int i = 0; i < batch->selected_count; i++)
        states->sequences[batch->rows[batch->selected[i]].sequence].is_in_prompt = false;
}
