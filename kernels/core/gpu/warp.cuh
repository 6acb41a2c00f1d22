// Lane and warp indices, ballots and reductions. All 32 lanes must join a ballot or a reduction.
#pragma once

#include "kernels/core/gpu/limits.h"

namespace encoding_ops::kernels {

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

// Bit i of a lane mask stands for lane i.
inline constexpr unsigned kAllLanes = 0xffffffffU;

__device__ __forceinline__ unsigned warp_ballot(bool condition) {
  return __ballot_sync(kAllLanes, condition);
}

__device__ __forceinline__ unsigned lanemask_lt() { return (1U << lane_index()) - 1; }

// A mask of the lowest `count` bits. Unlike a plain shift, it allows a count of 32 or more.
__device__ __forceinline__ unsigned lowest_bits(int count) {
  return __funnelshift_lc(kAllLanes, 0, count);
}

// How many lanes of the mask precede this one: its index in a warp-wide compaction.
__device__ __forceinline__ int count_before_lane(unsigned lanes) {
  return __popc(lanes & lanemask_lt());
}

// A butterfly all-reduce over the lanes whose indices differ only in the bits from kFirstBit up to,
// but excluding, kEndBit. Both are powers of two: <1, 4> reduces four adjacent lanes, and <4, 32>
// every fourth lane.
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

// The same sum in place, of several values, for bits that are known only at run time.
template <typename... Values>
__device__ __forceinline__ void sum_lanes(int first_bit, int end_bit, Values&... values) {
  for (int bit = first_bit; bit < end_bit; bit *= 2)
    ((values += __shfl_xor_sync(kAllLanes, values, bit)), ...);
}

// All-reduces each value over a *sub-warp*: `subwarp_size` adjacent lanes, a power of two.
template <typename... Values>
__device__ __forceinline__ void subwarp_sum(int subwarp_size, Values&... values) {
  sum_lanes(1, subwarp_size, values...);
}

__device__ __forceinline__ int warp_min(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, value);
#else
  return reduce_lanes<1, kWarpSize>(value, [](int a, int b) { return min(a, b); });
#endif
}

}  // namespace encoding_ops::kernels
