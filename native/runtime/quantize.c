/* The public entry to the chosen variant's quantizers. */
#include "base/error.h"
#include "ggsmith.h"
#include "runtime/variants.h"

bool gs_quantize(int32_t source_type, const void *source, size_t count, int32_t target_type, void *target) {
    int block = gs_layout_of(target_type).values;
    if (!gs_is_float(source_type) || !block)
        return gs_fail("type %d cannot be encoded as type %d.", source_type, target_type);
    if (count % block) return gs_fail("%zu values are not whole blocks of %d.", count, block);
    const gs_kernels *kernels = gs_chosen_kernels();
    if (!kernels) return false;
    switch (kernels->quantize(source_type, source, count, target_type, target)) {
    case GS_NOT_FINITE: return gs_fail("a value is NaN or infinite. Get or save the weights again.");
    case GS_TOO_LARGE: return gs_fail("a value is too large for this type. Use bf16 or f32.");
    default: return true;
    }
}
