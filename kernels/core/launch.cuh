// Checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "kernels/core/context.h"
#include "kernels/core/gpu_limits.h"

namespace encoding_ops::kernels {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("encoding-ops: CUDA failed to ") + action + ": " +
                           cudaGetErrorString(status));
}

// A portable context reports the least that a supported GPU has.
inline GpuLimits gpu_limits(const CudaContext& context) {
  const auto query = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, attribute, context.device), "query the GPU");
    return value;
  };
  return {
      .multiprocessors = query(cudaDevAttrMultiProcessorCount),
      .shared_bytes_per_block = query(context.portable ? cudaDevAttrMaxSharedMemoryPerBlock
                                                       : cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .cooperative_launch = !context.portable && query(cudaDevAttrCooperativeLaunch) != 0};
}

struct LaunchShape {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  bool cooperative = false;  // all blocks run at once, so they may wait for each other
};

// Returns false, having queued nothing, if a cooperative grid does not fit. That happens when the
// process is confined to a part of the GPU.
template <typename... Params>
bool launch(const CudaContext& context, void (*kernel)(Params...), const LaunchShape& shape,
            std::type_identity_t<Params>... arguments) {
  // Our copy of the runtime is not torch's, and this thread may be new to it.
  int current = 0;
  check_cuda(cudaGetDevice(&current), "find the current GPU");
  if (current != context.device) check_cuda(cudaSetDevice(context.device), "select the GPU");

  cudaLaunchAttribute cooperative{};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(shape.blocks),
                                  .blockDim = static_cast<unsigned>(shape.threads),
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = context.stream,
                                  .attrs = &cooperative,
                                  .numAttrs = shape.cooperative ? 1U : 0U};
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (status == cudaErrorCooperativeLaunchTooLarge) {
    cudaGetLastError();
    return false;
  }
  check_cuda(status, "launch a kernel");
  return true;
}

template <typename Kernel>
cudaFuncAttributes kernel_attributes(const CudaContext& context, Kernel kernel) {
  cudaFuncAttributes attributes;
  check_cuda(cudaSetDevice(context.device), "select the GPU");
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  return attributes;
}

// The compute capability that kKernel was compiled for, times ten. It may be below the GPU's.
template <auto kKernel>
int compiled_capability(const CudaContext& context) {
  thread_local int known_device = -1;
  thread_local int capability = 0;
  if (known_device != context.device) {
    capability = kernel_attributes(context, kKernel).ptxVersion;
    known_device = context.device;
  }
  return capability;
}

// Lets kKernel use all the shared memory that the GPU can give one block, and returns how much of
// that is left for its dynamic part.
template <auto kKernel>
int unlock_shared_memory(const CudaContext& context, const GpuLimits& limits) {
  thread_local int unlocked_device = -1;
  thread_local int static_bytes = 0;
  if (unlocked_device != context.device) {
    static_bytes = static_cast<int>(kernel_attributes(context, kKernel).sharedSizeBytes);
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    limits.shared_bytes_per_block - static_bytes),
               "reserve shared memory");
    unlocked_device = context.device;
  }
  return limits.shared_bytes_per_block - static_bytes;
}

}  // namespace encoding_ops::kernels
