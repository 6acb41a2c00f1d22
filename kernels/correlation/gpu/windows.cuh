// Lists and tables for pixels that each meet a rectangular window.
#pragma once

#include "kernels/correlation/gpu/block.cuh"

namespace encoding_ops::kernels::correlation {

// The pixels that get slots: all that a window of the block covers, within the frame.
struct Region {
  Box box;
  // They wrap around where they are not used.
  unsigned first_pixel;
  unsigned row_step;
  unsigned column_step;

  [[nodiscard]] __device__ int slots() const { return box.height() * box.width(); }
  [[nodiscard]] __device__ int pixel_at(Point point) const {
    return first_pixel + (point.y - box.top) * row_step + (point.x - box.left) * column_step;
  }
};

// What a lane's two neighbours in a strip are to one member's window.
struct Entries {
  int first;  // the second is the next
  bool inside[2];
};

// A group's list is a box that holds its members' windows, row by row.
class Windows {
 public:
  // A member with this origin takes no part.
  __device__ static Point nowhere() { return {1 << 30, 0}; }

  // An even width keeps a lane's two neighbours in one row.
  __device__ static Box listable(Box box) {
    box.right += box.width() % 2;
    return box;
  }

  // The origins are those of member(0) and member(1).
  __device__ Windows(Point extent, const Box& box, Point first_origin, Point second_origin)
      : extent_(extent),
        box_(listable(box)),
        by_width_(box_.width()),
        origins_{first_origin - box.corner(), second_origin - box.corner()} {}

  // Gives the region's pixels the slots from `first_slot` on, and lists them.
  [[nodiscard]] __device__ __forceinline__ WarpList list(const Block& block, const Region& region,
                                                         int first_slot) const {
    const int width = region.box.width();
    const SmallDivisor by_width(width);
#pragma unroll 1
    for (int i = threadIdx.x; i < region.slots(); i += kThreads) {
      const int row = i / by_width;
      store_shared(block.source_of(first_slot + i),
                   region.pixel_at(region.box.corner() + Point{row, i - row * width}));
    }

    WarpList list(block);
    list.resize(box_.height() * box_.width());
#pragma unroll 1
    for (int index = lane_index(); index < list.length(); index += kWarpSize) {
      const Point point = box_.corner() + place_of(list.position_of(index));
      const Point within = point - region.box.corner();
      list.set(index, first_slot + (region.box.contains(point) ? within.y * width + within.x
                                                               : region.slots()));
    }
    __syncwarp();
    return list;
  }

  [[nodiscard]] __device__ __forceinline__ Entries entries(int position, int half) const {
    return entries(position, half, extent_.x);
  }
  // Numbered as in a wider window.
  [[nodiscard]] __device__ __forceinline__ Entries entries(int position, int half, int row_pitch) const {
    const Point at = place_of(position) - (half == 0 ? origins_[0] : origins_[1]);
    const auto within = [](int value, int size) { return unsigned(value) < unsigned(size); };
    const bool has_row = within(at.y, extent_.y);
    return {static_cast<int>(unsigned(at.y) * row_pitch + at.x),
            {has_row && within(at.x, extent_.x), has_row && within(at.x + 1, extent_.x)}};
  }

 private:
  [[nodiscard]] __device__ Point place_of(int position) const {
    const int row = position / by_width_;
    return {row, position - row * box_.width()};
  }

  Point extent_;
  Box box_;
  SmallDivisor by_width_;
  Point origins_[2];
};

// A thread's share of its pixel's window: a run of entries, and their offsets in a strided tensor.
class WindowWalk {
 public:
  int entry;
  Point at;
  int64_t offset;

  __device__ WindowWalk(const Block& block, Point extent, int64_t row_stride, int64_t column_stride)
      : width_(extent.x),
        column_stride_(column_stride),
        wrap_stride_(row_stride - (extent.x - 1) * column_stride) {
    const int entries = extent.y * extent.x;
    const int log2_team = __ffs(block.team_size()) - 1;
    entry = entries * block.team_rank() >> log2_team;
    end_ = entries * (block.team_rank() + 1) >> log2_team;
    at = {entry / extent.x, entry % extent.x};
    offset = at.y * row_stride + at.x * column_stride;
  }

  [[nodiscard]] __device__ int left() const { return end_ - entry; }

  __device__ __forceinline__ void advance() {
    const bool wraps = ++at.x == width_;
    if (wraps) at = {at.y + 1, 0};
    offset += wraps ? wrap_stride_ : column_stride_;
    ++entry;
  }

 private:
  int end_;
  int width_;
  int64_t column_stride_;
  int64_t wrap_stride_;
};

}  // namespace encoding_ops::kernels::correlation
