// A thread's place in its block, and the lists in shared memory. tiling.h explains the terms.
#pragma once

#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/correlation/gpu/volume/tiling.h"

namespace encoding_ops::kernels::correlation {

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
  [[nodiscard]] __device__ SharedAddress partials() const { return shared + plan.shared.partials; }
};

// This warp's split of its group's list, as slot numbers. A product takes a *strip* of eight, and a
// lane holds the results for two neighbours of each strip.
class WarpList {
 public:
  static constexpr int kStrips = kListPerWarp / 8;

  // `length` is that of the whole list.
  __device__ WarpList(const Block& block, int length)
      : entries_(block.shared + warp_index() * kListPerWarp * sizeof(int)),
        split_(block.split()),
        log2_splits_(block.tiling().log2_splits()) {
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
