/* A team of threads that stay alive and run one job together. */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>

#include "base/numbers.h"
#include "ggsmith.h"

typedef struct gs_team gs_team;

/* One thread's view of its team, in an array of them all. Variant libraries link nothing of ours, so the barrier
 * comes as a pointer. */
typedef struct gs_worker {
    alignas(64) int index;
    int count;
    void (*barrier)(struct gs_worker *worker);
    gs_team *team;
    alignas(64) int phase;     /* flips at each barrier */
    atomic_int tasks_taken[2]; /* from this worker's share, by phase */
} gs_worker;

/* This worker's part of an even, contiguous split. */
static inline gs_range gs_share(const gs_worker *worker, int items) {
    return (gs_range){(int)((long long)items * worker->index / worker->count),
                      (int)((long long)items * (worker->index + 1) / worker->count)};
}

/* With so many, the last ones to end leave the others idle for only a small part of the time. */
enum { GS_TASKS_PER_WORKER = 4 };

/* Hands out each of 0 to tasks - 1 once, then -1. There is one such round between two barriers. A worker goes through
 * its own share in order, which keeps its memory stream unbroken, and then helps a few neighbours with theirs. */
static inline int gs_take_task(gs_worker *worker, int tasks) {
    for (int i = 0; i < worker->count && i < 4; i++) {
        gs_worker *owner = worker - worker->index + (worker->index + i) % worker->count;
        const gs_range share = gs_share(owner, tasks);
        int task = share.first + atomic_fetch_add_explicit(&owner->tasks_taken[worker->phase], 1, memory_order_relaxed);
        if (task < share.end) return task;
    }
    return -1;
}

typedef void gs_job(gs_worker *worker, void *argument);

/* On a clock that never goes back. */
long long gs_microseconds(void);

gs_team *gs_team_create(int count);
void gs_team_free(gs_team *team);
int gs_team_size(const gs_team *team);

/* The caller takes part as worker 0, and returns when all have finished. */
void gs_team_run(gs_team *team, gs_job *job, void *argument);
