/* Uses the public header as C++, CUDA and SYCL programs do. */
#include "ggsmith.h"

int main() {
    const gs_context_options options = GS_CONTEXT_DEFAULTS;
    const gs_sampling sampling = GS_SAMPLING_DEFAULTS;
    const float logits[] = {-50, 50};
    return gs_sample(&sampling, logits, 2, nullptr, 0) != options.sequences;
}
