/* Builds JSON text. */
#pragma once

#include "base/text.h"

/* Starts as {0}. */
typedef struct {
    char *bytes;
    size_t length, capacity;
    bool failed;
} gs_json;

__attribute__((format(printf, 2, 3))) void gs_json_printf(gs_json *json, const char *format, ...);

/* Quotes and escapes. Malformed UTF-8 becomes U+FFFD. */
void gs_json_string(gs_json *json, gs_text text);

/* Null when it is not finite. */
void gs_json_real(gs_json *json, double value);

/* Writes a comma, unless an array or object has just been opened. */
void gs_json_next(gs_json *json);

/* Hands over the text, or NULL when memory ran out. */
char *gs_json_finish(gs_json *json);
