// The poolers as the gather kernel sees them. A *region* is a set of bins that is indexed as one. A
// Regions type has `count`, allocate(context) for its scratch memory, and:
//
//   footprint(region)        the pixels that the region may touch
//   footprint_of_bin(bin)    the same for one of the bins of all rois
//   bins_near(region, tile)  a rectangle of its bins, which includes all that touch the tile
//   compute_weights(...)     one bin's weights on the rows and the columns of the tile
#pragma once

#include "kernels/detection/gpu/plan.h"
#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection {

// A rectangle of one region's bins.
struct BinRect {
  int top = 0;
  int left = 0;
  int width = 0;
  int count = 0;
};

// One bin's separable weights on a tile: pixel (y, x) gets row_weights[y] * column_weights[x].
template <typename Real, int kRows, int kColumns>
struct alignas(16) WeightedBin {
  Real column_weights[kColumns];
  Real row_weights[kRows];
  int index;  // among the bins of all rois

  [[nodiscard]] __device__ bool has_weight() const {
    bool in_row = false;
    bool in_column = false;
#pragma unroll
    for (const Real weight : row_weights) in_row |= weight != 0;
#pragma unroll
    for (const Real weight : column_weights) in_column |= weight != 0;
    return in_row && in_column;
  }
};

// For roi_align and roi_pool, a region is a roi, or a band of its rows if it has many bins: slices
// cannot divide a region. footprint() runs first, when the index is built, and caches the region's
// geometry so that the tiles need not recompute it.
template <typename Pooler>
struct RoiRegions {
  static constexpr int kMaxBins = 256;
  using Axis = decltype(Pooler().geometry(0).y);

  struct alignas(16) Geometry {
    Axis y;
    Axis x;
    Span rows;
    int roi;
  };

  Pooler pooler;
  RowBands bands{pooler.rows, std::max(kMaxBins / pooler.columns, 1)};
  int count = static_cast<int>(pooler.rois.sizes[0]) * bands.count;
  Geometry* geometry = nullptr;

  void allocate(const CudaContext& context) { geometry = context.scratch<Geometry>(count); }

  [[nodiscard]] __device__ Footprint footprint(int region) const {
    const int roi = region / bands.count;
    const int top = region % bands.count * bands.height;
    const Span rows{top, min(top + bands.height, pooler.rows)};
    const auto axes = pooler.geometry(roi);
    geometry[region] = {axes.y, axes.x, rows, roi};
    return pooler.footprint(roi, rows);
  }

  [[nodiscard]] __device__ Footprint footprint_of_bin(unsigned bin) const {
    const int column = bin % pooler.columns;
    const int row = bin / pooler.columns % pooler.rows;
    const int roi = bin / pooler.columns / pooler.rows;
    return footprint_of_roi(pooler, roi, {row, row + 1}, {column, column + 1});
  }

  [[nodiscard]] __device__ __forceinline__ BinRect bins_near(int region,
                                                             const Footprint& tile) const {
    const Geometry axes = geometry[region];
    const Span rows = axes.y.bins_near(tile.rows, pooler.rows).intersection(axes.rows);
    const Span columns = axes.x.bins_near(tile.columns, pooler.columns);
    return {rows.begin, columns.begin, columns.size(), rows.size() * columns.size()};
  }

  template <typename Bin>
  __device__ __forceinline__ void compute_weights(int region, int row, int column,
                                                  const Footprint& tile, Bin& bin) const {
    const Geometry axes = geometry[region];
    axes.y.add_weights(row, tile.rows.begin, bin.row_weights);
    axes.x.add_weights(column, tile.columns.begin, bin.column_weights);
    bin.index = (axes.roi * pooler.rows + row) * pooler.columns + column;
  }
};

// For roi_crop. A grid's points may lie anywhere, so the footprint of a whole grid would cull
// little. A region is therefore a few consecutive points.
template <typename Real>
struct GridRegions {
  static constexpr int kPoints = 8;

  RoiCrop<Real> pooler;
  int points = static_cast<int>(pooler.grid.sizes[0]) * pooler.rows * pooler.columns;
  int count = static_cast<int>(ceil_div(points, kPoints));

  struct Point : CropPoint<Real> {
    int image;
  };

  [[nodiscard]] __device__ __forceinline__ Point point(unsigned index) const {
    const unsigned row = index / pooler.columns;
    const unsigned roi = row / pooler.rows;
    return {pooler.point(roi, row % pooler.rows, index % pooler.columns), pooler.image_of(roi)};
  }

  void allocate(const CudaContext& /*context*/) {}

  [[nodiscard]] __device__ __forceinline__ Footprint footprint_of_bin(unsigned bin) const {
    const Point sample = point(bin);
    return sample.footprint(sample.image);
  }

  [[nodiscard]] __device__ Footprint footprint(int region) const {
    Footprint bounds;
#pragma unroll 4
    for (int i = 0; i < kPoints; ++i) {
      bounds = bounds.hull(footprint_of_bin(min(region * kPoints + i, points - 1)));
    }
    return bounds;
  }

  [[nodiscard]] __device__ BinRect bins_near(int region, const Footprint& /*tile*/) const {
    return {0, 0, kPoints, min(kPoints, points - region * kPoints)};
  }

  template <typename Bin>
  __device__ __forceinline__ void compute_weights(int region, int /*row*/, int column,
                                                  const Footprint& tile, Bin& bin) const {
    bin.index = region * kPoints + column;
    const Point sample = point(bin.index);
    if (!sample.on_map() || !tile.planes.contains(sample.image)) return;
    sample.y.taps.add_to(bin.row_weights, tile.rows.begin);
    sample.x.taps.add_to(bin.column_weights, tile.columns.begin);
  }
};

}  // namespace encoding_ops::kernels::detection
