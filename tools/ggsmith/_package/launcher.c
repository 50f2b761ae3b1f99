/* bin/NAME of a package. It becomes the best build of that program which the CPU and the OS support. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu_probe.h"
#include "launcher_table.h" /* written by launcher.py */

#define MAX_PATH_LENGTH 4096

static _Noreturn void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("error: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(1);
}

#ifdef _WIN32
#include <windows.h>

typedef wchar_t path_char;
#define PATH_FORMAT "%ls"
#define format_path(path, folder, variant)                                                                             \
    swprintf(path, MAX_PATH_LENGTH, L"%ls\\..\\variants\\%hs\\%ls", folder, variant, L"" PROGRAM)

static bool find_own_folder(wchar_t *path) {
    if (!GetModuleFileNameW(NULL, path, MAX_PATH_LENGTH)) return false;
    *wcsrchr(path, L'\\') = 0;
    return true;
}

static bool exists(const wchar_t *path) { return GetFileAttributesW(path) != INVALID_FILE_ATTRIBUTES; }

static BOOL WINAPI leave_to_child(DWORD event) { return event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT; }

/* Windows cannot replace a process. The job ends the child if this one is killed. */
static void become(wchar_t *path, char **argv) {
    (void)argv;
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits = {0};
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK;
    HANDLE job = CreateJobObjectW(NULL, NULL);
    SetInformationJobObject(job, JobObjectExtendedLimitInformation, &limits, sizeof limits);
    STARTUPINFOW start;
    GetStartupInfoW(&start);
    PROCESS_INFORMATION child;
    if (!CreateProcessW(path, GetCommandLineW(), NULL, NULL, TRUE, 0, NULL, NULL, &start, &child))
        fail("%ls cannot be started: Windows error %lu. Unpack the package again.", path, GetLastError());
    AssignProcessToJobObject(job, child.hProcess);
    SetConsoleCtrlHandler(leave_to_child, TRUE);
    WaitForSingleObject(child.hProcess, INFINITE);
    DWORD status = 1;
    GetExitCodeProcess(child.hProcess, &status);
    ExitProcess(status);
}

#else
#include <unistd.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#else
#include <sys/auxv.h>
#endif

typedef char path_char;
#define PATH_FORMAT "%s"
#define format_path(path, folder, variant)                                                                             \
    snprintf(path, MAX_PATH_LENGTH, "%s/../variants/%s/%s", folder, variant, PROGRAM)

/* It follows links, so that one on the PATH works. */
static bool find_own_folder(char *path) {
#ifdef __APPLE__
    char name[MAX_PATH_LENGTH];
    if (_NSGetExecutablePath(name, &(uint32_t){sizeof name}) || !realpath(name, path)) return false;
#else /* a chroot may have no /proc */
    if (!realpath("/proc/self/exe", path) && !realpath((const char *)getauxval(AT_EXECFN), path)) return false;
#endif
    *strrchr(path, '/') = 0;
    return true;
}

static bool exists(const char *path) { return !access(path, F_OK); }

/* The program gets its own path as its name, since it may look for its files from there. */
static void become(char *path, char **argv) {
    argv[0] = path;
    execv(path, argv);
    fail("%s cannot be started: %s. Unpack the package again.", path, strerror(errno));
}

#endif

int main(int argc, char **argv) {
    static path_char folder[MAX_PATH_LENGTH], path[MAX_PATH_LENGTH];
    if (argc < 1 || !find_own_folder(folder)) fail("%s cannot find its own file. Start it by its path.", PROGRAM);

    /* From the best down, each with the first feature that it needs and does not get, or NULL. */
#define NEEDS(feature, ...) !has(__VA_ARGS__) ? feature:
#define VARIANT(name, needs) {name, needs NULL},
    const struct {
        const char *name, *lacking;
    } variants[] = {EACH_VARIANT(VARIANT, NEEDS)};
    const int count = sizeof variants / sizeof *variants;

    const char *forced = getenv("GGSMITH_VARIANT");
    const bool is_forced = forced && *forced && strcmp(forced, "native");
    for (int i = 0; i < count; i++) {
        const char *name = variants[i].name, *lacking = variants[i].lacking;
        if (is_forced && strcmp(forced, name)) continue;
        if (is_forced && lacking)
            fail("GGSMITH_VARIANT=%s needs %s, which this CPU or OS lacks. Unset it.", name, lacking);
        const int length = format_path(path, folder, name);
        if (length < 0 || length >= MAX_PATH_LENGTH) fail("the package's path is too long. Move it.");
        if (!lacking && (is_forced || exists(path))) become(path, argv);
    }
    if (is_forced) fail("GGSMITH_VARIANT=%s is not in this package. Unset it, or use one of: " NAME_LIST ".", forced);
    if (variants[count - 1].lacking)
        fail("this package needs %s, which this CPU or OS lacks. Use one that has a variant below %s.",
             variants[count - 1].lacking, variants[count - 1].name);
    fail(PATH_FORMAT " does not exist. Keep bin/ and variants/ together, or link to this program.", path);
}
