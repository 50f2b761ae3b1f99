/* Makes the arguments, file names and the output UTF-8 bytes, as they already are outside Windows. */
#pragma once

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <stdio.h>
#include <windows.h>

#include "apps/options.h"

static UINT console_code_page;

static void restore_console(void) { SetConsoleOutputCP(console_code_page); }

static void use_utf8(int *argc, char ***argv) {
    wchar_t **wide = CommandLineToArgvW(GetCommandLineW(), argc);
    if (!wide) die("out of memory.");
    *argv = allocate(*argc, sizeof **argv);
    for (int i = 0; i < *argc; i++) {
        const int bytes = WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, NULL, 0, NULL, NULL);
        (*argv)[i] = allocate(bytes, 1);
        WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, (*argv)[i], bytes, NULL, NULL);
    }
    LocalFree(wide);
    _setmode(_fileno(stdout), _O_BINARY);
    console_code_page = GetConsoleOutputCP();
    if (SetConsoleOutputCP(CP_UTF8)) atexit(restore_console);
}

static FILE *open_utf8(const char *path) {
    const int units = MultiByteToWideChar(CP_UTF8, 0, path, -1, NULL, 0);
    wchar_t *wide = allocate(units, sizeof *wide);
    MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, units);
    FILE *file = _wfopen(wide, L"rb");
    free(wide);
    return file;
}
#else
static void use_utf8(int *argc, char ***argv) {
    (void)argc;
    (void)argv;
}

static FILE *open_utf8(const char *path) { return fopen(path, "rb"); }
#endif
