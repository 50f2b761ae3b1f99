/* Bytes that grow as they are written. */
#pragma once

#include <stdlib.h>

#include "base/error.h"
#include "base/text.h"

/* Starts as {0}, and `bytes` is released with free. After a failure it takes nothing more, so a writer can go on and
 * look at `failed` once. */
typedef struct {
    char *bytes;
    size_t length, room;
    bool failed;
} gs_text_buffer;

/* Makes room for that many bytes past the length. */
static inline bool gs_reserve(gs_text_buffer *buffer, size_t more) {
    if (buffer->failed) return false;
    if (buffer->bytes && more <= buffer->room - buffer->length) return true;
    const size_t room = 2 * buffer->length + more + 64;
    char *bytes = realloc(buffer->bytes, room);
    buffer->failed = !bytes;
    if (!bytes) return gs_fail("out of memory: %.0f MB more are needed. Use a shorter text.", (double)room / 1e6);
    buffer->bytes = bytes;
    buffer->room = room;
    return true;
}

static inline void gs_append(gs_text_buffer *buffer, gs_text text) {
    if (!gs_reserve(buffer, text.length)) return;
    memcpy(buffer->bytes + buffer->length, text.bytes, text.length);
    buffer->length += text.length;
}

/* Empty after a failure. */
static inline gs_text gs_written(const gs_text_buffer *buffer) {
    return buffer->failed || !buffer->bytes ? gs_text_of("") : (gs_text){buffer->bytes, buffer->length};
}
