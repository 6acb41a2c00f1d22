// The direct GPU kernel's entry point and launch plan. It is plain C++, so that plans are tested
// without a GPU. kernel.cuh explains the kernel.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "kernels/core/gpu/limits.h"
#include "kernels/core/integer.h"
#include "kernels/encoding/encoding.h"

namespace encoding_ops::kernels::encoding {

// A lane holds this many features of its codeword.
inline constexpr int kNarrowLane = 8;
inline constexpr int kWideLane = 16;

// The lanes of a warp, from the lowest bits of their index up: codeword, slice of the features, and
// position. All three counts are powers of two.
struct DirectPlan {
  int lane_features = 0;
  int codeword_lanes = 0;  // at least lane_features
  int subwarp_size = 0;    // the lanes of one position

  [[nodiscard]] ENCODING_HOST_DEVICE int positions_per_pass() const {
    return kWarpSize / subwarp_size;
  }
};

// Nothing, if the codewords do not fit into one warp's registers.
inline std::optional<DirectPlan> plan_direct(const Sizes& sizes) {
  for (const int lane_features : {kNarrowLane, kWideLane}) {
    if (sizes.codewords > kWarpSize || sizes.features > int64_t{kWarpSize} * lane_features) break;
    const auto lanes_for = [](int64_t count) {
      return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(count)));
    };
    const int codeword_lanes = std::max(lanes_for(sizes.codewords), lane_features);
    const int subwarp_size = codeword_lanes * lanes_for(ceil_div(sizes.features, lane_features));
    if (subwarp_size <= kWarpSize) return DirectPlan{lane_features, codeword_lanes, subwarp_size};
  }
  return {};
}

// With wide lanes, tensor cores are faster unless an image cannot fill their tiles.
inline bool beats_fused_kernel(const DirectPlan& plan, const Sizes& sizes) {
  return plan.lane_features == kNarrowLane || sizes.positions <= 32;
}

template <typename T>
void run_direct(const CudaContext& context, const GpuLimits& gpu, const DirectPlan& plan,
                const Params<T>& params);

}  // namespace encoding_ops::kernels::encoding
