#include "base/json.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

/* Free text goes through gs_json_string, so one formatted piece is short. */
enum { LONGEST_PIECE = 255 };

static void append(gs_json *json, const char *bytes, size_t length) {
    if (json->failed) return;
    if (json->length + length >= json->capacity) {
        json->capacity = 2 * (json->length + length + 1);
        char *grown = realloc(json->bytes, json->capacity);
        json->failed = !grown;
        if (json->failed) return;
        json->bytes = grown;
    }
    memcpy(json->bytes + json->length, bytes, length);
    json->length += length;
    json->bytes[json->length] = 0;
}

void gs_json_printf(gs_json *json, const char *format, ...) {
    char piece[LONGEST_PIECE + 1];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(piece, sizeof piece, format, arguments);
    va_end(arguments);
    append(json, piece, strlen(piece));
}

void gs_json_string(gs_json *json, gs_text text) {
    append(json, "\"", 1);
    for (size_t at = 0; at < text.length;) {
        size_t start = at;
        int32_t character = gs_utf8_next(text, &at);
        if (character < ' ' || character == '"' || character == '\\')
            gs_json_printf(json, "\\u%04x", character < 0 ? 0xfffd : character);
        else append(json, text.bytes + start, at - start);
    }
    append(json, "\"", 1);
}

void gs_json_real(gs_json *json, double value) {
    char text[64] = "null";
    if (isfinite(value)) snprintf(text, sizeof text, "%.17g", value);
    /* The host program's locale may have a decimal point of its own. */
    const int whole = (int)strspn(text, "0123456789+-enul");
    const char *fraction = strpbrk(text + whole, "0123456789");
    gs_json_printf(json, "%.*s%s%s", whole, text, fraction ? "." : "", fraction ? fraction : "");
}

void gs_json_next(gs_json *json) {
    if (!json->failed && !strchr("[{", json->bytes[json->length - 1])) append(json, ",", 1);
}

char *gs_json_finish(gs_json *json) {
    if (!json->failed) return json->bytes;
    free(json->bytes);
    gs_fail("out of memory while writing a description.");
    return NULL;
}
