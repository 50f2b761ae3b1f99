/* Decodes blocks of the given type from stdin to floats on stdout, so that a test can hold them to the gguf library. */
#include <stdio.h>
#include <stdlib.h>

#include "format/blocks.h"

int main(int argc, char **argv) {
    const gs_type type = atoi(argv[argc - 1]);
    const gs_layout layout = gs_layout_of(type);
    for (float block[256], values[256]; fread(block, layout.bytes, 1, stdin);) {
        gs_dequantize(type, block, layout.values, values);
        fwrite(values, sizeof *values, layout.values, stdout);
    }
}
