// How a warp enumerates the bins that touch its tile.
//
// It takes up to 32 regions at a time, one in each lane. Their numbers of bins differ, so a loop in
// each lane would leave most lanes idle. Instead a prefix sum numbers all their bins, and each lane
// takes every 32nd and finds its region by binary search (a load-balanced search).
#pragma once

#include "kernels/detection/gpu/footprint_index.cuh"
#include "kernels/detection/gpu/region_slice.h"
#include "kernels/detection/gpu/regions.cuh"

namespace encoding_ops::kernels::detection {

__device__ __forceinline__ int warp_inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// Binary search for the first lane whose `prefix_sum` exceeds `item`, or else the last lane.
__device__ __forceinline__ int find_owner_lane(int item, int prefix_sum) {
  int lane = 0;
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    if (__shfl_sync(kAllLanes, prefix_sum, lane + step - 1) <= item) lane += step;
  }
  return lane;
}

// Lists the regions of a slice that may touch a warp's tile, in ascending order. Each lane looks up
// one group of the index at a time.
class RegionIterator {
 public:
  // Writes up to 32 more regions to `found`, which is in shared memory, and returns how many.
  __device__ __forceinline__ int next(const FootprintIndex& index, const RegionSlice& slice,
                                      const Footprint& tile, int* found) {
    int count = 0;
    while (count < kWarpSize) {
      if (warp_ballot(pending_ != 0) == 0) {
        if (slice.first_group_at(first_step_ + kWarpSize) >= index.groups) break;
        first_step_ += kWarpSize;
        const int group = slice.group_at(first_step_ + lane_index());
        if (group < index.groups) {
          pending_ = index.regions_near(tile, group) & slice.regions_of(group);
        }
        continue;
      }
      const int group = slice.group_at(first_step_ + lane_index());
      const int end = count + warp_inclusive_sum(__popc(pending_));
#pragma unroll 1
      for (int position = end - __popc(pending_); position < min(end, kWarpSize); ++position) {
        found[position] = group * kWarpSize + __ffs(pending_) - 1;
        pending_ &= pending_ - 1;
      }
      count = min(__shfl_sync(kAllLanes, end, kWarpSize - 1), kWarpSize);
    }
    __syncwarp();
    return count;
  }

 private:
  int first_step_ = -kWarpSize;
  unsigned pending_ = 0;  // the regions of this lane's group that are still to be returned
};

// The regions that a warp is working on, in shared memory.
struct RegionList {
  BinRect rects[kWarpSize];
  int regions[kWarpSize];
  RegionSlice slice;  // seldom read, so not worth registers
};

// Calls use(WeightedBin) in all lanes together, with the next 32 bins in order, until every bin of
// shared.slice that touches the tile has been passed. Some bins have no weight, and neither does
// the padding that fills a call up to 32.
template <typename Bin, typename Regions, typename Use>
__device__ __forceinline__ void for_each_weighted_bin(const Regions& regions,
                                                      const FootprintIndex& index,
                                                      const Footprint& tile, RegionList& shared,
                                                      const Use& use) {
  const int lane = lane_index();
  RegionIterator iterator;
  while (const int found = iterator.next(index, shared.slice, tile, shared.regions)) {
    const int region = shared.regions[min(lane, found - 1)];
    // Tested only after bins_near(), so that this load overlaps with that of the roi's geometry.
    const Footprint footprint = index.footprints[region];
    BinRect rect = regions.bins_near(region, tile);
    if (lane >= found || !footprint.intersects(tile)) rect = {};
    shared.rects[lane] = rect;
    const int prefix_sum = warp_inclusive_sum(rect.count);
    const int total = __shfl_sync(kAllLanes, prefix_sum, kWarpSize - 1);
    __syncwarp();

    for (int item = lane; item - lane < total; item += kWarpSize) {
      const int owner = find_owner_lane(item, prefix_sum);
      const int owner_end = __shfl_sync(kAllLanes, prefix_sum, owner);
      Bin bin{};
      if (item < total) {
        const BinRect owned = shared.rects[owner];
        const unsigned offset = item - (owner_end - owned.count);
        regions.compute_weights(shared.regions[owner], owned.top + offset / owned.width,
                                owned.left + offset % owned.width, tile, bin);
      }
      use(bin);
    }
    __syncwarp();
  }
}

}  // namespace encoding_ops::kernels::detection
