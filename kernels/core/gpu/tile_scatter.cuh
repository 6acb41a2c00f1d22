// A block-wide scatter in which each source pixel of a tile adds to a kSide x kSide window anywhere
// in the frame:
//
//   result[origin(p) + (j, i)] += weight(p, j, i) * value(p)
//
// The obvious way issues a global atomic per tap, and pays for every 32-byte sector that each one
// touches. Shared memory cannot take the sums instead, since it has no native float atomic. So the
// block turns the scatter into a gather:
// 1. It finds the bounding box of its windows. A *cell* is a pixel of that box, in row-major order.
// 2. It counting-sorts its source pixels, one per thread, by the cell of their origin.
// 3. Each thread takes target cells in turn. The sources that reach a target from one row are
//    consecutive in the sorted order, so it sums kSide ranges and emits a single term.
//
// With kSide = 4, the windows that reach target T from its own row start in cells A to T:
//
//   cells            . . A B C T . .
//   sorted sources       [ starts[A], starts[T + 1] )
//
// The sort serves every pack of channels. If the box has too many cells for shared memory, or the
// block has the linear mapping and so no single image, each thread emits its own taps instead.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/core/gpu/bounding_box.cuh"
#include "kernels/core/gpu/channel_pack.cuh"
#include "kernels/core/gpu/tiles.cuh"

namespace encoding_ops::kernels {

// A rectangle of taps within a pixel's window. A large window is processed one panel at a time.
struct Panel {
  Point first;
  Point extent;
};

// All threads of a block must make each call together. Construct only one per kernel, since its
// shared memory is static.
template <typename Real, int kSide, int kVecSize = kPackSize<Real>>
class TileScatter {
  static_assert(std::has_single_bit(unsigned{kSide}));
  static constexpr int kCellsPerThread = 4;
  static constexpr int kMaxCells = kCellsPerThread * kTileThreads;
  // A sorted tile adds only one term to each target pixel, so sources may lie farther away before
  // they count as far (drift.h).
  static constexpr int kSortedNearPixels = 8 * kNearPixels;

 public:
  using Values = ChannelPack<Real, kVecSize>;

  // Sorts the tile. `origin` is the top left corner of this thread's window. An inactive thread
  // adds nothing.
  __device__ __forceinline__ TileScatter(Point pixel, Point origin, bool is_active, bool is_linear)
      : is_active_(is_active) {
    thread_starts() = {};
    box_ = BoundingBox::in_tile(origin, kSide, is_active);
    is_sorted_ = !is_linear && int64_t{box_.size.y} * box_.size.x < kMaxCells;
    if (!is_sorted_) {
      box_.corner = origin;
      from_far_ = is_far(pixel, origin);
      return;
    }
    from_far_ = is_far(pixel, box_.corner, kSortedNearPixels) ||
                is_far(pixel, box_.corner + box_.size, kSortedNearPixels);
    if (is_active) cell_ = (origin.y - box_.corner.y) * box_.size.x + origin.x - box_.corner.x;
    const int rank = is_active ? atomicAdd(&shared().starts[cell_], 1) : 0;
    __syncthreads();
    Starts starts = thread_starts();
    Scan(shared().scan).ExclusiveSum(starts.at, starts.at);
    thread_starts() = starts;
    __syncthreads();
    sorted_index_ = shared().starts[cell_] + rank;
  }

  // Sets the weights for the calls of add() that follow. A barrier must separate this from earlier
  // calls of add(), which may still be reading the old weights.
  __device__ __forceinline__ void set_weights(Panel panel, const Real (&weights)[kSide][kSide]) {
    panel_ = panel;
    if (!is_active_) return;
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
#pragma unroll
      for (int i = 0; i < kSide; ++i) weights_for(j, cell_ + i)[sorted_index_] = weights[j][i];
    }
  }

  // Calls sink(target pixel, sum, from_far) for the pixels that are reached, which may lie outside
  // the frame.
  template <typename Sink>
  __device__ __forceinline__ void add(const Values& values, const Sink& sink) {
    if (!is_sorted_) return add_unsorted(values, sink);
    // Double buffering makes one barrier per call enough.
    Values* const sorted = shared().values[buffer_ ^= 1];
    if (is_active_) sorted[sorted_index_] = values;
    __syncthreads();

    const int width = box_.size.x;
    const float inverse_width = __fdividef(1, static_cast<float>(width));
#pragma unroll 1
    for (int cell = threadIdx.x; cell < box_.size.y * width; cell += kTileThreads) {
      Values sum{};
      if (!gather(cell, sorted, sum)) continue;
      // cell / width in float. Adding 0.5 keeps rounding errors from changing the quotient.
      const int row = static_cast<int>((static_cast<float>(cell) + 0.5F) * inverse_width);
      sink(box_.corner + panel_.first + Point{row, cell - row * width}, sum, from_far_);
    }
  }

 private:
  using Scan = cub::BlockScan<int, kTileThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct alignas(16) Starts {
    int at[kCellsPerThread];
  };
  struct Shared {
    alignas(Starts) int starts[kMaxCells];  // each cell's count, then its first sorted index
    Values values[2][kTileThreads];         // in sorted order, as are the weights
    Real weights[kSide][kSide][kTileThreads + kWarpSize / kSide];  // padded against bank conflicts
    typename Scan::TempStorage scan;
  };

  __device__ __forceinline__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  __device__ __forceinline__ static Starts& thread_starts() {
    return reinterpret_cast<Starts*>(shared().starts)[threadIdx.x];
  }

  // Weights are indexed by their target cell modulo kSide. A window's row covers each remainder
  // once, so the target finds its weight without knowing where the window starts.
  __device__ __forceinline__ static Real* weights_for(int row, int cell) {
    return shared().weights[row][cell & (kSide - 1)];
  }

  // Sums the sources that reach `cell`, and returns whether there are any. A range may wrap into
  // the previous row harmlessly, because no window starts in the last kSide - 1 columns of the box.
  __device__ __forceinline__ bool gather(int cell, const Values* sorted, Values& sum) const {
    int begins[kSide];
    int ends[kSide];
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      const int end_cell = j < panel_.extent.y ? cell - j * box_.size.x + 1 : 0;
      begins[j] = shared().starts[max(end_cell - panel_.extent.x, 0)];
      ends[j] = shared().starts[max(end_cell, 0)];
    }
    bool is_reached = false;
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      const Real* const weights = weights_for(j, cell - j * box_.size.x);
      is_reached |= begins[j] < ends[j];
#pragma unroll 1
      for (int source = begins[j]; source < ends[j]; ++source) {
        const Values values = sorted[source];
        sum.add(weights[source], values);
      }
    }
    return is_reached;
  }

  template <typename Sink>
  __device__ __forceinline__ void add_unsorted(const Values& values, const Sink& sink) const {
    if (!is_active_) return;
#pragma unroll 1
    for (int j = 0; j < panel_.extent.y; ++j) {
#pragma unroll 1
      for (int i = 0; i < panel_.extent.x; ++i) {
        Values term{};
        term.add(weights_for(j, i)[sorted_index_], values);
        sink(box_.corner + panel_.first + Point{j, i}, term, from_far_);
      }
    }
  }

  bool is_active_;
  bool from_far_;
  bool is_sorted_;
  BoundingBox box_;  // when not sorted, its corner is this thread's origin
  Panel panel_{};
  int cell_ = 0;
  int sorted_index_ = threadIdx.x;
  int buffer_ = 0;
};

}  // namespace encoding_ops::kernels
