/* Runs a plan on the CPU, on a device, or on both. A buffer crosses over only when the other side reads it. */
#pragma once

#include "runtime/cpu_backend.h"
#include "runtime/devices/placement.h"

typedef struct {
    const gs_plan *plan;
    gs_states states;
    gs_cpu_backend cpu;      /* its buffers are the ones that a caller fills */
    const gs_placed *placed; /* NULL if all runs on the CPU */
    gs_device_arena memory;
    gs_device_frame frame;
    gs_row *rows;                 /* of all batches in one array, and then the selected ones again */
    gs_row *device_rows;          /* their copy */
    struct gs_contents *contents; /* of each buffer */
} gs_runner;

/* Takes all the memory that running will need, but for the host's output. The team stays the caller's. `placed` may be
 * NULL. If the CPU has to take over, `warning` gets the reason. Close the runner whether or not it opened. */
bool gs_runner_open(gs_runner *runner, const gs_plan *plan, const gs_placed *placed, gs_team *team, gs_extent extent,
                    char warning[GS_WARNING_BYTES]);
void gs_runner_close(gs_runner *runner);

/* The rows of the input with this name, for the caller to fill. */
gs_rows gs_runner_input(const gs_runner *runner, const char *name);

/* As gs_cpu_run, for all steps. Only a device can fail. */
bool gs_runner_run(gs_runner *runner, const gs_batch *batches, int count, float *output);

/* The same for some steps. They find their inputs on the CPU's side. */
bool gs_runner_run_steps(gs_runner *runner, gs_range steps, const gs_batch *batches, int count, float *output);

/* Brings a buffer to the CPU's side after a run, as is done for the output. */
bool gs_runner_fetch(gs_runner *runner, int buffer);
