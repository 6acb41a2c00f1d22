// The table, through which a volume's values pass between its planes and the products' registers.
#pragma once

#include "kernels/correlation/gpu/volume/tile.cuh"

namespace encoding_ops::kernels::correlation {

// A thread moves its pixel's entries in *segments*: runs within a row of the window. The members of
// a team take them in turn.
template <typename Element>
class Table {
 public:
  __device__ Table(const Block& block, const VolumeShape& shape, const VolumeTile& tile)
      : block_(block), shape_(shape), tile_(tile) {}

  // Of the lane's two neighbours in a strip.
  [[nodiscard]] __device__ SharedAddress pair(const WarpList& list, int strip, int half) const {
    constexpr int kStripsPerBundle = kBundle / 8;
    const int within = strip % kStripsPerBundle;
    const int row = shape_.table.row_start(block_.group(), Block::member(half));
    return address(row + list.lane_position(strip - within)) + 8 * within * sizeof(Element);
  }

  __device__ void clear() const {
    const SharedAddress end = address(shape_.table.elements(block_.tiling().groups()));
#pragma unroll 2
    for (SharedAddress to = address(0) + threadIdx.x * kVectorBytes; to < end;
         to += kThreads * kVectorBytes) {
      store_shared(to, uint4{});
    }
  }

  // `volume` points to the pixel's first entry. Only those within the frame are read.
  __device__ __forceinline__ void read(const Element* volume, int64_t row_stride,
                                       int64_t column_stride) const {
    constexpr int kInFlight = sizeof(Element) == 8 ? 3 : 5;
    const Box wanted = tile_.entries_in_frame();
    const Segments segments(shape_.window);
    const SharedAddress own = address(tile_.first_element());
#pragma unroll 1
    for (int first = block_.team_rank(); first < segments.count;
         first += kInFlight * block_.team_size()) {
      Element values[kInFlight][kSegment];
      unsigned masks[kInFlight];
      const auto for_each_segment = [&](const auto& visit) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int number = first + i * block_.team_size();
          if (number >= segments.count) break;
          visit(i, segments.start(number));
        }
      };
      for_each_segment([&](int i, Point start) {
        const auto before = [&](int column) { return (1U << clamp(column - start.x, 0, 31)) - 1; };
        const bool has_row = start.y >= wanted.top && start.y < wanted.bottom;
        masks[i] = has_row ? before(wanted.right) & ~before(wanted.left) : 0;
        const Element* from = volume + start.y * row_stride + start.x * column_stride;
#pragma unroll
        for (int j = 0; j < kSegment; ++j, from += column_stride) {
          values[i][j] = load_or_zero(masks[i] & 1 << j, from);
        }
      });
      for_each_segment([&](int i, Point start) {
        const SharedAddress to = own + offset_of(start);
#pragma unroll
        for (int j = 0; j < kSegment; ++j) {
          if (masks[i] & 1 << j) store_shared(to + j * sizeof(Element), values[i][j]);
        }
      });
    }
  }

  __device__ __forceinline__ void write(Element* volume, int64_t row_stride,
                                        int64_t column_stride) const {
    const Segments segments(shape_.window);
    const SharedAddress own = address(tile_.first_element());
#pragma unroll 1
    for (int number = block_.team_rank(); number < segments.count; number += block_.team_size()) {
      const Point start = segments.start(number);
      Element values[kSegment];  // the gap after a row has room for those beyond the window
#pragma unroll
      for (int j = 0; j < kSegment; ++j) {
        values[j] = load_shared<Element>(own + offset_of(start) + j * sizeof(Element));
      }
      Element* to = volume + start.y * row_stride + start.x * column_stride;
#pragma unroll
      for (int j = 0; j < kSegment; ++j, to += column_stride) {
        store_if(j < shape_.window.x - start.x, to, values[j]);
      }
    }
  }

  // Calls visit(entry, value) with what write() takes, but slowly.
  template <typename Visit>
  __device__ __forceinline__ void for_each_entry(const Visit& visit) const {
    const Segments segments(shape_.window);
#pragma unroll 1
    for (int number = block_.team_rank(); number < segments.count; number += block_.team_size()) {
      const Point start = segments.start(number);
#pragma unroll 1
      for (Point at = start; at.x < min(start.x + kSegment, shape_.window.x); ++at.x) {
        visit(at, load_shared<Element>(address(tile_.first_element()) + offset_of(at)));
      }
    }
  }

 private:
  static constexpr int kSegment = 9;

  struct Segments {
    RowMajor order;
    int count;

    __device__ explicit Segments(Point window)
        : order((window.x + kSegment - 1) / kSegment),
          count((window.x + kSegment - 1) / kSegment * window.y) {}

    [[nodiscard]] __device__ Point start(int number) const {
      const Point place = order.point(number);
      return {place.y, place.x * kSegment};
    }
  };

  [[nodiscard]] __device__ SharedAddress address(int element) const {
    return block_.partials() + element * sizeof(Element);
  }
  [[nodiscard]] __device__ int offset_of(Point entry) const {
    return (entry.y * shape_.table.list_width + entry.x) * sizeof(Element);
  }

  const Block& block_;
  const VolumeShape& shape_;
  const VolumeTile& tile_;
};

}  // namespace encoding_ops::kernels::correlation
