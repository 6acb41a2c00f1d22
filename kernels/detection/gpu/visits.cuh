// How a warp goes through the bins that touch its tile.
#pragma once

#include "kernels/detection/gpu/footprint_index.cuh"
#include "kernels/detection/gpu/regions.cuh"

namespace encoding_ops::kernels::detection {

__device__ __forceinline__ int running_total_in_warp(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// The first lane whose running total exceeds `item`, or else the last.
__device__ __forceinline__ int lane_that_owns(int item, int running_total) {
  int lane = 0;
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    if (__shfl_sync(kAllLanes, running_total, lane + step - 1) <= item) lane += step;
  }
  return lane;
}

// One warp's walk over the regions, in ascending order. Each lane tests a group at a time.
class RegionSearch {
 public:
  // Puts up to 32 more regions near `tile` into shared memory, and returns how many.
  __device__ __forceinline__ int next(const FootprintIndex& index, const Footprint& tile,
                                      int* found) {
    int count = 0;
    while (count < kWarpSize) {
      if (warp_ballot(waiting_ != 0) == 0) {
        if (first_group_ + kWarpSize >= index.groups) break;
        first_group_ += kWarpSize;
        if (group() < index.groups) waiting_ = index.near(tile, group());
        continue;
      }
      const int end = count + running_total_in_warp(__popc(waiting_));
#pragma unroll 1
      for (int slot = end - __popc(waiting_); slot < min(end, kWarpSize); ++slot) {
        found[slot] = group() * kWarpSize + __ffs(waiting_) - 1;
        waiting_ &= waiting_ - 1;
      }
      count = min(__shfl_sync(kAllLanes, end, kWarpSize - 1), kWarpSize);
    }
    __syncwarp();
    return count;
  }

 private:
  [[nodiscard]] __device__ int group() const { return first_group_ + lane_index(); }

  int first_group_ = -kWarpSize;
  unsigned waiting_ = 0;  // the near regions of this lane's group that have not been returned
};

struct FoundRegions {
  NearBins near[kWarpSize];
  int regions[kWarpSize];
};

// Calls use(Visit) in all lanes, until all bins that touch the tile have had their turn. A lane
// weighs one bin at a time, whichever region that is from. Some visits have no weight.
template <typename Visit, typename Regions, typename Use>
__device__ __forceinline__ void for_each_visit(const Regions& regions, const FootprintIndex& index,
                                               const Footprint& tile, FoundRegions& shared,
                                               const Use& use) {
  const int lane = lane_index();
  RegionSearch search;
  while (const int found = search.next(index, tile, shared.regions)) {
    const int region = shared.regions[min(lane, found - 1)];
    const Footprint footprint = index.footprints[region];  // in flight beside the geometry
    NearBins near = regions.bins_near(region, tile);
    if (lane >= found || !footprint.meets(tile)) near = {};
    shared.near[lane] = near;
    const int running_total = running_total_in_warp(near.count);
    const int total = __shfl_sync(kAllLanes, running_total, kWarpSize - 1);
    __syncwarp();

    for (int item = lane; item - lane < total; item += kWarpSize) {
      const int owner = lane_that_owns(item, running_total);
      const int owner_end = __shfl_sync(kAllLanes, running_total, owner);
      Visit visit{};
      if (item < total) {
        const NearBins bins = shared.near[owner];
        const unsigned place = item - (owner_end - bins.count);
        regions.weigh(shared.regions[owner], bins.top + place / bins.width,
                      bins.left + place % bins.width, tile, visit);
      }
      use(visit);
    }
    __syncwarp();
  }
}

}  // namespace encoding_ops::kernels::detection
