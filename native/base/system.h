/* What differs between operating systems: posix/ and windows/ each define all of it. Paths are UTF-8 on Windows.
 * Failures set the error message. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const uint8_t *bytes; /* NULL for an empty file */
    size_t size;
} gs_mapping;

bool gs_map_file(gs_mapping *mapping, const char *path);
void gs_unmap_file(gs_mapping *mapping);

#define GS_NOT_A_FILE "%s: not a regular file. Give a GGUF file; `ggsmith convert` makes one from a folder."

/* `root` stands before Linux's /sys and /proc, for the tests. */
int gs_usable_cores(const char *root);

/* A hint. Touching one byte may then take 2 MB. */
void gs_prefer_huge_pages(void *memory, size_t bytes);

/* A POSIX extended regular expression. One that cannot be made writes its cause, and sets no error. */
typedef struct gs_regex gs_regex;

gs_regex *gs_regex_create(const char *expression, char *cause, size_t capacity);
bool gs_regex_occurs(const gs_regex *pattern, const char *text);
void gs_regex_free(gs_regex *pattern);

/* Libraries beside our own, by file name. These are an object apart, which a static program never links. */

enum { GS_PATH_BYTES = 4096 };

const char *gs_library_folder(void);
bool gs_library_exists(const char *name);

/* Opens the library for the life of the process. */
const void *gs_library_symbol(const char *name, const char *symbol, const char *remedy);

#define GS_REMEDY_REINSTALL "Build or install ggsmith again."
