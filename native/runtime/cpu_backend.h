/* Runs a plan on a team of threads, with the chosen variant's kernels. */
#pragma once

#include "base/memory.h"
#include "cpu/kernels.h"

typedef struct {
    const gs_kernels *kernels;
    gs_team *team;
    gs_frame frame;
    gs_arena arena;
} gs_cpu_backend;

/* Takes all the memory that running will need. Close the back end whether or not it opened. */
bool gs_cpu_open(gs_cpu_backend *cpu, const gs_plan *plan, int sequences, int length, int threads);
void gs_cpu_close(gs_cpu_backend *cpu);

/* `output` stands in for the plan's output buffer. */
void gs_cpu_run(gs_cpu_backend *cpu, const gs_batch *batch, float *output);
