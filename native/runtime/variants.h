/* Chooses and opens the variant library for this CPU. */
#pragma once

#include "cpu/kernels.h"

/* The same for the life of the process. NULL, with the error set, when no variant can be used. */
const gs_kernels *gs_chosen_kernels(void);

/* A table that starts with its version, from a library beside ours. The static library lacks this. */
const void *gs_open_table(const char *library, const char *symbol, const char *remedy);
