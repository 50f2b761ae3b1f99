/* Checked access to the keys that start with a file's architecture. */
#pragma once

#include <float.h>
#include <stdio.h>

#include "format/gguf.h"

typedef struct {
    gs_gguf *file;
    const char *architecture;
    char key[96];
} gs_settings;

/* Valid until the next call. */
static inline const char *gs_key(gs_settings *s, const char *name) {
    snprintf(s->key, sizeof s->key, "%s.%s", s->architecture, name);
    return s->key;
}

static inline int gs_count(gs_settings *s, const char *name, int highest, int fallback) {
    return gs_gguf_integer(s->file, gs_key(s, name), 1, highest, fallback);
}

/* These two take 0 for an absent key, as llama.cpp does. */

static inline int gs_optional_count(gs_settings *s, const char *name, int highest) {
    return gs_gguf_integer(s->file, gs_key(s, name), 0, highest, 0);
}

static inline float gs_positive(gs_settings *s, const char *name, float fallback) {
    const float value = gs_gguf_real(s->file, gs_key(s, name), 0, FLT_MAX, 0);
    return value ? value : fallback;
}
