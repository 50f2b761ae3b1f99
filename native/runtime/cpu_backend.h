/* Runs a plan on a team of threads, with the chosen variant's kernels. */
#pragma once

#include "base/memory.h"
#include "cpu/kernels.h"

typedef struct {
    const gs_kernels *kernels;
    gs_team *team;
    gs_frame frame; /* with the first batch */
    int batches;
    gs_range steps;
    gs_arena arena;
} gs_cpu_backend;

typedef struct {
    int sequences;
    gs_cache_shape cache;
    int rows; /* the most in one pass */
} gs_extent;

/* Takes all the memory that running will need, but for the plan's output buffer, which is the caller's to set. So is
 * the team. Start from {0}, and close the back end whether or not it opened. */
bool gs_cpu_open(gs_cpu_backend *cpu, const gs_plan *plan, gs_team *team, gs_extent extent);
void gs_cpu_close(gs_cpu_backend *cpu);

/* Each step runs on every batch before the next step starts, so that a row can see later ones. Batch i has the
 * buffers' rows from i * GS_MAX_BATCH on. */
void gs_cpu_run(gs_cpu_backend *cpu, gs_range steps, const gs_batch *batches, int count);
