// A tile's pixels, and the bounding boxes that cover their windows. plan.h explains the terms.
#pragma once

#include "kernels/correlation/gpu/box.cuh"
#include "kernels/correlation/gpu/local/plan.h"
#include "kernels/correlation/local.h"

namespace encoding_ops::kernels::correlation {

// Pixels are numbered column by column. In the MMAs, lanes 4 * x to 4 * x + 3 hold the accumulators
// of column x.
struct Tile {
  int64_t image;
  Point corner;

  __device__ static Tile at(const TileGrid& grid, int64_t number) {
    const auto place = grid.place_of(number);
    return {place.image, {place.tile.y * kTileHeight, place.tile.x * kTileWidth}};
  }
  // The number of the pixel in `row` of this lane's column.
  __device__ static int in_lane_column(int row) { return lane_index() / 4 * kTileHeight + row; }

  [[nodiscard]] __device__ Box box() const { return Box::at(corner, {kTileHeight, kTileWidth}); }
  // The result may lie beyond the frame.
  [[nodiscard]] __device__ Point pixel(int number) const {
    return corner + Point{number % kTileHeight, number / kTileHeight};
  }
};

// A pixel of the first map, and its window in the second.
template <typename T>
struct Query {
  Point pixel;
  bool exists;
  Lookup<Compute<T>> lookup;

  __device__ Query(const LocalInputs<T>& inputs, int64_t image, Point at)
      : pixel(at),
        exists(Box::of(frame_of(inputs.first)).contains(at)),
        lookup(exists ? inputs.lookup(image, at.y, at.x) : Lookup<Compute<T>>{}) {}

  [[nodiscard]] __device__ Point origin() const { return {lookup.y.cell, lookup.x.cell}; }

  // The keys under some entries of the window, clipped to the second map.
  [[nodiscard]] __device__ Box window_in_frame(const LocalInputs<T>& inputs,
                                               const Box& entries) const {
    if (!exists) return Box::none();
    return Box::at(origin() + entries.corner(), {entries.height(), entries.width()})
        .clipped(Box::of(frame_of(inputs.second)));
  }
  [[nodiscard]] __device__ Box window_in_frame(const LocalInputs<T>& inputs) const {
    return window_in_frame(inputs, Box::of({inputs.window(), inputs.window()}));
  }
};

// Covers the lanes' windows, each at most `side` pixels a side, with boxes of at most `max_pixels`.
// Calls visit(box, in_cluster) for each. The boxes for which a lane is in_cluster cover its window
// exactly once.
//
// With a smooth flow, all windows form one cluster. Across a motion boundary their bounding box
// would be mostly waste, so the first pending lane forms a cluster with the windows near its own,
// until none is left.
template <typename Visit>
__device__ __forceinline__ void cover_windows(const Box& window, int side, int max_pixels,
                                              const Visit& visit) {
  constexpr int kClusterRadius = 8;
  for (bool is_pending = !window.is_empty();
       const unsigned pending_lanes = warp_ballot(is_pending);) {
    bool in_cluster = is_pending;
    Box cluster = window.merged_over_warp(in_cluster);
    if (cluster.area() / 2 > (side + kClusterRadius) * (side + kClusterRadius)) {
      const auto is_near_leader = [&](int place) {
        return abs(place - __shfl_sync(kAllLanes, place, __ffs(pending_lanes) - 1)) <=
               kClusterRadius;
      };
      in_cluster = is_near_leader(window.top) & is_near_leader(window.left) & is_pending;
      cluster = window.merged_over_warp(in_cluster);
    }
    is_pending = is_pending && !in_cluster;

    Point extent{cluster.height(), min(cluster.width(), max_pixels)};
    while (extent.y * extent.x > max_pixels) extent.y = (extent.y + 1) / 2;
    for (Point corner = cluster.corner(); corner.y < cluster.bottom;) {
      visit(Box::at(corner, extent).clipped(cluster), in_cluster);
      corner.x += extent.x;
      if (corner.x >= cluster.right) corner = {corner.y + extent.y, cluster.left};
    }
  }
}

}  // namespace encoding_ops::kernels::correlation
