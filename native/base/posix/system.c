#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <regex.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/numbers.h"

static const char *remedy_for(int error, const char *otherwise) {
    switch (error) {
    case EACCES: return "Check the permissions of the file and its folders.";
    case EMFILE: return "Raise `ulimit -n`.";
    case ENFILE: return "Close other programs.";
    case ENOMEM: return "Raise the memory limit, or use a smaller file.";
    default: return otherwise;
    }
}

static bool map_descriptor(gs_mapping *mapping, int descriptor, const char *path) {
    struct stat status;
    if (fstat(descriptor, &status) || !S_ISREG(status.st_mode)) return gs_fail(GS_NOT_A_FILE, path);
    if (!status.st_size) return true;
    void *bytes = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (bytes == MAP_FAILED)
        return gs_fail("%s: cannot be mapped: %s. %s", path, strerror(errno),
                       remedy_for(errno, "Copy it to a local disk."));
    gs_prefer_huge_pages(bytes, status.st_size); /* it decides how the parts that are not cached yet are read */
    *mapping = (gs_mapping){bytes, status.st_size};
    return true;
}

bool gs_map_file(gs_mapping *mapping, const char *path) {
    *mapping = (gs_mapping){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe with no writer would block */
    if (descriptor < 0) return gs_fail("%s: %s. %s", path, strerror(errno), remedy_for(errno, "Check the path."));
    bool mapped = map_descriptor(mapping, descriptor, path);
    close(descriptor);
    return mapped;
}

void gs_unmap_file(gs_mapping *mapping) {
    if (mapping->bytes) munmap((void *)mapping->bytes, mapping->size);
    *mapping = (gs_mapping){0};
}

void gs_prefer_huge_pages(void *memory, size_t bytes) {
    const uintptr_t huge = 2 << 20;
    const uintptr_t first = GS_ROUND_UP((uintptr_t)memory, huge), end = ((uintptr_t)memory + bytes) / huge * huge;
    if (first >= end) return;
#ifdef MADV_HUGEPAGE
    madvise((void *)first, end - first, MADV_HUGEPAGE);
#endif
}

struct gs_regex {
    regex_t compiled;
};

gs_regex *gs_regex_create(const char *expression, char *cause, size_t capacity) {
    gs_regex *pattern = malloc(sizeof *pattern);
    const int error = pattern ? regcomp(&pattern->compiled, expression, REG_EXTENDED | REG_NOSUB) : REG_ESPACE;
    if (!error) return pattern;
    regerror(error, NULL, cause, capacity);
    free(pattern);
    return NULL;
}

bool gs_regex_occurs(const gs_regex *pattern, const char *text) {
    return !regexec(&pattern->compiled, text, 0, NULL, 0);
}

void gs_regex_free(gs_regex *pattern) {
    regfree(&pattern->compiled);
    free(pattern);
}
