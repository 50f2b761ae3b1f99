#include "runtime/options.h"

#include "base/error.h"
#include "base/numbers.h"

enum { LARGEST_STRUCT = 4096 }; /* a greater size is a struct that was never initialized */

bool gs_read_options(void *own, const void *given, const char *initializer) {
    if (!given) return true;
    const size_t own_size = *(const size_t *)own, given_size = *(const size_t *)given;
    if (given_size < sizeof given_size || given_size > LARGEST_STRUCT)
        return gs_fail("the options must start from %s.", initializer);
    for (size_t i = own_size; i < given_size; i++)
        if (((const char *)given)[i])
            return gs_fail(
                "an option is set that is newer than this library's %s. Leave it out, or use a newer library.",
                initializer);
    memcpy(own, given, GS_MIN(own_size, given_size));
    *(size_t *)own = own_size;
    return true;
}
