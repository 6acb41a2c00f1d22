// A scatter in which each pixel of a tile adds to a small square somewhere in the frame.
//
// An atomic sum in global memory costs by the 32-byte sector, and shared memory has none for
// floats. So the block sorts its pixels by where their squares start. Those that reach a place from
// one row are then consecutive, and a thread gathers them and adds to that place once.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/core/gpu/bounding_box.cuh"
#include "kernels/core/gpu/channel_pack.cuh"
#include "kernels/core/gpu/tiles.cuh"

namespace encoding_ops::kernels {

// Some taps of a pixel's window.
struct Panel {
  Point first;
  Point extent;
};

// All threads of a block make each call together, and a kernel may make one of these.
template <typename Real, int kSide, int kLanes = kPackSize<Real>>
class TileScatter {
  static_assert(std::has_single_bit(unsigned{kSide}));
  static constexpr int kCellsPerThread = 4;
  static constexpr int kCells = kCellsPerThread * kTileThreads;
  // A sorted tile brings one term to a place, so more of them may count as near (drift.h).
  static constexpr int kNearTiles = 8 * kNearPixels;

 public:
  using Values = ChannelPack<Real, kLanes>;

  // A pixel that is not active adds nothing.
  __device__ __forceinline__ TileScatter(Point pixel, Point origin, bool is_active)
      : is_active_(is_active) {
    own_starts() = {};
    box_ = BoundingBox::in_tile(origin, kSide, is_active);
    is_sorted_ = int64_t{box_.size.y} * box_.size.x < kCells;
    if (!is_sorted_) {
      box_.corner = origin;
      from_far_ = is_far(pixel, origin);
      return;
    }
    from_far_ = is_far(pixel, box_.corner, kNearTiles) ||
                is_far(pixel, box_.corner + box_.size, kNearTiles);
    if (is_active) cell_ = (origin.y - box_.corner.y) * box_.size.x + origin.x - box_.corner.x;
    const int rank = is_active ? atomicAdd(&shared().starts[cell_], 1) : 0;
    __syncthreads();
    Starts starts = own_starts();
    Scan(shared().scan).ExclusiveSum(starts.at, starts.at);
    own_starts() = starts;
    __syncthreads();
    place_ = shared().starts[cell_] + rank;
  }

  // For the calls of add() that follow. A barrier must separate this from earlier ones.
  __device__ __forceinline__ void set_weights(Panel panel, const Real (&weights)[kSide][kSide]) {
    panel_ = panel;
    if (!is_active_) return;
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
#pragma unroll
      for (int i = 0; i < kSide; ++i) weights_to(j, cell_ + i)[place_] = weights[j][i];
    }
  }

  // Calls sink(place, sum, from far) for the places that are reached, which need not be in the
  // frame.
  template <typename Sink>
  __device__ __forceinline__ void add(const Values& values, const Sink& sink) {
    if (!is_sorted_) return add_directly(values, sink);
    // With two buffers, one barrier is enough.
    Values* const sorted = shared().values[buffer_ ^= 1];
    if (is_active_) sorted[place_] = values;
    __syncthreads();

    const int width = box_.size.x;
    const float per_width = __fdividef(1, static_cast<float>(width));
#pragma unroll 1
    for (int cell = threadIdx.x; cell < box_.size.y * width; cell += kTileThreads) {
      Values sum{};
      if (!gather(cell, sorted, sum)) continue;
      const int row = static_cast<int>((static_cast<float>(cell) + 0.5F) * per_width);
      sink(box_.corner + panel_.first + Point{row, cell - row * width}, sum, from_far_);
    }
  }

 private:
  using Scan = cub::BlockScan<int, kTileThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct alignas(16) Starts {
    int at[kCellsPerThread];
  };
  struct Shared {
    alignas(Starts) int starts[kCells];  // of each cell's pixels, in the sorted order
    Values values[2][kTileThreads];
    Real weights[kSide][kSide][kTileThreads + kWarpSize / kSide];  // padded against bank conflicts
    typename Scan::TempStorage scan;
  };

  __device__ __forceinline__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  __device__ __forceinline__ static Starts& own_starts() {
    return reinterpret_cast<Starts*>(shared().starts)[threadIdx.x];
  }

  // A row of a square covers each remainder once, so a reader need not know where it starts.
  __device__ __forceinline__ static Real* weights_to(int row, int cell) {
    return shared().weights[row][cell & (kSide - 1)];
  }

  // No square starts in the last columns of the box, so a range may wrap around to the row before.
  __device__ __forceinline__ bool gather(int cell, const Values* sorted, Values& sum) const {
    int begins[kSide];
    int ends[kSide];
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      const int past = j < panel_.extent.y ? cell - j * box_.size.x + 1 : 0;
      begins[j] = shared().starts[max(past - panel_.extent.x, 0)];
      ends[j] = shared().starts[max(past, 0)];
    }
    bool is_reached = false;
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      const Real* const weights = weights_to(j, cell - j * box_.size.x);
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
  __device__ __forceinline__ void add_directly(const Values& values, const Sink& sink) const {
    if (!is_active_) return;
#pragma unroll 1
    for (int j = 0; j < panel_.extent.y; ++j) {
#pragma unroll 1
      for (int i = 0; i < panel_.extent.x; ++i) {
        Values term{};
        term.add(weights_to(j, i)[place_], values);
        sink(box_.corner + panel_.first + Point{j, i}, term, from_far_);
      }
    }
  }

  bool is_active_;
  bool from_far_;
  bool is_sorted_;   // unless the squares lie too far apart
  BoundingBox box_;  // if they do, its corner is this thread's origin
  Panel panel_{};
  int cell_ = 0;
  int place_ = threadIdx.x;
  int buffer_ = 0;
};

}  // namespace encoding_ops::kernels
