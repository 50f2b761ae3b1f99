/* The part of loading a vocabulary that deals with spellings: tokens, bytes and merges. */
#pragma once

#include "tokens/vocab.h"

/* Fills in the size, the tokens, the pieces, and the merges or scores. */
bool gs_load_pieces(gs_vocab *vocab, gs_gguf *file);
