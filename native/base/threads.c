#include "base/threads.h"

#include <pthread.h>
#include <sched.h>
#include <string.h>
#include <time.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/system.h"
#include "ggsmith.h"

/* A waiting thread spins for a few microseconds, then yields its core for a while, then sleeps. Yielding keeps more
 * threads than cores from collapsing, and spans the pause between two generated tokens. But another busy program keeps
 * a yielded core for a whole time slice, so once that happens the team stops yielding for some time. */
enum { SPINS = 200, YIELDING_MICROSECONDS = 1000, NO_YIELDING_MICROSECONDS = 50000 };

struct gs_team {
    alignas(64) atomic_int arrived;
    alignas(64) atomic_uint barriers_passed;
    alignas(64) atomic_int count, sleepers;
    atomic_llong no_yielding_until;
    bool is_oversubscribed; /* has more threads than cores, so a long yield is no sign of another program */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    gs_job *job; /* NULL tells the threads to end */
    void *argument;
    gs_worker *workers;
    pthread_t *threads;
    gs_arena arena;
};

static void relax(void) {
#ifdef __aarch64__
    __asm__ volatile("isb"); /* `yield` takes no time on most cores */
#else
    __builtin_ia32_pause();
#endif
}

long long gs_microseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000LL + time.tv_nsec / 1000;
}

/* Both return whether the team got past the barrier in time. */

static bool spin_for_release(gs_team *team, unsigned passed) {
    for (int i = 0; i < SPINS; i++) {
        if (team->barriers_passed != passed) return true;
        relax();
    }
    return false;
}

static bool yield_for_release(gs_team *team, unsigned passed) {
    long long now = gs_microseconds();
    const long long end = now + YIELDING_MICROSECONDS * (team->is_oversubscribed ? team->count : 1);
    while (now < end && now > team->no_yielding_until) {
        const long long yielded_at = now;
        sched_yield();
        now = gs_microseconds();
        if (now - yielded_at > YIELDING_MICROSECONDS && !team->is_oversubscribed)
            team->no_yielding_until = now + NO_YIELDING_MICROSECONDS;
        if (team->barriers_passed != passed) return true;
    }
    return false;
}

static void await_release(gs_team *team, unsigned passed) {
    if (spin_for_release(team, passed) || yield_for_release(team, passed)) return;
    pthread_mutex_lock(&team->lock);
    team->sleepers++;
    while (team->barriers_passed == passed) pthread_cond_wait(&team->wake, &team->lock);
    team->sleepers--;
    pthread_mutex_unlock(&team->lock);
}

static void barrier(gs_worker *worker) {
    gs_team *team = worker->team;
    worker->phase ^= 1;
    atomic_store_explicit(&worker->tasks_taken[worker->phase], 0, memory_order_relaxed);
    unsigned passed = team->barriers_passed;
    int arrived = ++team->arrived;
    if (arrived < team->count) {
        await_release(team, passed);
        return;
    }
    atomic_store_explicit(&team->arrived, 0, memory_order_relaxed);
    team->barriers_passed++;
    if (team->sleepers) {
        pthread_mutex_lock(&team->lock);
        pthread_cond_broadcast(&team->wake);
        pthread_mutex_unlock(&team->lock);
    }
}

static void *serve(void *argument) {
    gs_worker *worker = argument;
    while (true) {
        barrier(worker); /* waits for a job */
        if (!worker->team->job) return NULL;
        worker->team->job(worker, worker->team->argument);
        barrier(worker);
    }
}

void gs_team_run(gs_team *team, gs_job *job, void *argument) {
    team->job = job;
    team->argument = argument;
    barrier(team->workers);
    job(team->workers, argument);
    barrier(team->workers);
}

gs_team *gs_team_create(int count) {
    gs_arena arena = {0};
    gs_team *team = GS_NEW(&arena, gs_team, 1);
    gs_worker *workers = GS_NEW(&arena, gs_worker, count);
    pthread_t *threads = GS_NEW(&arena, pthread_t, count);
    if (!team || !workers || !threads) {
        gs_arena_free(&arena);
        return NULL;
    }
    *team = (gs_team){.count = count,
                      .is_oversubscribed = count > gs_default_threads(),
                      .workers = workers,
                      .threads = threads,
                      .arena = arena};
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->wake, NULL);
    for (int i = 0; i < count; i++) {
        workers[i] = (gs_worker){i, count, barrier, team};
        int error = i ? pthread_create(&threads[i], NULL, serve, &workers[i]) : 0;
        if (error) {
            team->count = i;
            gs_team_free(team);
            gs_fail("cannot start thread %d of %d: %s. Use fewer threads.", i + 1, count, strerror(error));
            return NULL;
        }
    }
    return team;
}

void gs_team_free(gs_team *team) {
    if (!team) return;
    team->job = NULL;
    barrier(team->workers);
    for (int i = 1; i < team->count; i++) pthread_join(team->threads[i], NULL);
    pthread_cond_destroy(&team->wake);
    pthread_mutex_destroy(&team->lock);
    gs_arena arena = team->arena;
    gs_arena_free(&arena);
}

int32_t gs_default_threads(void) {
    const int usable = gs_usable_cores("");
    return GS_MIN(GS_MAX(usable, 1), GS_MAX_THREADS);
}

int gs_team_size(const gs_team *team) { return team->workers->count; }
