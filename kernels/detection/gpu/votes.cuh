// Sets of a warp's lanes, as bits.
#pragma once

#include "kernels/core/warp.cuh"

namespace encoding_ops::kernels::detection {

inline constexpr unsigned kAllLanes = 0xffffffffU;

__device__ __forceinline__ unsigned lanes_where(bool condition) {
  return __ballot_sync(kAllLanes, condition);
}

__device__ __forceinline__ unsigned earlier_lanes() { return (1U << lane_index()) - 1; }

__device__ __forceinline__ int count_before_lane(unsigned lanes) {
  return __popc(lanes & earlier_lanes());
}

}  // namespace encoding_ops::kernels::detection
