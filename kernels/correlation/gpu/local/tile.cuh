// A tile's members, and the boxes that cover their windows. plan.h explains the terms.
#pragma once

#include "kernels/correlation/gpu/box.cuh"
#include "kernels/correlation/gpu/local/plan.h"
#include "kernels/correlation/local.h"

namespace encoding_ops::kernels::correlation {

// Members are numbered column by column. In a product, a lane holds the results of one column.
struct Tile {
  int64_t image;
  Point corner;

  __device__ static Tile at(const TileGrid& grid, int64_t number) {
    const auto place = grid.place_of(number);
    return {place.image, {place.tile.y * kTileHeight, place.tile.x * kTileWidth}};
  }
  __device__ static int in_lane_column(int row) { return lane_index() / 4 * kTileHeight + row; }

  [[nodiscard]] __device__ Box box() const { return Box::at(corner, {kTileHeight, kTileWidth}); }
  // It may be beyond the frame.
  [[nodiscard]] __device__ Point member(int number) const {
    return corner + Point{number % kTileHeight, number / kTileHeight};
  }
};

// A pixel of the first map, and where it looks.
template <typename T>
struct Looker {
  Point pixel;
  bool exists;
  Lookup<Compute<T>> lookup;

  __device__ Looker(const LocalInputs<T>& inputs, int64_t image, Point at)
      : pixel(at),
        exists(Box::of(frame_of(inputs.first)).contains(at)),
        lookup(exists ? inputs.lookup(image, at.y, at.x) : Lookup<Compute<T>>{}) {}

  [[nodiscard]] __device__ Point origin() const { return {lookup.y.cell, lookup.x.cell}; }

  // The pixels of the second map under some entries of the window.
  [[nodiscard]] __device__ Box sees(const LocalInputs<T>& inputs, const Box& entries) const {
    if (!exists) return Box::none();
    return Box::at(origin() + entries.corner(), {entries.height(), entries.width()})
        .clipped(Box::of(frame_of(inputs.second)));
  }
  [[nodiscard]] __device__ Box sees(const LocalInputs<T>& inputs) const {
    return sees(inputs, Box::of({inputs.window(), inputs.window()}));
  }
};

// Each lane has a window of at most `side` pixels each way. Calls visit(box, serves this lane) with
// boxes of up to `most_pixels`, so that each pixel of a window is served once. With a smooth flow
// there is one box. Across a motion boundary, each cluster of windows gets its own.
template <typename Visit>
__device__ __forceinline__ void cover(const Box& window, int side, int most_pixels,
                                      const Visit& visit) {
  constexpr int kReach = 8;
  for (bool waits = !window.is_empty(); const unsigned waiting = warp_ballot(waits);) {
    bool serves = waits;
    Box cluster = window.merged_over_warp(serves);
    if (cluster.area() / 2 > (side + kReach) * (side + kReach)) {
      const auto is_near_first = [&](int place) {
        return abs(place - __shfl_sync(kAllLanes, place, __ffs(waiting) - 1)) <= kReach;
      };
      serves = is_near_first(window.top) & is_near_first(window.left) & waits;
      cluster = window.merged_over_warp(serves);
    }
    waits = waits && !serves;

    Point extent{cluster.height(), min(cluster.width(), most_pixels)};
    while (extent.y * extent.x > most_pixels) extent.y = (extent.y + 1) / 2;
    for (Point corner = cluster.corner(); corner.y < cluster.bottom;) {
      visit(Box::at(corner, extent).clipped(cluster), serves);
      corner.x += extent.x;
      if (corner.x >= cluster.right) corner = {corner.y + extent.y, cluster.left};
    }
  }
}

}  // namespace encoding_ops::kernels::correlation
