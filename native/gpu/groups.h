/* Threads that work together.
 *
 * A kernel is a struct of its arguments, with the size of its group as THREADS, the group's memory as Shared, and
 * operator()(Shared &). Groups are made of warps of 32. No kernel uses doubles, which many GPUs lack.
 *
 * Before it includes this folder, an API's layer defines GS_DEVICE and GS_DEVICE_TABLE, and in the namespace gpu:
 *     thread_index(), group_x(), group_y(), group_z(), sync_group(), shuffle_xor(value, lanes)
 *     dot4(a, b, sum) on signed bytes, from_half(bits), to_half(value), and the float forms of <math.h>
 *     launch(queue, kernel, groups_x, groups_y, groups_z)                                                          */
#pragma once

#include <math.h>

#include "gpu/backend.h"

#define GS_UNROLL _Pragma("unroll")
#define GS_LOOP _Pragma("unroll 1")

namespace gpu {

constexpr int WARP = 32;

struct Nothing {};

/* Each gives its result to all of LANES neighbouring threads. The whole warp must call it. */
template <int LANES = WARP> GS_DEVICE float sum_of_lanes(float value) {
    GS_UNROLL
    for (int distance = LANES / 2; distance; distance /= 2) value += shuffle_xor(value, distance);
    return value;
}

template <int LANES = WARP> GS_DEVICE float largest_lane(float value) {
    GS_UNROLL
    for (int distance = LANES / 2; distance; distance /= 2) value = fmax(value, shuffle_xor(value, distance));
    return value;
}

template <int THREADS> struct GroupSum {
    float of_warps[THREADS / WARP];

    GS_DEVICE float operator()(float value) {
        value = sum_of_lanes(value);
        if (thread_index() % WARP == 0) of_warps[thread_index() / WARP] = value;
        sync_group();
        float sum = 0;
        for (const float each : of_warps) sum += each;
        sync_group();
        return sum;
    }
};

/* Starts the kernels of one step, and hands out its scratch memory. Without a queue it only counts that memory. */
struct Launcher {
    gs_queue *queue;
    const gs_device_frame &frame;
    size_t taken = 0;

    template <class Item> Item *take(size_t count) {
        const uintptr_t address = (uintptr_t)frame.scratch + taken;
        taken += GS_ROUND_UP(count * sizeof(Item), 256);
        return (Item *)address;
    }

    template <class Kernel> void operator()(const Kernel &kernel, int x, int y = 1, int z = 1) const {
        if (queue) launch(queue, kernel, x, y, z);
    }

    /* While it only counts, the buffers do not exist yet. */
    gs_rows rows(gs_view view) const { return queue ? gs_rows_in(frame.buffers, view, 0) : gs_rows{}; }
};

} // namespace gpu
