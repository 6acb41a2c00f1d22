// The poolers as the backward kernel sees them: `count` regions, each with a footprint and some
// bins near a given tile, and each of those with a weight on every row and column of the tile.
#pragma once

#include "kernels/detection/pooling.h"

namespace encoding_ops::kernels::detection {

// A rectangle of one region's bins.
struct NearBins {
  int top = 0;
  int left = 0;
  int width = 0;
  int count = 0;
};

// One bin's part in the gradient of a tile.
template <typename Real, int kRows, int kColumns>
struct alignas(16) Visit {
  Real column_weights[kColumns];
  Real row_weights[kRows];
  int bin;  // among those of all rois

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

// A region is a roi. footprint() is called first, and keeps its geometry for all the tiles.
template <typename Pooler>
struct RoiRegions {
  struct alignas(16) Geometry : decltype(Pooler().region(0)){};

  RoiRegions(const CudaContext& context, const Pooler& pooler)
      : pooler(pooler),
        count(static_cast<int>(pooler.rois.sizes[0])),
        geometry(context.scratch<Geometry>(count)) {}

  Pooler pooler;
  int count;
  Geometry* geometry;

  [[nodiscard]] __device__ Footprint footprint(int roi) const {
    geometry[roi] = {pooler.region(roi)};
    return pooler.footprint(roi, {0, pooler.rows});
  }

  [[nodiscard]] __device__ __forceinline__ NearBins bins_near(int roi,
                                                              const Footprint& tile) const {
    const Geometry region = geometry[roi];
    const Span rows = region.y.bins_near(tile.rows, pooler.rows);
    const Span columns = region.x.bins_near(tile.columns, pooler.columns);
    return {rows.begin, columns.begin, columns.size(), rows.size() * columns.size()};
  }

  template <typename Visit>
  __device__ __forceinline__ void weigh(int roi, int row, int column, const Footprint& tile,
                                        Visit& visit) const {
    const Geometry region = geometry[roi];
    region.y.add_weights(row, tile.rows.begin, visit.row_weights);
    region.x.add_weights(column, tile.columns.begin, visit.column_weights);
    visit.bin = (roi * pooler.rows + row) * pooler.columns + column;
  }
};

// A grid may have any shape, so a region is a few consecutive points of it.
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

  [[nodiscard]] __device__ Footprint footprint(int region) const {
    Footprint all;
#pragma unroll 4
    for (int i = 0; i < kPoints; ++i) {
      const Point one = point(min(region * kPoints + i, points - 1));
      all = all.hull(one.footprint(one.image));
    }
    return all;
  }

  [[nodiscard]] __device__ NearBins bins_near(int region, const Footprint& /*tile*/) const {
    return {0, 0, kPoints, min(kPoints, points - region * kPoints)};
  }

  template <typename Visit>
  __device__ __forceinline__ void weigh(int region, int /*row*/, int column, const Footprint& tile,
                                        Visit& visit) const {
    visit.bin = region * kPoints + column;
    const Point one = point(visit.bin);
    if (!one.on_map() || !tile.planes.contains(one.image)) return;
    one.y.taps.add_to(visit.row_weights, tile.rows.begin);
    one.x.taps.add_to(visit.column_weights, tile.columns.begin);
  }
};

}  // namespace encoding_ops::kernels::detection
