// Checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/core/context.h"
#include "kernels/core/gpu/limits.h"

namespace encoding_ops::kernels {

// If the build does not suit the GPU or its driver, the message says how to rebuild (mismatch.h).
[[noreturn]] void throw_cuda_error(cudaError_t status, int device, const char* action);

inline void check_cuda(const CudaContext& context, cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw_cuda_error(status, context.device, action);
}

// We link our own CUDA runtime, which may not have seen this thread yet. cudaSetDevice() is called
// only when needed, because it binds the primary context and would displace a green context that
// torch has made current.
inline void select_device(const CudaContext& context) {
  int current = 0;
  check_cuda(context, cudaGetDevice(&current), "find the current GPU");
  if (current != context.device)
    check_cuda(context, cudaSetDevice(context.device), "select the GPU");
}

// A portable context gets the limits of the oldest supported GPU: no opt-in shared memory and no
// cooperative launch.
inline GpuLimits gpu_limits(const CudaContext& context) {
  const auto query = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check_cuda(context, cudaDeviceGetAttribute(&value, attribute, context.device), "query the GPU");
    return value;
  };
  const int shared_bytes = query(context.portable ? cudaDevAttrMaxSharedMemoryPerBlock
                                                  : cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return {.multiprocessors = query(cudaDevAttrMultiProcessorCount),
          .shared_bytes_per_block = std::min(shared_bytes, context.max_shared_bytes),
          .cooperative_launch = !context.portable && query(cudaDevAttrCooperativeLaunch) != 0};
}

// In a call, write LaunchShape{.blocks = ...}: without the name, nvcc 12.1 and 12.2 fail.
struct LaunchShape {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  bool cooperative = false;  // all blocks are co-resident, so they may wait for each other
  // Programmatic dependent launch: the kernel may start once the previous one has called
  // admit_next_kernel(), and must itself call wait_for_previous_kernel(). Only for code compiled
  // for sm_90 or later.
  bool starts_early = false;
};

// Caps the minimum-blocks argument of __launch_bounds__, which may not ask for more threads than a
// multiprocessor of the target architecture holds.
constexpr int resident_blocks(int threads, int blocks) {
#if __CUDA_ARCH__ == 750
  constexpr int kMaxThreads = 1024;
#elif __CUDA_ARCH__ <= 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
  constexpr int kMaxThreads = 2048;
#else
  constexpr int kMaxThreads = 1536;
#endif
  return std::min(blocks, kMaxThreads / threads);
}

__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Returns false, having queued nothing, if a cooperative grid does not fit. That happens when the
// process is confined to a part of the GPU.
template <typename... Params>
bool launch(const CudaContext& context, void (*kernel)(Params...), const LaunchShape& shape,
            std::type_identity_t<Params>... arguments) {
  select_device(context);
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  if (shape.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  // Saturate, so that an oversized grid fails to launch instead of wrapping around.
  const int64_t blocks = std::min<int64_t>(shape.blocks, UINT32_MAX);
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(blocks),
                                  .blockDim = static_cast<unsigned>(shape.threads),
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = context.stream,
                                  .attrs = attributes,
                                  .numAttrs = count};
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (status == cudaErrorCooperativeLaunchTooLarge) {
    cudaGetLastError();
    return false;
  }
  check_cuda(context, status, "launch a kernel");
  return true;
}

// Queues a memset of `count` elements, and returns `data`.
template <typename T>
T* filled(const CudaContext& context, T* data, int64_t count, uint8_t byte) {
  select_device(context);
  check_cuda(context, cudaMemsetAsync(data, byte, count * sizeof(T), context.stream),
             "clear memory");
  return data;
}

template <typename T>
T* zeroed(const CudaContext& context, T* data, int64_t count) {
  return filled(context, data, count, 0);
}

struct PreparedKernel {
  // The compute capability that the kernel was compiled for, times ten. It may be below the GPU's.
  int capability;
  int dynamic_shared_bytes;  // the most that a launch may ask for
};

// Opts kKernel in to all the shared memory that the GPU can give one block. Each host thread
// remembers the result for its latest device.
template <auto kKernel>
PreparedKernel prepare_kernel(const CudaContext& context, const GpuLimits& limits) {
  thread_local int prepared_device = -1;
  thread_local PreparedKernel prepared{};
  if (prepared_device != context.device) {
    cudaFuncAttributes attributes;
    select_device(context);
    check_cuda(context, cudaFuncGetAttributes(&attributes, kKernel), "load a kernel");
    const int bytes = limits.shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes);
    check_cuda(context,
               cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
               "reserve shared memory");
    prepared = {.capability = attributes.ptxVersion, .dynamic_shared_bytes = bytes};
    prepared_device = context.device;
  }
  return prepared;
}

}  // namespace encoding_ops::kernels
