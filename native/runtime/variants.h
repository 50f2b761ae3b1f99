/* Chooses and opens the variant library for this CPU. */
#pragma once

#include "cpu/kernels.h"

/* The same for the life of the process. NULL, with the error set, when no variant can be used. */
const gs_kernels *gs_chosen_kernels(void);
