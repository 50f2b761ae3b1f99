#include "cpu/steps.h"

static void measure(gs_frame *frame) {
    gs_measure_matmul(frame);
    gs_measure_attention(frame);
    gs_measure_experts(frame);
}

__attribute__((visibility("default"))) const gs_kernels PER_VARIANT(gs_kernels) = {
    .version = GS_VERSION,
    .measure = measure,
    .steps[GS_STEP_GATHER] = gs_gather,
    .steps[GS_STEP_ANGLES] = gs_angles,
    .steps[GS_STEP_NORM] = gs_norm,
    .steps[GS_STEP_MATMUL] = gs_matmul,
    .steps[GS_STEP_GATED] = gs_matmul,
    .steps[GS_STEP_ROPE] = gs_rope,
    .steps[GS_STEP_ATTENTION] = gs_attend,
    .steps[GS_STEP_SELECT] = gs_select,
    .steps[GS_STEP_ROUTE] = gs_route,
    .steps[GS_STEP_EXPERTS] = gs_experts,
    .quantize = gs_encode,
};
