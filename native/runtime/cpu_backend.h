/* Runs a plan on a team of threads, with the chosen variant's kernels. */
#pragma once

#include "cpu/kernels.h"
#include "runtime/state.h"

typedef struct {
    const gs_kernels *kernels;
    const gs_plan *plan;
    gs_team *team;
    gs_frame frame; /* with the first batch */
    int batches;
    gs_range steps;
    gs_arena arena;
} gs_cpu_backend;

/* Takes the buffers and the scratch memory. The plan's output buffer is the caller's to set, and the team and the
 * states stay the caller's. Start from {0}, and close the back end whether or not it opened. */
bool gs_cpu_open(gs_cpu_backend *cpu, const gs_plan *plan, gs_team *team, gs_extent extent, const gs_pages *states);
void gs_cpu_close(gs_cpu_backend *cpu);

/* Each step runs on every batch before the next step starts, so that a row can see later ones. Batch i has the
 * buffers' rows from i * GS_MAX_BATCH on. */
void gs_cpu_run(gs_cpu_backend *cpu, gs_range steps, const gs_batch *batches, int count);
