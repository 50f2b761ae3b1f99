/* Strings that carry their length, and UTF-8. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    const char *bytes;
    size_t length;
} gs_text;

/* Arguments for "%.*s", clipped so that a file cannot crowd out the rest of a message. */
#define GS_SHOW(text) (int)((text).length < 96 ? (text).length : 96), (text).bytes

static inline gs_text gs_text_of(const char *string) { return (gs_text){string, strlen(string)}; }

static inline int gs_text_compare(gs_text a, gs_text b) {
    if (a.length != b.length) return a.length < b.length ? -1 : 1;
    return a.length ? memcmp(a.bytes, b.bytes, a.length) : 0;
}

static inline bool gs_text_is(gs_text text, const char *string) { return !gs_text_compare(text, gs_text_of(string)); }

static inline gs_text gs_slice(gs_text text, size_t start, size_t end) {
    return (gs_text){text.bytes + start, end - start};
}

static inline bool gs_has_at(gs_text text, size_t at, const char *string) {
    return text.length - at >= strlen(string) && !memcmp(text.bytes + at, string, strlen(string));
}

/* Reads the character at *at and steps past it. A malformed one gives -1 and a step of one byte. */
static inline int32_t gs_utf8_next(gs_text text, size_t *at) {
    const uint8_t *bytes = (const uint8_t *)text.bytes + (*at)++;
    if (bytes[0] < 0x80) return bytes[0];
    size_t extra = bytes[0] >= 0xf0 ? 3 : bytes[0] >= 0xe0 ? 2 : 1;
    if (bytes[0] < 0xc0 || bytes[0] > 0xf4 || extra > text.length - *at) return -1;
    int32_t character = bytes[0] & 0x3f >> extra;
    for (size_t i = 1; i <= extra; i++) {
        if ((bytes[i] & 0xc0) != 0x80) return -1;
        character = character << 6 | (bytes[i] & 0x3f);
    }
    static const int32_t lowest[] = {0, 0x80, 0x800, 0x10000};
    if (character < lowest[extra] || character > 0x10ffff || character >> 11 == 0xd800 >> 11) return -1;
    *at += extra;
    return character;
}
