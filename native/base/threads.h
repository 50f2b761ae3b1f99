/* A team of threads that stay alive and run one job together. */
#pragma once

#include <stdatomic.h>

enum { GS_MAX_THREADS = 1024 };

typedef struct gs_team gs_team;

/* One thread's view of its team. Variant libraries link nothing of ours, so the barrier comes as a pointer. */
typedef struct gs_worker {
    int index, count;
    void (*barrier)(const struct gs_worker *worker);
    atomic_int *tasks_taken; /* every barrier resets it */
    gs_team *team;
} gs_worker;

/* Hands out 0, 1, 2... across the team. */
static inline int gs_take_task(const gs_worker *worker) {
    return atomic_fetch_add_explicit(worker->tasks_taken, 1, memory_order_relaxed);
}

typedef struct {
    int first, end;
} gs_range;

/* This worker's part of an even, contiguous split. */
static inline gs_range gs_share(const gs_worker *worker, int items) {
    return (gs_range){(int)((long long)items * worker->index / worker->count),
                      (int)((long long)items * (worker->index + 1) / worker->count)};
}

typedef void gs_job(const gs_worker *worker, void *argument);

gs_team *gs_team_create(int count);
void gs_team_free(gs_team *team);

/* The caller takes part as worker 0, and returns when all have finished. */
void gs_team_run(gs_team *team, gs_job *job, void *argument);
