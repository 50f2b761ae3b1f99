/* What Qwen's later towers keep of Qwen2-VL's. */
#pragma once

#include "model/projector.h"

void gs_read_qwen_processor(gs_settings *s, gs_processor_settings *processor);

/* Adds the patches' embedding to `x`. */
void gs_add_qwen_patches(gs_builder *b, gs_value patches, gs_value x);
