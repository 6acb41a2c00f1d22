// Finds the regions that touch a tile of the map, through two layers of footprints.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/geometry/footprint.h"

namespace encoding_ops::kernels::detection {

// A group is 32 consecutive regions. The last one is filled up with empty footprints.
struct FootprintIndex {
  Footprint* of_regions;
  Footprint* of_groups;
  int groups;
};

__device__ __forceinline__ Span hull_in_warp(Span span) {
  return {least_in_warp(span.begin), -least_in_warp(-span.end)};
}

template <typename Regions>
__global__ void index_kernel(const Regions regions, const FootprintIndex index) {
  const unsigned region = blockIdx.x * blockDim.x + threadIdx.x;
  if (region / kWarpSize >= index.groups) return;
  const Footprint mine = region < regions.count ? regions.footprint(region) : Footprint{};
  index.of_regions[region] = mine;
  const Footprint all{hull_in_warp(mine.planes), hull_in_warp(mine.rows),
                      hull_in_warp(mine.columns)};
  if (lane_index() == 0) index.of_groups[region / kWarpSize] = all;
}

template <typename Regions>
FootprintIndex index_footprints(const CudaContext& context, const Regions& regions) {
  constexpr int kWarps = 2;
  const int64_t groups = ceil_div(regions.count, kWarpSize);
  auto* const footprints = context.scratch<Footprint>(groups * (kWarpSize + 1));
  const FootprintIndex index{footprints, footprints + groups * kWarpSize, static_cast<int>(groups)};
  const LaunchShape shape{.blocks = ceil_div(groups, kWarps), .threads = kWarps * kWarpSize};
  launch(context, index_kernel<Regions>, shape, regions, index);
  return index;
}

// One warp's walk over the regions, in ascending order.
class RegionSearch {
 public:
  // Puts up to 32 more regions that touch `tile` into shared memory, and returns how many.
  __device__ __forceinline__ int next(const FootprintIndex& index, const Footprint& tile,
                                      int* found) {
    const int lane = lane_index();
    int count = 0;
    while (count < kWarpSize) {
      while (regions_ == 0 && enter_next_group(index, tile)) {
      }
      if (regions_ == 0) break;
      const bool touches = (regions_ >> lane & 1) != 0;
      const int slot = count + count_before_lane(regions_);
      if (touches && slot < kWarpSize) found[slot] = group_ * kWarpSize + lane;
      count = min(count + __popc(regions_), kWarpSize);
      regions_ = lanes_where(touches && slot >= kWarpSize);
    }
    __syncwarp();
    return count;
  }

 private:
  __device__ __forceinline__ bool enter_next_group(const FootprintIndex& index,
                                                   const Footprint& tile) {
    const int lane = lane_index();
    while (groups_ == 0) {
      if (next_group_ >= index.groups) return false;
      const int group = next_group_ + lane;
      groups_ = lanes_where(group < index.groups && touches(index.of_groups[group], tile));
      next_group_ += kWarpSize;
    }
    group_ = next_group_ - kWarpSize + __ffs(groups_) - 1;
    groups_ &= groups_ - 1;
    regions_ = lanes_where(touches(index.of_regions[group_ * kWarpSize + lane], tile));
    return true;
  }

  // By value, so that its three loads do not wait for each other's comparisons.
  __device__ static bool touches(Footprint footprint, const Footprint& tile) {
    return footprint.meets(tile);
  }

  int next_group_ = 0;    // the first that has not been tested
  unsigned groups_ = 0;   // of the 32 before it, those that touch and have not been entered
  int group_ = 0;         // the last one entered
  unsigned regions_ = 0;  // its regions that touch and have not been returned
};

}  // namespace encoding_ops::kernels::detection
