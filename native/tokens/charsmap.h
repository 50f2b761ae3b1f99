/* SentencePiece's precompiled normalizer: a trie from texts to their replacements. */
#pragma once

#include "format/gguf.h"
#include "tokens/buffer.h"

typedef struct {
    const uint8_t *units; /* of a double array: 32 bits each, unaligned */
    size_t unit_count;    /* 0 for none */
    gs_text replacements; /* each ends with a NUL */
} gs_charsmap;

/* Reads and checks tokenizer.ggml.precompiled_charsmap, if the file has it. */
bool gs_load_charsmap(gs_charsmap *map, gs_gguf *file);

void gs_apply_charsmap(const gs_charsmap *map, gs_text text, gs_text_buffer *out);
