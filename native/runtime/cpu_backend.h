/* Runs a plan on a team of threads, with the chosen variant's kernels. */
#pragma once

#include "base/memory.h"
#include "cpu/kernels.h"

typedef struct {
    const gs_kernels *kernels;
    gs_team *team;
    gs_frame frame; /* with the first batch */
    int batches;
    gs_arena arena;
} gs_cpu_backend;

/* Takes all the memory that running will need, for passes of up to `rows` rows. The team stays the caller's. Close
 * the back end whether or not it opened. */
bool gs_cpu_open(gs_cpu_backend *cpu, const gs_plan *plan, gs_team *team, int sequences, int length, int rows);
void gs_cpu_close(gs_cpu_backend *cpu);

/* Each step runs on every batch before the next step starts, so that a row can see later ones. Batch i has the
 * buffers' rows from i * GS_MAX_BATCH on. `output` stands in for the plan's output buffer. */
void gs_cpu_run(gs_cpu_backend *cpu, const gs_batch *batches, int count, float *output);
