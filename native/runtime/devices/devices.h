/* The GPU back ends beside the library, their devices, and memory on one. */
#pragma once

#include "base/json.h"
#include "base/memory.h"
#include "gpu/backend.h"

typedef struct {
    char name[16]; /* CUDA0, SYCL1 */
    const gs_backend *backend;
    int index;
    gs_device_facts facts;
} gs_device;

typedef struct {
    int count;
    gs_device all[2 * GS_MAX_DEVICES];
    bool has_backend;
    char faults[1024]; /* why each back end that is present has no device, or empty */
} gs_devices;

/* The first call starts the back ends, which can take a second. */
const gs_devices *gs_find_devices(void);

/* Writes the fields `backends` and `devices`. */
void gs_describe_devices(gs_json *json);

/* A queue, and allocations that are freed with it. Starts as {0}. */
typedef struct {
    const gs_device *device;
    gs_queue *queue;
    struct gs_device_allocation *newest;
    uint64_t bytes; /* of all that was asked for */
    bool is_full;
    gs_arena arena;
} gs_device_arena;

bool gs_device_open(gs_device_arena *arena, const gs_device *device);
void gs_device_close(gs_device_arena *arena);

/* From the first one that fails on, these only count bytes, so that gs_device_had_room can name the whole need. */
void *gs_device_alloc(gs_device_arena *arena, uint64_t bytes);
bool gs_device_had_room(const gs_device_arena *arena, const char *purpose, const char *remedy);

/* Sets the error if there is a fault. */
bool gs_device_did(const gs_device *device, gs_fault fault);

bool gs_device_copy(const gs_device_arena *arena, void *to, const void *from, size_t bytes);
