#include "cpu/cache.h"

static size_t head_page_bytes(const gs_state *cache, gs_cache_types types) {
    return layout_of_head(cache, types).bytes;
}

#define ROW(NAME, name) &KERNEL(name),

__attribute__((visibility("default"))) const gs_kernels PER_VARIANT(gs_kernels) = {
    .version = GS_VERSION,
    .of_op = {GS_EACH_OP(ROW)},
    .head_page_bytes = head_page_bytes,
    .quantize = gs_encode,
};
