// The taps of a run of the points of one of roi_crop's grids: CropAxis (geometry/crop.h) with a
// point in each SIMD lane. With few channels, finding the taps is most of the work.
#pragma once

#include "kernels/core/cpu/positions.h"
#include "kernels/detection/geometry/crop.h"

namespace encoding_ops::kernels::detection::cpu {

// The grid's y and x for a run of points, padded with NaN to whole vectors.
template <typename Real>
struct GridValues {
  int64_t size;
  Real values[2][kMaxRunLength + kMaxLanes];

  // Calls visit(values, the index of their first point among these rows).
  template <typename Visit>
  static void for_each_run(const CpuContext& context, const RoiCrop<Real>& pooler, int roi,
                           Span rows, const Visit& visit) {
    GridValues grid;
    const int count = rows.size() * pooler.columns;
    for (int first = 0; first < count; first += kMaxRunLength) {
      grid.size = std::min<int64_t>(count - first, kMaxRunLength);
      grid.load(context, pooler.grid, roi, rows.begin, first);
      visit(grid, first);
    }
  }

 private:
  void load(const CpuContext& context, const View<const Real, 4>& grid, int roi, int row,
            int64_t first) {
    const int64_t columns = grid.sizes[2];
    const bool is_evenly_spaced = grid.strides[1] == columns * grid.strides[2];
    const Matrix<Real> to{values[0], std::ssize(values[0])};
    for (int64_t i = 0, count = 0; i < size; i += count) {
      const int64_t down = is_evenly_spaced ? 0 : (first + i) / columns;
      const int64_t column = first + i - down * columns;
      count = is_evenly_spaced ? size : std::min(size - i, columns - column);
      const Matrix<const Real> from{&grid(roi, row + down, column, 0), grid.strides[3],
                                    grid.strides[2]};
      copy_matrix(context, from, to.from(0, i), 2, count);
    }
    for (auto& axis : values) {
      std::fill_n(axis + size, kMaxLanes, std::numeric_limits<Real>::quiet_NaN());
    }
  }
};

// A bound on the footprint, from the grid's extreme values.
template <typename Real>
Footprint footprint_of(const CpuContext& context, const RoiCrop<Real>& pooler, int roi, Span rows) {
  using Vec = Simd<Real, 16 / sizeof(Real)>;
  Vec low[2] = {1, 1};
  Vec high[2] = {-1, -1};
  GridValues<Real>::for_each_run(context, pooler, roi, rows, [&](const auto& grid, int /*first*/) {
    for (int64_t i = 0; i < grid.size; i += Vec::kLanes) {
      unrolled<2>([&](int axis) {
        low[axis] = min(Vec::load(grid.values[axis] + i), low[axis]);
        high[axis] = max(Vec::load(grid.values[axis] + i), high[axis]);
      });
    }
  });
  const auto pixels = [&](int axis, int size) {
    Real first = 1;
    Real last = -1;
    unrolled<Vec::kLanes>([&](int lane) {
      first = std::min(first, low[axis].get(lane));
      last = std::max(last, high[axis].get(lane));
    });
    const Real half = static_cast<Real>(size - 1) / 2;
    return Span{locate((first + 1) * half, 0, size - 1).cell,
                std::min(locate((last + 1) * half, 0, size).cell + 2, size)};
  };
  return Footprint::of(pooler.image_of(roi), pixels(0, pooler.height), pixels(1, pooler.width));
}

template <typename Real>
class CropTaps {
 public:
  [[gnu::noinline]] CropTaps(const CpuContext& context, const RoiCrop<Real>& pooler,
                             const GridValues<Real>& grid)
      : size_(grid.size), sides_{pooler.height, pooler.width} {
    for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
      for (int axis = 0; axis < 2; ++axis) locate<Vec>(axis, grid.values[axis]);
    });
  }

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] bool is_on_map(int64_t i) const { return (pixel_[0][1][i] | pixel_[1][1][i]) >= 0; }

  // Calls use(the tap's index in row-major order, y, x, weight), unless the point is off the map.
  template <typename Use>
  void for_each_tap(int64_t i, const Use& use) const {
    if (!is_on_map(i)) return;
    const CropPoint<Real> at = point(i);
    unrolled<4>([&](int tap) {
      use(tap, at.y.taps.pixel[tap / 2], at.x.taps.pixel[tap % 2],
          at.y.taps.weight[tap / 2] * at.x.taps.weight[tap % 2]);
    });
  }

  // For a point on the map.
  [[nodiscard]] CropPoint<Real> point(int64_t i) const {
    const auto axis = [&](int index) {
      return CropAxis<Real>{true,
                            {{pixel_[index][0][i], pixel_[index][1][i]},
                             {weight_[index][0][i], weight_[index][1][i]}},
                            {slope_[index][0][i], slope_[index][1][i]}};
    };
    return {axis(0), axis(1)};
  }

 private:
  static constexpr Real kBefore = -2;  // a position whose taps are both before the map

  template <typename Vec>
  void locate(int axis, const Real* values) {
    using Ints = IntsOf<Vec>;
    const int side = sides_[axis];
    const Vec half = static_cast<Real>(side - 1) / 2;
    for (int64_t i = 0, end = size_; i < end; i += Vec::kLanes) {
      const Vec position = (Vec::load(values + i) + 1) * half;
      const SimdLinearTaps<Vec> taps(
          if_greater(position, Vec(kMaxCoordinate), Vec(kBefore), max(position, kBefore)));
      max(taps.cell, 0).store(pixel_[axis][0] + i);
      if_greater(Ints(side), taps.cell, min(taps.cell + 1, side - 1), Ints(-1))
          .store(pixel_[axis][1] + i);
      unrolled<2>([&](int tap) {
        const Ints room = tap == 0 ? taps.cell + 1 : side - 1 - taps.cell;
        if_greater(room, 0, taps.weight(tap), Vec(0)).store(weight_[axis][tap] + i);
        if_greater(room, 0, tap == 0 ? -half : half, Vec(0)).store(slope_[axis][tap] + i);
      });
    }
  }

  int64_t size_;
  int sides_[2];
  // By axis, y and then x, and by tap. The second pixel is -1 off the map.
  alignas(64) int32_t pixel_[2][2][kMaxRunLength];
  Real weight_[2][2][kMaxRunLength];
  Real slope_[2][2][kMaxRunLength];
};

}  // namespace encoding_ops::kernels::detection::cpu
