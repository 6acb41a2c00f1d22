// The taps of some consecutive points of one of roi_crop's grids: CropAxis (geometry/crop.h) with a
// point in each SIMD lane. With few channels, finding the taps is most of the work.
#pragma once

#include "kernels/core/cpu/positions.h"
#include "kernels/detection/geometry/crop.h"

namespace encoding_ops::kernels::detection::cpu {

template <typename Real>
class CropTaps {
 public:
  static constexpr int kMaxPoints = 256;

  // Calls visit(taps, the index of their first point among these rows).
  template <typename Visit>
  static void for_each_chunk(const CpuContext& context, const RoiCrop<Real>& pooler, int roi,
                             Span rows, const Visit& visit) {
    CropTaps taps;
    const int before = rows.begin * pooler.columns;
    const int count = rows.size() * pooler.columns;
    for (int first = 0; first < count; first += kMaxPoints) {
      taps.locate(context, pooler, roi, before + first, std::min(count - first, kMaxPoints));
      visit(taps, first);
    }
  }

  [[nodiscard]] int size() const { return size_; }

  [[nodiscard]] bool is_on_map(int64_t i) const { return pixel_[0][1][i] != kOffMap; }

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

  [[nodiscard]] Footprint footprint(int image) const {
    return Footprint::of(image, bounds_[0], bounds_[1]);
  }

 private:
  static constexpr int kOffMap = -1;
  static constexpr Real kFarOff = -2;  // a position whose taps are both off the map

  [[gnu::noinline]] void locate(const CpuContext& context, const RoiCrop<Real>& pooler, int roi,
                                int first, int count) {
    size_ = count;
    Real values[2][kMaxPoints + kMaxLanes];
    load_grid(pooler, roi, first, values);
    for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
      locate_vectors<Vec>(values, {pooler.height, pooler.width});
    });
  }

  // Pads the values with NaN, which is off the map.
  void load_grid(const RoiCrop<Real>& pooler, int roi, int first,
                 Real (&values)[2][kMaxPoints + kMaxLanes]) const {
    const View<const Real, 4>& grid = pooler.grid;
    int row = first / pooler.columns;
    int column = first % pooler.columns;
    for (int i = 0; i < size_; ++row, column = 0) {
      const Real* point = &grid(roi, row, column, 0);
      for (const int end = std::min(i + pooler.columns - column, size_); i < end; ++i) {
        unrolled<2>([&](int axis) { values[axis][i] = point[axis * grid.strides[3]]; });
        point += grid.strides[2];
      }
    }
    for (auto& axis : values) {
      std::fill_n(axis + size_, kMaxLanes, std::numeric_limits<Real>::quiet_NaN());
    }
  }

  template <typename Vec>
  void locate_vectors(const Real (&values)[2][kMaxPoints + kMaxLanes], const int (&sizes)[2]) {
    using Ints = IntsOf<Vec>;
    Ints low[2] = {INT_MAX, INT_MAX};
    Ints high[2] = {kOffMap, kOffMap};
    for (int i = 0, end = size_; i < end; i += Vec::kLanes) {
      Ints pixel[2][2];
      Ints margin = 1;  // positive on the map
      unrolled<2>([&](int axis) {
        const int size = sizes[axis];
        const Vec half = static_cast<Real>(size - 1) / 2;
        const Vec position = (Vec::load(values[axis] + i) + 1) * half;
        const SimdLinearTaps<Vec> taps(
            if_greater(position, Vec(kMaxCoordinate), Vec(kFarOff), max(position, kFarOff)));
        margin = min(margin, min(taps.cell + 2, size - taps.cell));
        pixel[axis][0] = max(taps.cell, 0);
        pixel[axis][1] = min(taps.cell + 1, size - 1);
        unrolled<2>([&](int tap) {
          const Ints room = tap == 0 ? taps.cell + 1 : size - 1 - taps.cell;
          if_greater(room, 0, taps.weight(tap), Vec(0)).store(weight_[axis][tap] + i);
          if_greater(room, 0, tap == 0 ? -half : half, Vec(0)).store(slope_[axis][tap] + i);
        });
      });
      unrolled<2>([&](int axis) {
        const Ints last = if_greater(margin, 0, pixel[axis][1], Ints(kOffMap));
        pixel[axis][0].store(pixel_[axis][0] + i);
        last.store(pixel_[axis][1] + i);
        low[axis] = if_greater(margin, 0, min(low[axis], pixel[axis][0]), low[axis]);
        high[axis] = max(high[axis], last);
      });
    }
    unrolled<2>([&](int axis) {
      Span bounds{INT_MAX, 0};
      unrolled<Vec::kLanes>(
          [&](int lane) { bounds = bounds.hull({low[axis].get(lane), high[axis].get(lane) + 1}); });
      bounds_[axis] = bounds;
    });
  }

  int size_ = 0;
  // By axis, y and then x, and by tap.
  int32_t pixel_[2][2][kMaxPoints];
  Real weight_[2][2][kMaxPoints];
  Real slope_[2][2][kMaxPoints];
  Span bounds_[2];
};

}  // namespace encoding_ops::kernels::detection::cpu
