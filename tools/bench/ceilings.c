/* Measures what limits this CPU with AVX2, on several threads at once, and prints both rates as JSON.
 *
 * Multiply-adds: the least that a 4-bit product can cost. 32 byte products take one multiply and one 16-bit add, and
 * each run of 32 values is widened once. Everything is in the L1 cache; nothing is unpacked or converted to float.
 * Memory: each thread sums its own part of a gigabyte, in whichever of four ways is fastest. */
#include <immintrin.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { MAX_THREADS = 1024, ROUNDS = 24, RUNS = 32, PASSES = 50000, SUMS = 8, MEMORY_BYTES = 1 << 30 };
enum { HUGE_PAGE = 2 << 20 };

static int threads;
static pthread_barrier_t together;
static char *memory;
static double seconds[ROUNDS][2][MAX_THREADS];

/* Makes the compiler produce the value, in a register, at this point. */
#define KEEP(vector) __asm__ volatile("" : "+x"(vector))

/* Two vectors of weights against four broadcast tokens: SUMS * 8 * 32 multiply-adds for each run. */
static void multiply(void) {
    __m256i weights[RUNS][8][2], totals[SUMS] = {0};
    int32_t tokens[RUNS][8][4];
    memset(weights, 7, sizeof weights);
    memset(tokens, 3, sizeof tokens);
    __asm__ volatile("" : : "r"(weights), "r"(tokens), "r"(totals) : "memory"); /* their values are now unknown */
    for (int n = 0; n < PASSES * RUNS; n++) {
        __m256i sums[SUMS];
#pragma GCC unroll 64
        for (int i = 0; i < 8 * SUMS; i++) {
            const int quad = i / SUMS, sum = i % SUMS;
            __m256i pairs = _mm256_maddubs_epi16(weights[n % RUNS][quad][sum % 2],
                                                 _mm256_set1_epi32(tokens[n % RUNS][quad][sum / 2]));
            sums[sum] = quad ? _mm256_add_epi16(sums[sum], pairs) : pairs;
            KEEP(sums[sum]);
        }
#pragma GCC unroll 8
        for (int i = 0; i < SUMS; i++)
            totals[i] = _mm256_add_epi32(totals[i], _mm256_madd_epi16(sums[i], weights[0][0][i % 2]));
    }
    for (int i = 0; i < SUMS; i++) KEEP(totals[i]);
}

static inline __attribute__((always_inline)) void sum_memory(const char *from, size_t bytes, size_t streams,
                                                             int ahead) {
    __m256i low = {0}, high = {0};
    for (size_t at = 0; at < bytes / streams; at += 64)
        for (size_t stream = 0; stream < streams; stream++) {
            const char *line = from + stream * (bytes / streams) + at;
            if (ahead) __builtin_prefetch(line + ahead);
            low ^= *(const __m256i *)line;
            high ^= *(const __m256i *)(line + 32);
        }
    KEEP(low);
    KEEP(high);
}

static size_t share_bytes(void) { return MEMORY_BYTES / threads / 4096 * 4096; }

static void read_share(intptr_t thread, int way) {
    const char *from = memory + thread * share_bytes();
    switch (way % 4) {
    case 0: sum_memory(from, share_bytes(), 1, 0); break;
    case 1: sum_memory(from, share_bytes(), 4, 0); break;
    case 2: sum_memory(from, share_bytes(), 1, 4096); break;
    default: sum_memory(from, share_bytes(), 4, 1024);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void *measure(void *argument) {
    const intptr_t thread = (intptr_t)argument;
    memset(memory + thread * share_bytes(), 1, share_bytes());
    for (int round = 0; round < ROUNDS; round++)
        for (int reads = 0; reads < 2; reads++) {
            pthread_barrier_wait(&together);
            const double start = now();
            reads ? read_share(thread, round) : multiply();
            seconds[round][reads][thread] = now() - start;
        }
    pthread_barrier_wait(&together);
    return NULL;
}

/* The threads' own rates are added up, so that a late one does not lower the ceiling. */
static double best_rate(int reads, double work) {
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        double rate = 0;
        for (int thread = 0; thread < threads; thread++) rate += work / seconds[round][reads][thread];
        if (rate > best) best = rate;
    }
    return best;
}

int main(int argc, char **argv) {
    threads = argc == 2 ? atoi(argv[1]) : 0;
    if (threads < 1 || threads > MAX_THREADS) return fputs("usage: ceilings THREADS\n", stderr), EXIT_FAILURE;
    if (!(memory = aligned_alloc(HUGE_PAGE, MEMORY_BYTES + HUGE_PAGE)))
        return fputs("error: out of memory.\n", stderr), EXIT_FAILURE;
    madvise(memory, MEMORY_BYTES, MADV_HUGEPAGE); /* a mapped model may have them, so the ceiling must too */
    pthread_barrier_init(&together, NULL, threads);
    for (intptr_t i = 1; i < threads; i++)
        if (pthread_create(&(pthread_t){0}, NULL, measure, (void *)i))
            return fputs("error: cannot start a thread.\n", stderr), EXIT_FAILURE;
    measure(0);
    printf("{\"multiply_adds_per_second\": %.4g, \"bytes_per_second\": %.4g}\n",
           best_rate(0, (double)PASSES * RUNS * SUMS * 8 * 32), best_rate(1, (double)share_bytes()));
}
