/* The public entry to the chosen variant's quantizers. */
#include "base/error.h"
#include "format/codebooks.h"
#include "format/finite.h"
#include "ggsmith.h"
#include "runtime/variants.h"

static bool are_whole_blocks(size_t count, int32_t type) {
    const int block = gs_layout_of(type).values;
    return !(count % block) || gs_fail("%zu values are not whole blocks of %d.", count, block);
}

static bool check_importance(const float *importance, size_t columns) {
    for (size_t i = 0; i < columns; i++)
        if (!(importance[i] >= 0 && importance[i] <= 1e6f))
            return gs_fail("the importance of column %zu is %g; it must be from 0 to 1e6.", i, importance[i]);
    return true;
}

static bool encode(int32_t source_type, const void *source, size_t count, int32_t target_type, void *target,
                   gs_importance importance) {
    if (!gs_is_float(source_type) || !gs_layout_of(target_type).values || gs_is_ternary(target_type))
        return gs_fail("type %d cannot be encoded as type %d.", source_type, target_type);
    if (!are_whole_blocks(count, target_type) || !are_whole_blocks(importance.count, target_type)) return false;
    if (importance.values && !check_importance(importance.values, importance.count)) return false;
    const gs_kernels *kernels = gs_chosen_kernels();
    if (!kernels) return false;
    switch (kernels->quantize(source_type, source, count, target_type, target, importance)) {
    case GS_NOT_FINITE: return gs_fail("a value is NaN or infinite. Get or save the weights again.");
    case GS_TOO_LARGE: return gs_fail("a value is too large for this type. Use bf16 or f32.");
    default: return true;
    }
}

bool gs_quantize_weighted(int32_t source_type, const void *source, size_t count, int32_t target_type, void *target,
                          const float *importance, size_t columns) {
    return encode(source_type, source, count, target_type, target,
                  (gs_importance){columns ? importance : NULL, columns});
}

static bool check_order(const uint8_t *order, int columns) {
    bool is_taken[UINT8_MAX + 1] = {0};
    for (int i = 0; i < columns; i++) {
        if (order[i] >= columns || is_taken[order[i]]) return gs_fail("the order must name each column once.");
        is_taken[order[i]] = true;
    }
    return true;
}

bool gs_quantize_with_feedback(int32_t type, float *values, size_t count, void *blocks, const float *importance,
                               const float *shares, const uint8_t *order) {
    const int columns = gs_layout_of(type).values;
    if (columns < 2) return gs_fail("type %d has no blocks that we run.", type);
    if (!gs_are_finite(shares, columns * columns)) return gs_fail("a share is NaN or infinite.");
    if (!check_order(order, columns) ||
        !encode(GS_F32, values, count, type, blocks, (gs_importance){importance, columns, shares, order}))
        return false;
    gs_dequantize(type, blocks, count, values);
    return true;
}

bool gs_quantize(int32_t source_type, const void *source, size_t count, int32_t target_type, void *target) {
    return gs_quantize_weighted(source_type, source, count, target_type, target, NULL, 0);
}

bool gs_round_onto(int32_t type, const float *values, size_t count, void *blocks) {
    if (gs_layout_of(type).values < 2) return gs_fail("type %d has no blocks that we run.", type);
    if (gs_has_codebook(type) || gs_is_ternary(type)) return gs_fail("type %d has no code for each value.", type);
    if (!are_whole_blocks(count, type)) return false;
    gs_round_onto_blocks(type, values, count, blocks);
    return true;
}
