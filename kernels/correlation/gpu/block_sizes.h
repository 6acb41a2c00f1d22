// What the GPU kernels of this family share: the size of a block, and of what it moves and holds.
#pragma once

#include <cstdint>

#include "kernels/core/frame.h"
#include "kernels/core/gpu/limits.h"
#include "kernels/core/gpu/vectors.h"

namespace encoding_ops::kernels::correlation {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;

// A pixel's channels are multiplied in *steps* of a few pieces.
inline constexpr int kStepPieces = 4;
inline constexpr int kStepBytes = kStepPieces * kVectorBytes;
template <typename T>
inline constexpr int kStepChannels = kStepBytes / sizeof(T);

// What a block may take so that two fit on a multiprocessor.
inline int half_shared_budget(const GpuLimits& gpu) {
  constexpr int kLeastWorthHalving = 96 << 10;
  constexpr int kReservedPerBlock = 1 << 10;
  const int all = gpu.shared_bytes_per_block;
  return all < kLeastWorthHalving ? all : all / 2 - kReservedPerBlock;
}

inline int shared_budget(const GpuLimits& gpu, int64_t blocks) {
  return blocks <= gpu.multiprocessors ? gpu.shared_bytes_per_block : half_shared_budget(gpu);
}

}  // namespace encoding_ops::kernels::correlation
