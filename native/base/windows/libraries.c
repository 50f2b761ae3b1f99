#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/windows/paths.h"

static char folder[GS_PATH_BYTES];

__attribute__((constructor)) static void find_folder(void) {
    const DWORD flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    HMODULE self;
    wide_path path;
    if (GetModuleHandleExW(flags, (const void *)folder, &self) && GetModuleFileNameW(self, path.text, GS_PATH_BYTES) &&
        WideCharToMultiByte(CP_UTF8, 0, path.text, -1, folder, sizeof folder, NULL, NULL))
        *strrchr(folder, '\\') = 0;
}

static wide_path path_of(const char *name) {
    char path[2 * GS_PATH_BYTES];
    snprintf(path, sizeof path, "%s\\%s", folder, name);
    return widen(path);
}

const char *gs_library_folder(void) { return folder; }

bool gs_library_exists(const char *name) { return GetFileAttributesW(path_of(name).text) != INVALID_FILE_ATTRIBUTES; }

const void *gs_library_symbol(const char *name, const char *symbol, const char *remedy) {
    HMODULE library = LoadLibraryW(path_of(name).text);
    const void *address = library ? (const void *)GetProcAddress(library, symbol) : NULL;
    if (!address) gs_fail("%s\\%s: %s %s", folder, name, last_reason().text, remedy);
    return address;
}
