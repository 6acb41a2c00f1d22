// A bitmap index from a tile to the regions (regions.cuh) whose footprints may touch it.
//
// Planes, rows and columns are each cut into *stripes*. Every stripe has one bit for each region,
// set if the region's footprint intersects it. A tile lies in one stripe of each axis, so the AND
// of three words tests a *group* of 32 consecutive regions, and a warp tests 1,024 at once. The
// index grows with the map's height + width, whereas a list for each tile would grow with its area.
#pragma once

#include "kernels/core/frame.h"
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/geometry/footprint.h"

namespace encoding_ops::kernels::detection {

// The stripes of one axis. Each is as wide as a tile, or wider if there would be too many.
class Stripes {
 public:
  Stripes() = default;

  // `tile` is a power of two. The three axes share one numbering, in which this one starts at
  // `first`.
  Stripes(int first, int64_t extent, int tile) : first_(first) {
    constexpr int kMaxStripes = 256;
    while (1 << shift_ < tile || (extent - 1) >> shift_ >= kMaxStripes) ++shift_;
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

  // A bit for each region of the group. Stripes wider than a tile can give false positives.
  [[nodiscard]] __device__ __forceinline__ unsigned regions_near(const Footprint& tile,
                                                                 int group) const {
    return word(planes.at(tile.planes.begin), group) & word(rows.at(tile.rows.begin), group) &
           word(columns.at(tile.columns.begin), group);
  }
};

// One whole block indexes a group. Its first warp computes the footprints, one in each lane, and
// then each thread builds the words of some stripes.
template <typename Regions>
__device__ __forceinline__ void index_group(const Regions& regions, const FootprintIndex& index,
                                            unsigned group) {
  __shared__ int2 stripe_ranges[3][kWarpSize];
  if (warp_index() == 0) {
    const unsigned region = group * kWarpSize + lane_index();
    Footprint footprint;
    if (region < regions.count) index.footprints[region] = footprint = regions.footprint(region);
    const auto record = [&](int axis, Span span) {
      stripe_ranges[axis][lane_index()] = {span.begin, span.end};
    };
    record(0, index.planes.over(footprint.planes));
    record(1, index.rows.over(footprint.rows));
    record(2, index.columns.over(footprint.columns));
  }
  __syncthreads();

  for (int stripe = threadIdx.x; stripe < index.columns.end(); stripe += blockDim.x) {
    const int axis = (stripe >= index.planes.end()) + (stripe >= index.rows.end());
    unsigned word = 0;
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      const auto [begin, end] = stripe_ranges[axis][i];
      if (Span{begin, end}.contains(stripe)) word |= 1U << i;
    }
    index.word(stripe, group) = word;
  }
}

// For tiles that start at multiples of their size, within `frame`. index_group() fills it.
inline FootprintIndex allocate_footprint_index(const CudaContext& context, int regions,
                                               int64_t planes, Point frame, Point tile) {
  FootprintIndex index{};
  index.planes = Stripes(0, planes, 1);
  index.rows = Stripes(index.planes.end(), frame.y, tile.y);
  index.columns = Stripes(index.rows.end(), frame.x, tile.x);
  index.groups = static_cast<int>(ceil_div(regions, kWarpSize));
  index.bits = context.scratch<unsigned>(int64_t{index.columns.end()} * index.groups);
  index.footprints = context.scratch<Footprint>(regions);
  return index;
}

}  // namespace encoding_ops::kernels::detection
