/* How many threads are worth starting: one for each core that the process may use, within its cgroups' quotas. */
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/system.h"

#ifdef __linux__

/* The first two numbers of a file. Those that are not there are -1. */
typedef struct {
    long long first, second;
} numbers;

static numbers read_numbers(const char *folder, const char *name) {
    char path[2 * GS_PATH_BYTES];
    numbers found = {-1, -1};
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return found;
    if (fscanf(file, "%lld %lld", &found.first, &found.second) < 1) found.first = -1;
    fclose(file);
    return found;
}

/* A core's threads share its vector units, so a second one only adds waiting. */
static int count_cores(const char *root) {
    cpu_set_t allowed, cores = {0};
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return (int)sysconf(_SC_NPROCESSORS_ONLN);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        char name[96];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
        const long long lowest = read_numbers(root, name).first;
        CPU_SET(lowest < 0 ? cpu : lowest, &cores);
    }
    return CPU_COUNT(&cores);
}

/* Any group on the way up may have a quota. Inside a container only the top one is there. */
static int within_quotas(int count, const char *root, const char *controllers, const char *group) {
    char folder[GS_PATH_BYTES];
    const int top = snprintf(folder, sizeof folder, "%.1000s/sys/fs/cgroup%s", root, *controllers ? "/cpu" : "");
    snprintf(folder + top, sizeof folder - top, "%.2000s/", group);
    for (char *slash = strrchr(folder + top, '/'); slash; slash = strrchr(folder + top, '/')) {
        *slash = 0;
        numbers quota = read_numbers(folder, *controllers ? "cpu.cfs_quota_us" : "cpu.max");
        if (*controllers) quota.second = read_numbers(folder, "cpu.cfs_period_us").first;
        if (quota.first > 0 && quota.second > 0) count = (int)GS_MIN(count, GS_CEIL_DIV(quota.first, quota.second));
    }
    return count;
}

/* Each line is number:controllers:group. Version 2 names no controllers. */
int gs_usable_cores(const char *root) {
    int count = count_cores(root);
    char line[GS_PATH_BYTES], listed[GS_PATH_BYTES + 2];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *file = fopen(line, "re");
    if (!file) return count;
    while (fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":"); /* the number */
        const char *controllers = strsep(&rest, ":");
        const char *group = strsep(&rest, "\n");
        if (!group) continue;
        snprintf(listed, sizeof listed, ",%s,", controllers);
        if (!*controllers || strstr(listed, ",cpu,")) count = within_quotas(count, root, controllers, group);
    }
    fclose(file);
    return count;
}

#else

int gs_usable_cores(const char *root) {
    (void)root;
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

#endif
