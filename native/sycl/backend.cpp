/* The GPU kernels through SYCL. Every entry catches what the runtime throws. */
#include <algorithm>
#include <cstdio>
#include <sycl/sycl.hpp>

#include "gpu/backend.h"

#define GS_DEVICE __attribute__((always_inline)) inline
#define GS_DEVICE_TABLE constexpr

struct gs_queue {
    std::exception_ptr late; /* what work on the queue threw after its call had returned */
    sycl::queue work;

    explicit gs_queue(const sycl::device &device)
        : work(
              device, [this](const sycl::exception_list &all) { late = all.size() ? *all.begin() : late; },
              sycl::property::queue::in_order()) {}
};

namespace gpu {

using sycl::cos, sycl::erf, sycl::exp, sycl::fabs, sycl::fma, sycl::fmax, sycl::log1p, sycl::rint, sycl::sin,
    sycl::sqrt, sycl::tanh;

/* SYCL's last dimension is the one that varies fastest. */
GS_DEVICE sycl::nd_item<3> item() { return sycl::ext::oneapi::this_work_item::get_nd_item<3>(); }
GS_DEVICE int thread_index() { return (int)item().get_local_id(2); }
GS_DEVICE int group_x() { return (int)item().get_group(2); }
GS_DEVICE int group_y() { return (int)item().get_group(1); }
GS_DEVICE int group_z() { return (int)item().get_group(0); }
GS_DEVICE void sync_group() { sycl::group_barrier(item().get_group()); }
GS_DEVICE float shuffle_xor(float value, int lanes) {
    return permute_group_by_xor(item().get_sub_group(), value, lanes);
}
GS_DEVICE float from_half(gs_half bits) { return sycl::bit_cast<sycl::half>(bits); }
GS_DEVICE gs_half to_half(float value) { return sycl::bit_cast<gs_half>(sycl::half(value)); }

GS_DEVICE int dot4(uint32_t a, uint32_t b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
}

template <class Kernel> struct Entry {
    Kernel kernel;

    [[sycl::reqd_sub_group_size(32), sycl::reqd_work_group_size(1, 1, Kernel::THREADS)]] void
    operator()(sycl::nd_item<3> own) const {
        kernel(*sycl::ext::oneapi::group_local_memory_for_overwrite<typename Kernel::Shared>(own.get_group()));
    }
};

template <class Kernel> void launch(gs_queue *queue, const Kernel &kernel, size_t x, size_t y, size_t z) {
    const sycl::nd_range<3> range({z, y, x * Kernel::THREADS}, {1, 1, Kernel::THREADS});
    queue->work.parallel_for(range, Entry<Kernel>{kernel});
}

} // namespace gpu

#include "gpu/steps.h"

namespace {

thread_local char message[512];

template <class Work> gs_fault attempt(Work work) noexcept {
    try {
        work();
        return nullptr;
    } catch (const std::exception &error) {
        snprintf(message, sizeof message, "%.400s. Check the device and its driver with sycl-ls.", error.what());
        return message;
    } catch (...) {
        return "the runtime failed, and gave no reason. Check the device and its driver with sycl-ls.";
    }
}

/* GPUs come first. */
std::vector<sycl::device> devices() {
    std::vector<sycl::device> all = sycl::device::get_devices();
    std::stable_partition(all.begin(), all.end(), [](const sycl::device &each) { return each.is_gpu(); });
    all.resize(std::min<size_t>(all.size(), GS_MAX_DEVICES));
    return all;
}

gs_fault list(gs_device_facts *facts, int *count) {
    *count = 0;
    const gs_fault fault = attempt([&] {
        for (const sycl::device &each : devices()) {
            gs_device_facts &own = facts[(*count)++];
            own = {"", each.get_info<sycl::info::device::global_mem_size>(), each.is_gpu()};
            snprintf(own.description, sizeof own.description, "%s, through %s",
                     each.get_info<sycl::info::device::name>().c_str(),
                     each.get_platform().get_info<sycl::info::platform::name>().c_str());
        }
    });
    return fault || *count ? fault : "no device was found. Install its Level Zero or OpenCL driver, and check sycl-ls.";
}

gs_fault open_queue(int index, gs_queue **queue) {
    *queue = nullptr;
    const gs_fault fault = attempt([&] {
        const sycl::device device = devices().at(index);
        if (sycl::is_compatible<gpu::Entry<gpu::Select>>(device)) *queue = new gs_queue(device);
    });
    return fault || *queue
               ? fault
               : "this build has no code for that chip, or it has no sub-groups of 32. Build again with its "
                 "target, or spir64, in sycl_target=.";
}

void close_queue(gs_queue *queue) {
    attempt([&] { queue->work.wait(); });
    delete queue;
}

void *allocate(gs_queue *queue, size_t bytes) {
    void *memory = nullptr;
    attempt([&] { memory = sycl::aligned_alloc_device(64, bytes, queue->work); });
    return memory;
}

void release(gs_queue *queue, void *memory) {
    attempt([&] { queue->work.wait(), sycl::free(memory, queue->work); });
}

gs_fault copy(gs_queue *queue, void *to, const void *from, size_t bytes) {
    return attempt([&] {
        queue->work.memcpy(to, from, bytes);
        queue->work.wait_and_throw();
        if (queue->late) std::rethrow_exception(queue->late);
    });
}

gs_fault run(gs_queue *queue, const gs_step *step, const gs_device_frame *frame) {
    return attempt([&] { gpu::start(queue, *step, *frame); });
}

} // namespace

extern "C" __attribute__((visibility("default"))) const gs_backend gs_backend_sycl = {
    GS_VERSION, list, open_queue, close_queue, allocate, release, copy, gpu::scratch_bytes, run};
