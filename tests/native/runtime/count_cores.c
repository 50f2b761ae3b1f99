/* count-cores ROOT: the default thread count, if /sys and /proc were under ROOT. */
#include <stdio.h>

#include "base/system.h"

int main(int argc, char **argv) { return printf("%d\n", gs_usable_cores(argv[argc - 1])) < 0; }
