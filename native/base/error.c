#include "base/error.h"

#include <stdio.h>

#include "ggsmith.h"

enum { SUBJECT_BYTES = 1024, CAUSE_BYTES = 1024 };

static _Thread_local char message[SUBJECT_BYTES + CAUSE_BYTES];

const char *gs_error(void) { return message; }

bool gs_vfail(const char *subject, const char *format, va_list arguments) {
    int used = subject ? snprintf(message, sizeof message, "%.*s: ", (int)SUBJECT_BYTES, subject) : 0;
    vsnprintf(message + used, sizeof message - used, format, arguments);
    /* Names from a file end up here, and must not break the line or drive the terminal. */
    for (char *c = message; *c; c++)
        if ((unsigned char)*c < ' ') *c = '?';
    return false;
}

bool gs_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    gs_vfail(NULL, format, arguments);
    va_end(arguments);
    return false;
}
