/* The part of loading a vocabulary that finds the tokens with roles: those that wrap a text or a pair, and end one. */
#pragma once

#include "tokens/vocab.h"

/* Needs the pieces and the added tokens. */
bool gs_load_roles(gs_vocab *vocab, gs_gguf *file);
