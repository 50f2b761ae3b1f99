#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"

static char folder[GS_PATH_BYTES];

/* Our own path may be relative, so it is resolved before the program can move. */
__attribute__((constructor)) static void find_folder(void) {
    Dl_info self;
    char *resolved = dladdr(folder, &self) ? realpath(self.dli_fname, NULL) : NULL;
    if (resolved) snprintf(folder, sizeof folder, "%.*s", (int)(strrchr(resolved, '/') - resolved), resolved);
    free(resolved);
}

typedef struct {
    char text[2 * GS_PATH_BYTES];
} path;

static path path_of(const char *name) {
    path library;
    snprintf(library.text, sizeof library.text, "%s/%s", folder, name);
    return library;
}

const char *gs_library_folder(void) { return folder; }

bool gs_library_exists(const char *name) { return !access(path_of(name).text, R_OK); }

const void *gs_library_symbol(const char *name, const char *symbol, const char *remedy) {
    void *library = dlopen(path_of(name).text, RTLD_NOW | RTLD_LOCAL);
    const void *address = library ? dlsym(library, symbol) : NULL;
    if (!address) gs_fail("%s. %s", dlerror(), remedy);
    return address;
}
