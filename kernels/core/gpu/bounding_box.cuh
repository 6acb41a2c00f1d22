// A block-wide reduction: the bounding box of the pixels that a tile reads or writes.
#pragma once

#include <climits>

#include "kernels/core/gpu/tiles.cuh"

namespace encoding_ops::kernels {

struct BoundingBox {
  Point corner;
  Point size;  // zero if the box is empty

  // Bounds the side x side windows that start at each thread's `origin`, over the active threads.
  // It contains a __syncthreads(). Call it once per kernel: no barrier protects its shared memory
  // against a second call.
  __device__ __forceinline__ static BoundingBox in_tile(Point origin, int side, bool is_active) {
    __shared__ int4 warp_minima[kTileWarps];
    const auto warp_min4 = [](int4 v) {
      return int4{warp_min(v.x), warp_min(v.y), warp_min(v.z), warp_min(v.w)};
    };
    // A maximum is the minimum of the negated values, so one reduction finds all four edges.
    const int4 in_warp = warp_min4(is_active ? int4{origin.y, origin.x, -origin.y, -origin.x}
                                             : int4{INT_MAX, INT_MAX, INT_MAX, INT_MAX});
    if (lane_index() == 0) warp_minima[warp_index()] = in_warp;
    __syncthreads();
    const int4 in_block = warp_min4(warp_minima[lane_index() % kTileWarps]);
    if (in_block.x == INT_MAX) return {};
    return {{in_block.x, in_block.y},
            {side - in_block.z - in_block.x, side - in_block.w - in_block.y}};
  }
};

}  // namespace encoding_ops::kernels
