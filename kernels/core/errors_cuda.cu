// Turns a CUDA status into an exception, with advice if the build does not suit the GPU.
#include <cuda.h>
#include <dlfcn.h>

#include <optional>
#include <stdexcept>
#include <string>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/mismatch.h"

namespace encoding_ops::kernels {
namespace {

std::optional<Mismatch> mismatch_behind(cudaError_t status) {
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return Mismatch::kNoCode;
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      return Mismatch::kUnusablePtx;
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
      return Mismatch::kOldDriver;
    default:
      return {};
  }
}

// Uses the driver API, because under a driver that is too old every runtime call fails.
GpuIdentity identify(int index) {
  GpuIdentity gpu{.name = "cuda:" + std::to_string(index), .capability = 0, .driver = 0};
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) return gpu;
  const auto call = [&]<typename... Args>(const char* name, Args... arguments) {
    const auto function = reinterpret_cast<CUresult (*)(Args...)>(dlsym(driver, name));
    return function != nullptr && function(arguments...) == CUDA_SUCCESS;
  };

  call("cuDriverGetVersion", &gpu.driver);
  CUdevice device = 0;
  if (call("cuInit", 0U) && call("cuDeviceGet", &device, index)) {
    char name[256] = {};
    if (call("cuDeviceGetName", name, static_cast<int>(sizeof(name)) - 1, device)) {
      gpu.name += std::string(" (") + name + ")";
    }
    int major = 0;
    int minor = 0;
    call("cuDeviceGetAttribute", &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    call("cuDeviceGetAttribute", &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    gpu.capability = 10 * major + minor;
  }
  dlclose(driver);
  return gpu;
}

}  // namespace

void throw_cuda_error(cudaError_t status, int device, const char* action) {
  cudaGetLastError();  // clears the error, so that the next call does not report it again
  if (const std::optional<Mismatch> mismatch = mismatch_behind(status)) {
    const GpuBuild build{.toolkit = CUDART_VERSION, .architectures = ENCODING_OPS_ARCHITECTURES};
    throw std::runtime_error(explain(*mismatch, identify(device), build));
  }
  throw std::runtime_error(std::string("encoding-ops: CUDA failed to ") + action + ": " +
                           cudaGetErrorString(status));
}

}  // namespace encoding_ops::kernels
