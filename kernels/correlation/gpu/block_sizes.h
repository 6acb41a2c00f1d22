// The block size and the shared-memory budget of this family's GPU kernels.
#pragma once

#include <cstdint>

#include "kernels/core/frame.h"
#include "kernels/core/gpu/limits.h"
#include "kernels/core/gpu/vectors.h"

namespace encoding_ops::kernels::correlation {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;

// One *step* of a main loop takes 64 bytes of each pixel's channels.
inline constexpr int kStepVectors = 4;
inline constexpr int kStepBytes = kStepVectors * kVectorBytes;
template <typename T>
inline constexpr int kStepChannels = kStepBytes / sizeof(T);

// The pixels in one fragment of an MMA's B operand.
inline constexpr int kFragmentPixels = 8;

// The shared memory that leaves room for two blocks on a multiprocessor. Where there is little, one
// block gets all of it.
inline int half_shared_budget(const GpuLimits& gpu) {
  constexpr int kMinBytesToHalve = 96 << 10;
  constexpr int kReservedPerBlock = 1 << 10;
  const int all = gpu.shared_bytes_per_block;
  return all < kMinBytesToHalve ? all : all / 2 - kReservedPerBlock;
}

// With no more blocks than multiprocessors, occupancy gains nothing from a smaller block.
inline int shared_budget(const GpuLimits& gpu, int64_t blocks) {
  return blocks <= gpu.multiprocessors ? gpu.shared_bytes_per_block : half_shared_budget(gpu);
}

}  // namespace encoding_ops::kernels::correlation
