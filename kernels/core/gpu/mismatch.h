// What to tell a user whose GPU or driver cannot run this build.
#pragma once

#include <cstdint>
#include <string>

namespace encoding_ops::kernels {

// CUDA versions use CUDA's own encoding: 12040 is 12.4.
struct GpuBuild {
  int toolkit;
  std::string architectures;  // such as "sm_80 sm_90 compute_90"
};

struct GpuIdentity {
  std::string name;  // such as "cuda:0 (NVIDIA H100)"
  int capability;    // compute capability times ten, or 0 if the driver does not say
  int driver;        // the newest CUDA that it supports, or 0 if there is none
};

enum class Mismatch : uint8_t {
  kNoCode,       // there is neither machine code nor PTX for this GPU
  kUnusablePtx,  // there is only PTX for this GPU, and the driver does not compile it
  kOldDriver,
};

inline std::string explain(Mismatch mismatch, const GpuIdentity& gpu, const GpuBuild& build) {
  const auto dotted = [](int tens) {
    return std::to_string(tens / 10) + "." + std::to_string(tens % 10);
  };
  const auto cuda = [&](int version) {
    return "CUDA " + dotted(version / 100 + version % 100 / 10);
  };
  const std::string built =
      "It was built with " + cuda(build.toolkit) + " for " + build.architectures;

  if (mismatch == Mismatch::kOldDriver) {
    const std::string driver =
        gpu.driver == 0 ? "there is no driver" : "its driver supports only " + cuda(gpu.driver);
    const std::string or_rebuild =
        gpu.driver < 12010
            ? ""
            : ", or build it again with CUDACXX set to the nvcc of " + cuda(gpu.driver);
    return "encoding-ops cannot use " + gpu.name + ": " + driver + ". " + built +
           ". Install a driver for " + cuda(build.toolkit) + or_rebuild + ".";
  }
  const std::string capability = dotted(gpu.capability);
  const std::string has =
      mismatch == Mismatch::kNoCode
          ? "no code"
          : "only PTX, which the driver (" + cuda(gpu.driver) + ") does not compile,";
  const bool toolkit_dropped_it = gpu.capability < 75 && build.toolkit >= 13000;
  return "encoding-ops has " + has + " for " + gpu.name + ", of compute capability " + capability +
         ". " + built + ". Build it again with TORCH_CUDA_ARCH_LIST=" + capability +
         (toolkit_dropped_it ? " and CUDACXX set to the nvcc of CUDA 12." : ".");
}

}  // namespace encoding_ops::kernels
