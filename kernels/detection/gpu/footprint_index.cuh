// Which regions touch each *stripe* of planes, of rows and of columns, as bits. A tile lies in one
// stripe of each kind, so three words tell it about a *group* of 32 consecutive regions.
#pragma once

#include "kernels/core/frame.h"
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/geometry/footprint.h"

namespace encoding_ops::kernels::detection {

// Those of one axis. They are as wide as a tile, or wider if there would be too many.
class Stripes {
 public:
  Stripes() = default;

  // `tile` is a power of two. All axes share one numbering, in which these start at `first`.
  Stripes(int first, int64_t extent, int tile) : first_(first) {
    constexpr int kMost = 256;
    while (1 << shift_ < tile || (extent - 1) >> shift_ >= kMost) ++shift_;
    end_ = first + static_cast<int>((extent - 1) >> shift_) + 1;
  }

  [[nodiscard]] ENCODING_HOST_DEVICE int end() const { return end_; }
  [[nodiscard]] __device__ int at(int position) const { return first_ + (position >> shift_); }
  [[nodiscard]] __device__ Span over(Span positions) const {
    return positions.size() > 0 ? Span{at(positions.begin), at(positions.end - 1) + 1} : Span{};
  }

 private:
  int first_ = 0;
  int end_ = 0;
  int shift_ = 0;
};

struct FootprintIndex {
  Stripes planes;
  Stripes rows;
  Stripes columns;
  int groups;
  unsigned* bits;  // (stripes, groups)
  Footprint* footprints;

  [[nodiscard]] __device__ unsigned& word(int stripe, int group) const {
    return bits[int64_t{stripe} * groups + group];
  }

  // Wide stripes may add some regions that do not touch the tile.
  [[nodiscard]] __device__ __forceinline__ unsigned near(const Footprint& tile, int group) const {
    return word(planes.at(tile.planes.begin), group) & word(rows.at(tile.rows.begin), group) &
           word(columns.at(tile.columns.begin), group);
  }
};

// A block for each group, and a thread for each stripe.
template <typename Regions>
__global__ void index_kernel(const Regions regions, const FootprintIndex index) {
  __shared__ int2 reached[3][kWarpSize];
  if (warp_index() == 0) {
    const unsigned region = blockIdx.x * kWarpSize + lane_index();
    Footprint mine;
    if (region < regions.count) index.footprints[region] = mine = regions.footprint(region);
    const auto note = [&](int axis, Span span) {
      reached[axis][lane_index()] = {span.begin, span.end};
    };
    note(0, index.planes.over(mine.planes));
    note(1, index.rows.over(mine.rows));
    note(2, index.columns.over(mine.columns));
  }
  __syncthreads();

  for (int stripe = threadIdx.x; stripe < index.columns.end(); stripe += blockDim.x) {
    const int axis = (stripe >= index.planes.end()) + (stripe >= index.rows.end());
    unsigned word = 0;
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      const auto [begin, end] = reached[axis][i];
      if (Span{begin, end}.contains(stripe)) word |= 1U << i;
    }
    index.word(stripe, blockIdx.x) = word;
  }
}

// For tiles that start at multiples of their size, within `frame`.
template <typename Regions>
FootprintIndex index_footprints(const CudaContext& context, const Regions& regions, int64_t planes,
                                Point frame, Point tile) {
  FootprintIndex index{};
  index.planes = Stripes(0, planes, 1);
  index.rows = Stripes(index.planes.end(), frame.y, tile.y);
  index.columns = Stripes(index.rows.end(), frame.x, tile.x);
  index.groups = static_cast<int>(ceil_div(regions.count, kWarpSize));
  index.bits = context.scratch<unsigned>(int64_t{index.columns.end()} * index.groups);
  index.footprints = context.scratch<Footprint>(regions.count);
  const LaunchShape shape{.blocks = index.groups, .threads = 8 * kWarpSize};
  launch(context, index_kernel<Regions>, shape, regions, index);
  return index;
}

}  // namespace encoding_ops::kernels::detection
