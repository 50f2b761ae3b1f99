/* Option structs from programs that were built with an older or a newer header. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* `own` starts as the defaults, which the fields that `given` lacks keep. So does all of it if `given` is NULL.
 * `initializer` names the macro that the struct should have started from. */
bool gs_read_options(void *own, const void *given, const char *initializer);
