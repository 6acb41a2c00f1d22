// The part of a frame that the threads of a tile reach.
#pragma once

#include <climits>

#include "kernels/core/gpu/tiles.cuh"

namespace encoding_ops::kernels {

struct BoundingBox {
  Point corner;
  Point size;  // zero if it holds nothing

  // Of the squares at each thread's `origin`, for those that `count`. It is a barrier, and a kernel
  // may call it once.
  __device__ __forceinline__ static BoundingBox in_tile(Point origin, int side, bool counts) {
    __shared__ int4 of_warps[kTileWarps];
    const auto least = [](int4 v) {
      return int4{warp_min(v.x), warp_min(v.y), warp_min(v.z), warp_min(v.w)};
    };
    const int4 own = least(counts ? int4{origin.y, origin.x, -origin.y, -origin.x}
                                  : int4{INT_MAX, INT_MAX, INT_MAX, INT_MAX});
    if (lane_index() == 0) of_warps[warp_index()] = own;
    __syncthreads();
    const int4 all = least(of_warps[lane_index() % kTileWarps]);
    if (all.x == INT_MAX) return {};
    return {{all.x, all.y}, {side - all.z - all.x, side - all.w - all.y}};
  }
};

}  // namespace encoding_ops::kernels
