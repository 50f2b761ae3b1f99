/* The GPU kernels through CUDA's runtime. Nothing here needs the C++ library, so the driver is the only dependency. */
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpu/backend.h"

#define GS_DEVICE __device__ __forceinline__
#define GS_DEVICE_TABLE static __device__ const

struct gs_queue {
    int device;
    cudaStream_t stream;
    cudaError_t launching; /* the first launch that failed in this step */
};

namespace gpu {

GS_DEVICE int thread_index() { return (int)threadIdx.x; }
GS_DEVICE int group_x() { return (int)blockIdx.x; }
GS_DEVICE int group_y() { return (int)blockIdx.y; }
GS_DEVICE int group_z() { return (int)blockIdx.z; }
GS_DEVICE void sync_group() { __syncthreads(); }
GS_DEVICE float shuffle_xor(float value, int lanes) { return __shfl_xor_sync(~0u, value, lanes); }
GS_DEVICE int dot4(uint32_t a, uint32_t b, int sum) { return __dp4a((int)a, (int)b, sum); }
GS_DEVICE float from_half(gs_half bits) { return __half2float(__ushort_as_half(bits)); }
GS_DEVICE gs_half to_half(float value) { return __half_as_ushort(__float2half_rn(value)); }

template <class Kernel>
__global__ void __launch_bounds__(Kernel::THREADS) entry(const __grid_constant__ Kernel kernel) {
    __shared__ typename Kernel::Shared shared;
    kernel(shared);
}

template <class Kernel> void launch(gs_queue *queue, Kernel kernel, int x, int y, int z) {
    void *arguments[] = {&kernel};
    if (!queue->launching)
        queue->launching = cudaLaunchKernel(entry<Kernel>, dim3(x, y, z), Kernel::THREADS, arguments, 0, queue->stream);
}

} // namespace gpu

#include "gpu/steps.h"

namespace {

thread_local char message[512];

gs_fault explain(cudaError_t error) {
    int driver = 0;
    if (!error) return nullptr;
    if (error == cudaErrorNoDevice) return "no NVIDIA GPU was found. Check nvidia-smi and CUDA_VISIBLE_DEVICES.";
    if (error == cudaErrorMemoryAllocation) return "its memory is full. End the other programs that use it.";
    if (cudaDriverGetVersion(&driver) || !driver || error == cudaErrorStubLibrary)
        return "no NVIDIA driver is installed. Install one to use a GPU.";
    if (error == cudaErrorInsufficientDriver || error == cudaErrorUnsupportedPtxVersion)
        snprintf(
            message, sizeof message,
            "the NVIDIA driver runs CUDA %d.%d, but this build is for %d.%d. Update the driver, or build with that "
            "toolkit.",
            driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    else
        snprintf(message, sizeof message, "%s (%s). Check the GPU with nvidia-smi.", cudaGetErrorString(error),
                 cudaGetErrorName(error));
    return message;
}

gs_fault list(gs_device_facts *facts, int *count) {
    int found = 0;
    cudaError_t error = cudaGetDeviceCount(&found);
    for (*count = 0; !error && *count < GS_MIN(found, (int)GS_MAX_DEVICES); ++*count, facts++) {
        cudaDeviceProp properties;
        if ((error = cudaGetDeviceProperties(&properties, *count))) break;
        *facts = {"", properties.totalGlobalMem, true};
        snprintf(facts->description, sizeof facts->description, "%.120s, sm_%d", properties.name,
                 10 * properties.major + properties.minor);
    }
    return explain(error);
}

gs_fault open_queue(int device, gs_queue **queue) {
    cudaFuncAttributes attributes;
    cudaStream_t stream;
    cudaError_t error = cudaSetDevice(device);
    if (!error) error = cudaFuncGetAttributes(&attributes, gpu::entry<gpu::Select>);
    if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction)
        return "this build has no code for that chip. Build again with its architecture in cuda_arch=.";
    if (error || (error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking))) return explain(error);
    if ((*queue = (gs_queue *)malloc(sizeof **queue))) **queue = {device, stream};
    else cudaStreamDestroy(stream);
    return *queue ? nullptr : "the host is out of memory.";
}

void close_queue(gs_queue *queue) {
    if (!cudaSetDevice(queue->device)) cudaStreamDestroy(queue->stream);
    free(queue);
}

void *allocate(gs_queue *queue, size_t bytes) {
    void *memory;
    return cudaSetDevice(queue->device) || cudaMalloc(&memory, bytes) ? nullptr : memory;
}

void release(gs_queue *queue, void *memory) {
    if (!cudaSetDevice(queue->device)) cudaFree(memory);
}

gs_fault copy(gs_queue *queue, void *to, const void *from, size_t bytes) {
    cudaError_t error = cudaSetDevice(queue->device);
    if (!error) error = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue->stream);
    return explain(error ? error : cudaStreamSynchronize(queue->stream));
}

gs_fault run(gs_queue *queue, const gs_step *step, const gs_device_frame *frame) {
    queue->launching = cudaSetDevice(queue->device);
    gpu::start(queue, *step, *frame);
    return explain(queue->launching);
}

} // namespace

extern "C" __attribute__((visibility("default"))) const gs_backend gs_backend_cuda = {
    GS_VERSION, list, open_queue, close_queue, allocate, release, copy, gpu::scratch_bytes, run};
