/* Compiled twice, as variants.c is. A static library opens no back end. */
#include "runtime/devices/devices.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"
#include "ggsmith.h"
#include "runtime/variants.h"
#include "variant_table.h"

static struct backend {
    const char *name, *library, *symbol, *remedy;
    bool is_present;
    char fault[480];
} backends[] = {
    {"CUDA", "libggsmith-cuda" GS_LIBRARY_SUFFIX, "gs_backend_cuda", GS_REMEDY_REINSTALL},
    {"SYCL", "libggsmith-sycl" GS_LIBRARY_SUFFIX, "gs_backend_sycl",
     "Install Intel's oneAPI DPC++ runtime, and put its lib folder in LD_LIBRARY_PATH."},
};

static gs_devices found;
static long finder; /* the process */

static const gs_backend *open_backend(struct backend *b) {
#ifdef GS_STATIC
    (void)b;
    return NULL;
#else
    b->is_present = gs_library_exists(b->library);
    return b->is_present ? gs_open_table(b->library, b->symbol, b->remedy) : NULL;
#endif
}

static void add_devices(struct backend *b) {
    const gs_backend *backend = open_backend(b);
    if (!b->is_present) return;
    found.has_backend = true;
    gs_device_facts facts[GS_MAX_DEVICES];
    int count = 0;
    const gs_fault fault = backend ? backend->list(facts, &count) : gs_error();
    if (fault) {
        const size_t used = strlen(found.faults);
        snprintf(b->fault, sizeof b->fault, "%s", fault);
        snprintf(found.faults + used, sizeof found.faults - used, "%s%s: %s", used ? " " : "", b->name, b->fault);
        return;
    }
    for (int i = 0; i < GS_MIN(count, GS_MAX_DEVICES); i++) {
        gs_device *device = &found.all[found.count++];
        *device = (gs_device){.backend = backend, .index = i, .facts = facts[i]};
        snprintf(device->name, sizeof device->name, "%.4s%d", b->name, i);
    }
}

static void find(void) {
    finder = getpid();
    for (int i = 0; i < GS_COUNT(backends); i++) add_devices(&backends[i]);
}

const gs_devices *gs_find_devices(void) {
    static const gs_devices AFTER_FORK = {
        .has_backend = true, .faults = "a device cannot be used after a fork. Start this process afresh, with spawn."};
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find);
    return found.count && finder != getpid() ? &AFTER_FORK : &found;
}

void gs_describe_devices(gs_json *json) {
    const gs_devices *devices = gs_find_devices();
    gs_json_printf(json, "\"backends\":[");
    for (const struct backend *b = backends; b < backends + GS_COUNT(backends); b++) {
        if (!b->is_present) continue;
        gs_json_next(json);
        gs_json_printf(json, "{\"name\":\"%s\",\"fault\":", b->name);
        if (*b->fault) gs_json_string(json, gs_text_of(b->fault));
        else gs_json_printf(json, "null");
        gs_json_printf(json, "}");
    }
    gs_json_printf(json, "],\"devices\":[");
    for (const gs_device *d = devices->all; d < devices->all + devices->count; d++) {
        gs_json_next(json);
        gs_json_printf(json, "{\"name\":\"%s\",\"description\":", d->name);
        gs_json_string(json, gs_text_of(d->facts.description));
        gs_json_printf(json, ",\"memory\":%.0f,\"gpu\":%s}", (double)d->facts.memory,
                       d->facts.is_gpu ? "true" : "false");
    }
    gs_json_printf(json, "]");
}

struct gs_device_allocation {
    struct gs_device_allocation *older;
    void *memory;
};

bool gs_device_did(const gs_device *device, gs_fault fault) {
    return !fault || gs_fail("%s (%s): %s", device->name, device->facts.description, fault);
}

bool gs_device_open(gs_device_arena *arena, const gs_device *device) {
    *arena = (gs_device_arena){device};
    return gs_device_did(device, device->backend->open(device->index, &arena->queue));
}

void gs_device_close(gs_device_arena *arena) {
    for (; arena->newest; arena->newest = arena->newest->older)
        arena->device->backend->release(arena->queue, arena->newest->memory);
    if (arena->queue) arena->device->backend->close(arena->queue);
    gs_arena_free(&arena->arena);
    *arena = (gs_device_arena){0};
}

/* Some drivers promise more than there is, and fail later. */
void *gs_device_alloc(gs_device_arena *arena, uint64_t bytes) {
    arena->bytes += bytes;
    if (arena->bytes > arena->device->facts.memory) arena->is_full = true;
    if (arena->is_full || !bytes) return NULL;
    struct gs_device_allocation *added = GS_NEW(&arena->arena, struct gs_device_allocation, 1);
    void *memory = added ? arena->device->backend->allocate(arena->queue, bytes) : NULL;
    arena->is_full = !memory;
    if (!memory) return NULL;
    *added = (struct gs_device_allocation){arena->newest, memory};
    arena->newest = added;
    return memory;
}

bool gs_device_had_room(const gs_device_arena *arena, const char *purpose, const char *remedy) {
    return !arena->is_full ||
           gs_fail("%s has too little free memory for %s: %.1f MB are needed, and it has %.1f MB in all. %s",
                   arena->device->name, purpose, (double)arena->bytes / 1e6, (double)arena->device->facts.memory / 1e6,
                   remedy);
}

bool gs_device_copy(const gs_device_arena *arena, void *to, const void *from, size_t bytes) {
    return !bytes || gs_device_did(arena->device, arena->device->backend->copy(arena->queue, to, from, bytes));
}
