/* The kernel of each op, defined beside its kin as `const gs_kernel KERNEL(name)`, and the parts that they share. */
#pragma once

#include "cpu/kernels.h"
#include "cpu/variant.h"
#include "plan/product.h"

#define KERNEL(name) PER_VARIANT(gs_kernel_##name)
#define DECLARE_KERNEL(NAME, name) extern const gs_kernel KERNEL(name);
GS_EACH_OP(DECLARE_KERNEL)

#define gs_norm_row PER_VARIANT(gs_norm_row)
#define gs_dot PER_VARIANT(gs_dot)
#define gs_multiply_bundles PER_VARIANT(gs_multiply_bundles)
#define gs_product_scratch PER_VARIANT(gs_product_scratch)

typedef struct {
    const float *gain, *shift; /* each may be NULL */
    gs_norm_args args;
    float scale;
    bool accumulates;
} gs_norm;

void gs_norm_row(const gs_norm *norm, const float *in, float *out, int width);

float gs_dot(const float *a, const float *b, int count);

/* One expert's or one head's product, with the tokens that go to it. */
typedef struct {
    gs_product product;
    gs_rows in, out;
    int tokens;
} gs_bundle;

enum { MOST_BUNDLES = 32, MOST_BUNDLE_TOKENS = 128 };

/* All workers call it, and it ends with a barrier. It uses the start of both scratch areas. Several bundles have one
 * shape, and at most MOST_BUNDLE_TOKENS tokens each. */
void gs_multiply_bundles(const gs_bundle *bundles, int count, const gs_frame *frame, gs_worker *worker);

gs_scratch gs_product_scratch(const gs_step *step);

static inline void *gs_own_scratch(const gs_frame *frame, const gs_worker *worker) {
    return frame->worker_scratch + worker->index * frame->worker_bytes;
}
