#pragma once

#include <windows.h>

#include "base/system.h"

typedef struct {
    wchar_t text[GS_PATH_BYTES];
} wide_path;

/* A path that is too long becomes an empty one, which names no file. */
static inline wide_path widen(const char *path) {
    wide_path wide;
    if (!MultiByteToWideChar(CP_UTF8, 0, path, -1, wide.text, GS_PATH_BYTES)) wide.text[0] = 0;
    return wide;
}

typedef struct {
    char text[512];
} reason;

/* The thread's last error as a sentence. */
static inline reason last_reason(void) {
    const DWORD flags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
    wchar_t wide[160];
    reason why = {"Windows gives no reason."};
    DWORD length = FormatMessageW(flags, NULL, GetLastError(), 0, wide, ARRAYSIZE(wide), NULL);
    while (length && wide[length - 1] == L' ') wide[--length] = 0;
    if (length) WideCharToMultiByte(CP_UTF8, 0, wide, -1, why.text, sizeof why.text, NULL, NULL);
    return why;
}
