#include <stdio.h>

#include "base/error.h"
#include "base/windows/paths.h"

static bool map_handle(gs_mapping *mapping, HANDLE file, const char *path) {
    BY_HANDLE_FILE_INFORMATION status;
    if (GetFileType(file) != FILE_TYPE_DISK || !GetFileInformationByHandle(file, &status) ||
        status.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY)
        return gs_fail(GS_NOT_A_FILE, path);
    const size_t size = (size_t)status.nFileSizeHigh << 32 | status.nFileSizeLow;
    if (!size) return true;
    HANDLE section = CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL);
    const void *bytes = section ? MapViewOfFile(section, FILE_MAP_READ, 0, 0, 0) : NULL;
    if (bytes) *mapping = (gs_mapping){bytes, size};
    else gs_fail("%s: cannot be mapped: %s Copy it to a local disk.", path, last_reason().text);
    if (section) CloseHandle(section);
    return bytes;
}

bool gs_map_file(gs_mapping *mapping, const char *path) {
    *mapping = (gs_mapping){0};
    HANDLE file = CreateFileW(widen(path).text, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING,
                              FILE_FLAG_BACKUP_SEMANTICS /* opens a folder too, to say what it is */, NULL);
    if (file == INVALID_HANDLE_VALUE) return gs_fail("%s: %s Check the path.", path, last_reason().text);
    bool mapped = map_handle(mapping, file, path);
    CloseHandle(file);
    return mapped;
}

void gs_unmap_file(gs_mapping *mapping) {
    if (mapping->bytes) UnmapViewOfFile(mapping->bytes);
    *mapping = (gs_mapping){0};
}

/* The mask is empty when the process spans several groups of processors. */
int gs_usable_cores(const char *root) {
    (void)root;
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION parts[512];
    DWORD bytes = sizeof parts;
    DWORD_PTR allowed, all;
    int count = 0;
    if (!GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) || !allowed) allowed = ~(DWORD_PTR)0;
    if (!GetLogicalProcessorInformation(parts, &bytes)) return (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    for (size_t i = 0; i < bytes / sizeof *parts; i++)
        count += parts[i].Relationship == RelationProcessorCore && parts[i].ProcessorMask & allowed;
    return count;
}

void gs_prefer_huge_pages(void *memory, size_t bytes) {
    (void)memory;
    (void)bytes;
}

/* Only -ot uses patterns, and no GPU back end is built for Windows. */
gs_regex *gs_regex_create(const char *expression, char *cause, size_t capacity) {
    (void)expression;
    snprintf(cause, capacity, "the Windows build takes none, so leave out -ot");
    return NULL;
}

bool gs_regex_occurs(const gs_regex *pattern, const char *text) {
    (void)pattern;
    (void)text;
    return false;
}

void gs_regex_free(gs_regex *pattern) { (void)pattern; }
