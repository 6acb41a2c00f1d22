// A thread's place in its block, and the lists in shared memory. tiling.h explains the terms.
#pragma once

#include "kernels/core/dtypes.h"
#include "kernels/core/memory_access.cuh"
#include "kernels/core/warp.cuh"
#include "kernels/correlation/gpu/tiling.h"

namespace encoding_ops::kernels::correlation {

#if __CUDA_ARCH__ >= 800
template <typename T>
inline constexpr bool kUsesTensorCores = sizeof(T) <= 4;
#else
template <typename T>
inline constexpr bool kUsesTensorCores = false;
#endif

template <typename T>
inline constexpr int kBlocksPerMultiprocessor = kUsesTensorCores<T> ? 2 : 1;

// For dividends and divisors below 2^15.
class SmallDivisor {
 public:
  __device__ explicit SmallDivisor(int divisor) : multiplier_(0x80000000U / max(divisor, 1) + 1) {}

  __device__ friend int operator/(int value, SmallDivisor by) {
    return __umulhi(2 * value, by.multiplier_);
  }

 private:
  unsigned multiplier_;
};

// Bottom and right are exclusive.
struct Box {
  int top;
  int left;
  int bottom;
  int right;

  __device__ static Box at(Point corner, Point extent) {
    return {corner.y, corner.x, corner.y + extent.y, corner.x + extent.x};
  }
  // Merging with it changes nothing.
  __device__ static Box none() { return {1 << 30, 1 << 30, -(1 << 29), -(1 << 29)}; }

  [[nodiscard]] __device__ Point corner() const { return {top, left}; }
  [[nodiscard]] __device__ int height() const { return max(bottom - top, 0); }
  [[nodiscard]] __device__ int width() const { return max(right - left, 0); }
  [[nodiscard]] __device__ int64_t area() const { return int64_t{height()} * width(); }

  [[nodiscard]] __device__ bool contains(Point point) const {
    return point.y >= top && point.y < bottom && point.x >= left && point.x < right;
  }
  [[nodiscard]] __device__ bool overlaps(const Box& other) const {
    return top < other.bottom && other.top < bottom && left < other.right && other.left < right;
  }
  [[nodiscard]] __device__ Box merged(const Box& other) const {
    return {min(top, other.top), min(left, other.left), max(bottom, other.bottom),
            max(right, other.right)};
  }
  [[nodiscard]] __device__ Box clipped(const Box& other) const {
    return {max(top, other.top), max(left, other.left), min(bottom, other.bottom),
            min(right, other.right)};
  }

  // Over each run of kLanes lanes.
  template <int kLanes>
  [[nodiscard]] __device__ Box merged_over_lanes() const {
    const auto least = [](int a, int b) { return min(a, b); };
    const auto most = [](int a, int b) { return max(a, b); };
    return {reduce_lanes<1, kLanes>(top, least), reduce_lanes<1, kLanes>(left, least),
            reduce_lanes<1, kLanes>(bottom, most), reduce_lanes<1, kLanes>(right, most)};
  }
};

struct Block {
  const BlockPlan& plan;
  SharedAddress shared;

  __device__ static Block of(const BlockPlan& plan) {
    extern __shared__ uint4 shared[];
    return {plan, shared_address(shared)};
  }

  [[nodiscard]] __device__ const Tiling& tiling() const { return plan.tiling; }
  [[nodiscard]] __device__ int group() const { return warp_index() & (tiling().groups() - 1); }
  [[nodiscard]] __device__ int split() const { return warp_index() >> tiling().log2_groups(); }

  // A lane holds the products of two members of the group, `half` 0 and 1.
  [[nodiscard]] __device__ static int member(int half) { return lane_index() / 4 + 8 * half; }
  [[nodiscard]] __device__ int pixel_of(int member) const {
    return tiling().pixel_at(tiling().place_of(group(), member));
  }

  // Global memory is read and written by pixel: each has a team of threads.
  [[nodiscard]] __device__ int own_pixel() const { return threadIdx.x & (tiling().pixels() - 1); }
  [[nodiscard]] __device__ int team_rank() const { return threadIdx.x >> tiling().log2_pixels(); }
  [[nodiscard]] __device__ int team_size() const { return kThreads >> tiling().log2_pixels(); }

  [[nodiscard]] __device__ SharedAddress source_of(int slot) const {
    return shared + SharedLayout::kSources + slot * sizeof(int);
  }
  [[nodiscard]] __device__ SharedAddress notes() const { return shared + plan.shared.notes; }
  [[nodiscard]] __device__ SharedAddress partials() const { return shared + plan.shared.partials; }

  template <typename Real>
  [[nodiscard]] __device__ SharedAddress table(int entry, int pixel) const {
    return partials() + (entry * table_pitch(tiling().pixels()) + pixel) * sizeof(Real);
  }
};

// This warp's split of its group's list, as slot numbers. A product takes a *strip* of eight, and a
// lane holds the results for two neighbours of each strip.
class WarpList {
 public:
  static constexpr int kStrips = kListPerWarp / 8;

  __device__ explicit WarpList(const Block& block)
      : entries_(block.shared + warp_index() * kListPerWarp * sizeof(int)),
        split_(block.split()),
        log2_splits_(block.tiling().log2_splits()) {}

  // `length` is that of the whole list.
  __device__ void resize(int length) {
    length_ = 0;
#pragma unroll
    for (int index = 0; index < kListPerWarp; index += kBundle) {
      if (position_of(index) < length) length_ += kBundle;
    }
  }
  [[nodiscard]] __device__ int length() const { return length_; }

  // In the whole list.
  [[nodiscard]] __device__ int position_of(int index) const {
    return ((index / kBundle << log2_splits_) + split_) * kBundle + index % kBundle;
  }
  [[nodiscard]] __device__ int lane_position(int strip) const {
    return position_of(8 * strip) + lane_index() % 4 * 2;
  }

  __device__ void set(int index, int slot) const {
    store_shared(entries_ + index * sizeof(int), slot);
  }
  // Does nothing if the position is another warp's.
  __device__ void set_position(int position, int slot) const {
    const int bundle = position / kBundle;
    const int index = (bundle >> log2_splits_) * kBundle + position % kBundle;
    if (position_of(index) == position) set(index, slot);
  }

  [[nodiscard]] __device__ int slot(int index) const {
    return load_shared<int>(entries_ + index * sizeof(int));
  }
  [[nodiscard]] __device__ int2 lane_slots(int strip) const {
    return load_shared<int2>(entries_ + (8 * strip + lane_index() % 4 * 2) * sizeof(int));
  }

  // Calls visit(strip) with every kStride-th strip, unrolled so that it may index registers.
  template <int kStride = 1, typename Visit>
  __device__ __forceinline__ void for_each_strip(const Visit& visit) const {
#pragma unroll
    for (int index = 0; index < kListPerWarp; index += kBundle) {
      if (index >= length_) break;
#pragma unroll
      for (int strip = 0; strip < kBundle / 8; strip += kStride) visit(index / 8 + strip);
    }
  }

 private:
  SharedAddress entries_;
  int split_;
  int log2_splits_;
  int length_ = 0;
};

}  // namespace encoding_ops::kernels::correlation
