// A thread's place in its warp, and votes and reductions across lanes.
#pragma once

#include "kernels/core/gpu/limits.h"

namespace encoding_ops::kernels {

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

// Sets of lanes are bits.
inline constexpr unsigned kAllLanes = 0xffffffffU;

__device__ __forceinline__ unsigned warp_ballot(bool condition) {
  return __ballot_sync(kAllLanes, condition);
}

__device__ __forceinline__ unsigned lanemask_lt() { return (1U << lane_index()) - 1; }

// All of them, if `count` is 32 or more.
__device__ __forceinline__ unsigned lowest_bits(int count) {
  return __funnelshift_lc(kAllLanes, 0, count);
}

__device__ __forceinline__ int count_before_lane(unsigned lanes) {
  return __popc(lanes & lanemask_lt());
}

// Combines the lanes whose numbers differ only in the bits from kFirstBit up to kEndBit, both
// powers of two. All of them get the result.
template <int kFirstBit, int kEndBit, typename Value, typename Combine>
__device__ __forceinline__ Value reduce_lanes(Value value, const Combine& combine) {
#pragma unroll
  for (int bit = kFirstBit; bit < kEndBit; bit *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

template <int kFirstBit, int kEndBit, typename Value>
__device__ __forceinline__ Value sum_lanes(Value value) {
  return reduce_lanes<kFirstBit, kEndBit>(value, [](Value a, Value b) { return a + b; });
}

// Sums each value over a *team*: adjacent lanes, as many as some power of two.
template <typename... Values>
__device__ __forceinline__ void subwarp_sum(int team, Values&... values) {
  for (int bit = 1; bit < team; bit *= 2)
    ((values += __shfl_xor_sync(kAllLanes, values, bit)), ...);
}

__device__ __forceinline__ int warp_min(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, value);
#else
  return reduce_lanes<1, kWarpSize>(value, [](int a, int b) { return min(a, b); });
#endif
}

}  // namespace encoding_ops::kernels
