// Where a block's tile and its windows lie. tiling.h explains the terms.
#pragma once

#include "kernels/correlation/gpu/box.cuh"
#include "kernels/correlation/gpu/volume/block.cuh"
#include "kernels/correlation/gpu/volume/plan.h"

namespace encoding_ops::kernels::correlation {

// Of one launch, which takes a part of the patch: the *window*.
struct VolumeShape {
  BlockPlan block;
  TableShape table;
  TileGrid grid;
  Lattices y;
  Lattices x;
  Point window;
  int channels;
  int ranges;
  int range_channels;
  bool packed;
};

// Points count along the lattice: the window of the pixel at point p starts at p. The *region* is
// what the tile's windows cover of the frame, and gets the slots.
class VolumeTile {
 public:
  // `displacement` is that of the window's first entry.
  __device__ VolumeTile(const Block& block, const VolumeShape& shape, Point tile,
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
    region_ = Box::of(extent + shape.window - Point{1, 1}).clipped(frame);
    first_source_ = unsigned(start.y) * x.size + start.x;
  }

  // Of own_pixel(), which may be beyond the frame.
  [[nodiscard]] __device__ bool has_pixel() const { return has_pixel_; }
  [[nodiscard]] __device__ Point pixel() const { return pixel_; }
  [[nodiscard]] __device__ int source() const { return pixel_.y * shape_.x.size + pixel_.x; }
  [[nodiscard]] __device__ int source_of(Point entry) const { return source_at(place_ + entry); }
  [[nodiscard]] __device__ Box entries_in_frame() const {
    if (!has_pixel_) return {0, 0, 0, 0};
    return Box::at(region_.corner() - place_, {region_.height(), region_.width()})
        .clipped(Box::of(shape_.window));
  }
  // Where the window's first entry is in the table.
  [[nodiscard]] __device__ int first_element() const {
    const Tiling& tiling = block_.tiling();
    const Point group = tiling.group_extent();
    return shape_.table.row_start(tiling.group_at(place_), tiling.member_at(place_)) +
           (place_.y & (group.y - 1)) * shape_.table.list_width + (place_.x & (group.x - 1));
  }

  [[nodiscard]] __device__ int region_slots() const { return region_.area(); }

  // Gives the region's pixels the slots from `first_slot` on, and lists them.
  [[nodiscard]] __device__ __forceinline__ WarpList list(int first_slot) const {
    const RowMajor of_region(region_.width());
#pragma unroll 1
    for (int i = threadIdx.x; i < region_slots(); i += kThreads) {
      store_shared(block_.source_of(first_slot + i),
                   source_at(region_.corner() + of_region.point(i)));
    }

    const WarpList list(block_, shape_.table.list_length);
    const RowMajor of_list(shape_.table.list_width);
    const Point corner = block_.tiling().place_of(block_.group(), 0) - region_.corner();
#pragma unroll
    for (int first = 0; first < kListPerWarp; first += kWarpSize) {
      const int index = first + lane_index();
      if (index >= list.length()) break;
      const Point at = corner + of_list.point(list.position_of(index));
      const bool has_slot =
          unsigned(at.y) < unsigned(region_.height()) && unsigned(at.x) < unsigned(region_.width());
      list.set(index, first_slot + (has_slot ? at.y * region_.width() + at.x : region_slots()));
    }
    __syncwarp();
    return list;
  }

 private:
  // The terms may wrap around, but not their sum.
  [[nodiscard]] __device__ int source_at(Point point) const {
    return first_source_ + unsigned(point.y) * shape_.y.spacing * shape_.x.size +
           unsigned(point.x) * shape_.x.spacing;
  }

  const Block& block_;
  const VolumeShape& shape_;
  Point place_;
  Point pixel_;
  bool has_pixel_;
  Box region_;
  unsigned first_source_;
};

}  // namespace encoding_ops::kernels::correlation
