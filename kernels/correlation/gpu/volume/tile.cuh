// Where a block's tile and its windows lie. tiling.h explains the terms.
#pragma once

#include "kernels/correlation/gpu/box.cuh"
#include "kernels/correlation/gpu/volume/block.cuh"
#include "kernels/correlation/gpu/volume/plan.h"

namespace encoding_ops::kernels::correlation {

// What all blocks of a launch share. The `window` is the part of the patch that the launch covers.
struct VolumeShape {
  BlockPlan block;
  StagingShape staging;
  TileGrid grid;
  Lattices y;
  Lattices x;
  Point window;
  int channels;
  int channel_chunks;
  int chunk_channels;
  bool nhwc;
};

// The *footprint* is the tile plus its halo, displaced and clipped to the frame: every key that the
// block loads. Points are in lattice steps, with the origin chosen so that the window of the query
// at place p starts at point p.
class VolumeTile {
 public:
  // `displacement` is that of the window's first entry.
  __device__ VolumeTile(const BlockContext& block, const VolumeShape& shape, Point tile,
                        Point displacement)
      : block_(block), shape_(shape), place_(block.tiling().place_of(block.own_pixel())) {
    const Lattices& y = shape.y;
    const Lattices& x = shape.x;
    const Point extent = block.tiling().extent();
    const Point first{y.first_pixel(tile.y, extent.y), x.first_pixel(tile.x, extent.x)};
    const Point last{y.size - 1 - first.y, x.size - 1 - first.x};
    has_pixel_ = int64_t{place_.y} * y.spacing <= last.y && int64_t{place_.x} * x.spacing <= last.x;
    pixel_ = has_pixel_ ? first + Point{place_.y * y.spacing, place_.x * x.spacing} : Point{0, 0};

    const Point start = first + displacement;
    const Box frame{y.points_before(0, start.y), x.points_before(0, start.x),
                    y.points_before(y.size, start.y), x.points_before(x.size, start.x)};
    footprint_ = Box::of(extent + shape.window - Point{1, 1}).clipped(frame);
    first_index_ = unsigned(start.y) * x.size + start.x;
  }

  // These describe the thread's own pixel. has_pixel() is false if it lies beyond the frame.
  [[nodiscard]] __device__ bool has_pixel() const { return has_pixel_; }
  [[nodiscard]] __device__ Point pixel() const { return pixel_; }
  [[nodiscard]] __device__ int pixel_index() const { return pixel_.y * shape_.x.size + pixel_.x; }
  [[nodiscard]] __device__ int key_index(Point entry) const { return index_at(place_ + entry); }
  [[nodiscard]] __device__ Box entries_in_frame() const {
    if (!has_pixel_) return {0, 0, 0, 0};
    return Box::at(footprint_.corner() - place_, {footprint_.height(), footprint_.width()})
        .clipped(Box::of(shape_.window));
  }
  // The index of the window's first entry in the staging buffer.
  [[nodiscard]] __device__ int first_element() const {
    const Tiling& tiling = block_.tiling();
    const Point subtile = tiling.subtile_extent();
    return shape_.staging.row_start(tiling.subtile_at(place_), tiling.mma_row_at(place_)) +
           (place_.y & (subtile.y - 1)) * shape_.staging.list_width + (place_.x & (subtile.x - 1));
  }

  [[nodiscard]] __device__ int footprint_pixels() const { return footprint_.area(); }

  // Assigns the smem rows from `first_smem_row` on to the footprint, and builds this warp's keys. A
  // key outside the footprint points to the row of zeros that follows them, so the GEMM needs no
  // bounds checks.
  [[nodiscard]] __device__ __forceinline__ WarpKeys list_keys(int first_smem_row) const {
    const RowMajor of_footprint(footprint_.width());
#pragma unroll 1
    for (int i = threadIdx.x; i < footprint_pixels(); i += kThreads) {
      store_shared(block_.pixel_index_address(first_smem_row + i),
                   index_at(footprint_.corner() + of_footprint.point(i)));
    }

    const WarpKeys keys(block_, shape_.staging.list_length);
    const RowMajor of_list(shape_.staging.list_width);
    const Point corner = block_.tiling().place_of(block_.subtile(), 0) - footprint_.corner();
#pragma unroll
    for (int first = 0; first < kKeysPerWarp; first += kWarpSize) {
      const int index = first + lane_index();
      if (index >= keys.length()) break;
      const Point at = corner + of_list.point(keys.position_of(index));
      const bool in_footprint = unsigned(at.y) < unsigned(footprint_.height()) &&
                                unsigned(at.x) < unsigned(footprint_.width());
      keys.set(index, first_smem_row +
                          (in_footprint ? at.y * footprint_.width() + at.x : footprint_pixels()));
    }
    __syncwarp();
    return keys;
  }

 private:
  // The terms may wrap around, so they are unsigned. For a point in the frame the sum is exact.
  [[nodiscard]] __device__ int index_at(Point point) const {
    return first_index_ + unsigned(point.y) * shape_.y.spacing * shape_.x.size +
           unsigned(point.x) * shape_.x.spacing;
  }

  const BlockContext& block_;
  const VolumeShape& shape_;
  Point place_;
  Point pixel_;
  bool has_pixel_;
  Box footprint_;
  unsigned first_index_;
};

}  // namespace encoding_ops::kernels::correlation
