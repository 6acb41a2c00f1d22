// The staging buffer, which converts between the layout of the MMA fragments and that of the
// volume. A fragment has a query's values side by side, but the volume has a plane for each entry.
// Going through shared memory makes the global accesses coalesced, and skips the keys outside each
// query's window.
#pragma once

#include "kernels/correlation/gpu/volume/tile.cuh"

namespace encoding_ops::kernels::correlation {

// A thread moves its pixel's entries in *segments* of up to nine, each within one row of the
// window. The threads of a pixel take the segments round-robin.
template <typename Element>
class StagingBuffer {
 public:
  __device__ StagingBuffer(const BlockContext& block, const VolumeShape& shape,
                           const VolumeTile& tile)
      : block_(block), shape_(shape), tile_(tile) {}

  // The address of this lane's two adjacent elements of a fragment, for one of its two MMA rows.
  [[nodiscard]] __device__ SharedAddress pair(const WarpKeys& keys, int fragment, int half) const {
    constexpr int kFragmentsPerChunk = kChunkKeys / kFragmentPixels;
    const int within = fragment % kFragmentsPerChunk;
    const int row = shape_.staging.row_start(block_.subtile(), BlockContext::mma_row(half));
    return address(row + keys.lane_position(fragment - within)) +
           kFragmentPixels * within * sizeof(Element);
  }

  __device__ void clear() const {
    const SharedAddress end = address(shape_.staging.elements(block_.tiling().subtiles()));
#pragma unroll 2
    for (SharedAddress to = address(0) + threadIdx.x * kVectorBytes; to < end;
         to += kThreads * kVectorBytes) {
      store_shared(to, uint4{});
    }
  }

  // From global to shared memory. `volume` points to the pixel's first entry. Entries whose key is
  // outside the frame are not read. The loads of kInFlight segments are issued before the first is
  // stored.
  __device__ __forceinline__ void read(const Element* volume, int64_t row_stride,
                                       int64_t column_stride) const {
    constexpr int kInFlight = sizeof(Element) == 8 ? 3 : 5;
    const Box wanted = tile_.entries_in_frame();
    const Segments segments(shape_.window);
    const SharedAddress window_start = address(tile_.first_element());
#pragma unroll 1
    for (int first = block_.rank_in_pixel(); first < segments.count;
         first += kInFlight * block_.threads_per_pixel()) {
      Element values[kInFlight][kSegment];
      unsigned masks[kInFlight];
      const auto for_each_segment = [&](const auto& visit) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int number = first + i * block_.threads_per_pixel();
          if (number >= segments.count) break;
          visit(i, segments.start(number));
        }
      };
      for_each_segment([&](int i, Point start) {
        const auto columns_before = [&](int column) {
          return (1U << clamp(column - start.x, 0, 31)) - 1;
        };
        const bool has_row = start.y >= wanted.top && start.y < wanted.bottom;
        masks[i] = has_row ? columns_before(wanted.right) & ~columns_before(wanted.left) : 0;
        const Element* from = volume + start.y * row_stride + start.x * column_stride;
#pragma unroll
        for (int j = 0; j < kSegment; ++j, from += column_stride) {
          values[i][j] = load_or_zero(masks[i] & 1 << j, from);
        }
      });
      for_each_segment([&](int i, Point start) {
        const SharedAddress to = window_start + offset_of(start);
#pragma unroll
        for (int j = 0; j < kSegment; ++j) {
          if (masks[i] & 1 << j) store_shared(to + j * sizeof(Element), values[i][j]);
        }
      });
    }
  }

  // From shared to global memory.
  __device__ __forceinline__ void write(Element* volume, int64_t row_stride,
                                        int64_t column_stride) const {
    const Segments segments(shape_.window);
    const SharedAddress window_start = address(tile_.first_element());
#pragma unroll 1
    for (int number = block_.rank_in_pixel(); number < segments.count;
         number += block_.threads_per_pixel()) {
      const Point start = segments.start(number);
      // A segment may run past the window. The row's padding keeps that read in bounds.
      Element values[kSegment];
#pragma unroll
      for (int j = 0; j < kSegment; ++j) {
        values[j] = load_shared<Element>(window_start + offset_of(start) + j * sizeof(Element));
      }
      Element* to = volume + start.y * row_stride + start.x * column_stride;
#pragma unroll
      for (int j = 0; j < kSegment; ++j, to += column_stride) {
        store_if(j < shape_.window.x - start.x, to, values[j]);
      }
    }
  }

  // Calls visit(entry, value) for the entries that this thread's write() stores. It is not
  // unrolled, since it serves only the slow path.
  template <typename Visit>
  __device__ __forceinline__ void for_each_entry(const Visit& visit) const {
    const Segments segments(shape_.window);
#pragma unroll 1
    for (int number = block_.rank_in_pixel(); number < segments.count;
         number += block_.threads_per_pixel()) {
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
    return (entry.y * shape_.staging.list_width + entry.x) * sizeof(Element);
  }

  const BlockContext& block_;
  const VolumeShape& shape_;
  const VolumeTile& tile_;
};

}  // namespace encoding_ops::kernels::correlation
