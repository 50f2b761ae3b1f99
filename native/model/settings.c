#include "model/settings.h"

#include <stdio.h>

const char *gs_key(gs_settings *s, const char *name) {
    snprintf(s->key, sizeof s->key, "%s.%s", s->architecture, name);
    return s->key;
}

int gs_count(gs_settings *s, const char *name, int highest, int fallback) {
    return gs_gguf_integer(s->file, gs_key(s, name), 1, highest, fallback);
}

int gs_layer_count(gs_settings *s, const char *name, int layer, int highest, int fallback) {
    const gs_entry *entry = gs_gguf_read(s->file, gs_key(s, name));
    if (!entry || !entry->is_array || entry->type == GS_VALUE_STRING) return gs_count(s, name, highest, fallback);
    const double count = (size_t)layer < entry->count ? gs_entry_number(entry, layer) : 0;
    if (count >= 1 && count <= highest && count == (int)count) return (int)count;
    gs_gguf_fail(s->file, "%s should have a whole number from 1 to %d for layer %d." GS_REMEDY_DAMAGED, s->key, highest,
                 layer);
    return 1;
}

bool gs_is_zero_in_layer(gs_settings *s, const char *name, int layer) {
    const gs_entry *entry = gs_gguf_read(s->file, gs_key(s, name));
    if (!entry || entry->type == GS_VALUE_STRING) return false;
    const size_t place = entry->is_array ? layer : 0;
    return place < entry->count && gs_entry_number(entry, place) == 0;
}

int gs_optional_count(gs_settings *s, const char *name, int highest) {
    return gs_gguf_integer(s->file, gs_key(s, name), 0, highest, 0);
}

float gs_positive(gs_settings *s, const char *name, float fallback) {
    const float value = gs_gguf_real(s->file, gs_key(s, name), 0, FLT_MAX, 0);
    return value ? value : fallback;
}

bool gs_flag(gs_settings *s, const char *name, bool fallback) {
    return gs_gguf_integer(s->file, gs_key(s, name), 0, 1, fallback);
}
