// How a warp goes through the bins that touch its tile.
#pragma once

#include "kernels/detection/gpu/regions.cuh"
#include "kernels/detection/gpu/search.cuh"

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
    const NearBins near = lane < found ? regions.bins_near(shared.regions[lane], tile) : NearBins{};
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
