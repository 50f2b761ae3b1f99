/* The steps that rewrite a text before it is cut into words. */
#pragma once

#include "tokens/charsmap.h"

enum { GS_MAX_NORMALIZER_STEPS = 16 };

typedef struct {
    const struct gs_normalizer_step *steps[GS_MAX_NORMALIZER_STEPS];
    int step_count;
    gs_charsmap charsmap;
} gs_normalizer;

/* Appends the step of that name, as tokenizer.ggsmith.normalizers has it. */
bool gs_add_normalizer_step(gs_normalizer *normalizer, gs_gguf *file, gs_text name);

/* Gives the text itself, or one that lies in one of the two buffers. Both are overwritten. */
gs_text gs_normalize_text(const gs_normalizer *normalizer, gs_text text, gs_text_buffer buffers[2]);
