// The direct GPU kernel's entry point and launch plan. It is plain C++, so that plans are tested
// without a GPU. kernel.cuh explains the kernel.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <type_traits>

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

// Nothing, if the codewords do not fit into one warp's registers. Without a softmax, only a chunk
// of them has to.
inline std::optional<DirectPlan> plan_direct(Task task, const Sizes& sizes) {
  if (has_softmax(task) && sizes.codewords > kWarpSize) return {};
  if (sizes.features > int64_t{kWarpSize} * kWideLane) return {};
  for (const int lane_features : {kNarrowLane, kWideLane}) {
    const auto lanes_for = [](int64_t count) {
      return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(count)));
    };
    const int codeword_lanes =
        std::max(lanes_for(std::min<int64_t>(sizes.codewords, kWarpSize)), lane_features);
    const int subwarp_size = codeword_lanes * lanes_for(ceil_div(sizes.features, lane_features));
    if (subwarp_size <= kWarpSize) return DirectPlan{lane_features, codeword_lanes, subwarp_size};
  }
  return {};
}

// The fused kernel is faster only with wide lanes and bfloat16, which needs the fewest MMAs, and
// only if the images are large enough to pay for its setup.
template <typename T>
bool beats_fused_kernel(const DirectPlan& plan, const Sizes& sizes) {
  return !std::is_same_v<T, BFloat16> || plan.lane_features == kNarrowLane ||
         sizes.positions <= 128;
}

template <typename T>
void run_direct(const CudaContext& context, const GpuLimits& gpu, const DirectPlan& plan,
                const Params<T>& params);

}  // namespace encoding_ops::kernels::encoding
