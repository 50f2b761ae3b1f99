/* Checked access to the keys that start with a file's architecture. */
#pragma once

#include <float.h>

#include "format/gguf.h"

typedef struct {
    gs_gguf *file;
    const char *architecture;
    char key[96];
} gs_settings;

/* Valid until the next call. */
const char *gs_key(gs_settings *s, const char *name);

/* From 1 up. */
int gs_count(gs_settings *s, const char *name, int highest, int fallback);

/* The same, for a key that is one number or has one for each layer. */
int gs_layer_count(gs_settings *s, const char *name, int layer, int highest, int fallback);

/* Whether such a key has 0 for the layer, which in a hybrid means that the layer lacks that part. */
bool gs_is_zero_in_layer(gs_settings *s, const char *name, int layer);

/* These two take 0 for an absent key, as llama.cpp does. */
int gs_optional_count(gs_settings *s, const char *name, int highest);
float gs_positive(gs_settings *s, const char *name, float fallback);

bool gs_flag(gs_settings *s, const char *name, bool fallback);
