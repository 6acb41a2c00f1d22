// Where a flow moves the pixels of a run, and their bilinear taps: the SIMD form of bilinear.h.
#pragma once

#include <limits>

#include "kernels/core/bilinear.h"
#include "kernels/core/cpu/run.h"

namespace encoding_ops::kernels {

template <typename Vec>
using IntsOf = Simd<int32_t, Vec::kLanes>;

// The x coordinates of the vector of pixels that starts at index `i` of a run.
template <typename Vec>
IntsOf<Vec> columns_of(const Run& run, int64_t i) {
  static constexpr int32_t kLaneIndices[kMaxLanes] = {0, 1, 2, 3, 4, 5, 6, 7};
  return IntsOf<Vec>::load(kLaneIndices) + static_cast<int>(run.x + i);
}

// from[place], for each lane.
template <typename T, int kLanes>
Simd<T, kLanes> gather(const T* from, const Simd<int32_t, kLanes>& places) {
  int32_t indices[kLanes];
  places.store(indices);
  return Simd<T, kLanes>::gather(from, indices);
}

template <typename Vec>
struct SimdLinearTaps {
  IntsOf<Vec> cell;
  Vec fraction;

  // The position must be finite, and fit in an int.
  explicit SimdLinearTaps(const Vec& position) {
    const Vec truncated = position.template cast<int32_t>().template cast<typename Vec::Scalar>();
    const Vec whole = if_nonpositive(truncated - position, truncated, truncated - 1);
    cell = whole.template cast<int32_t>();
    fraction = position - whole;
  }

  [[nodiscard]] Vec weight(int tap) const { return tap == 0 ? 1 - fraction : fraction; }
};

// The four pixels around a position. Corner 2 * m + n is in row m and column n of them.
template <typename Vec>
struct Corners {
  SimdLinearTaps<Vec> x;
  SimdLinearTaps<Vec> y;

  [[nodiscard]] Vec weight(int corner) const { return y.weight(corner / 2) * x.weight(corner % 2); }

  // The derivatives of the interpolated value with respect to x and y.
  [[nodiscard]] Vec slope_x(const Vec (&values)[4]) const {
    return y.weight(0) * (values[1] - values[0]) + y.weight(1) * (values[3] - values[2]);
  }
  [[nodiscard]] Vec slope_y(const Vec (&values)[4]) const {
    return x.weight(0) * (values[2] - values[0]) + x.weight(1) * (values[3] - values[1]);
  }
};

// A vector of pixels, their flow (u, v), and the position (x, y) that it moves them to, which may
// be outside the frame or NaN.
template <typename Vec>
struct Motion {
  IntsOf<Vec> column;
  Vec u;
  Vec v;
  Vec x;
  Vec y;
};

// Calls visit(motion, index in the run) for whole vectors. Lanes past the run's end have zero flow.
template <typename Real, typename Map, typename Visit>
void for_each_motion(const CpuContext& context, const Run& run, const Map& flow,
                     const Visit& visit) {
  RunValues<Real, 2> uv;
  uv.load(context, run, flow);
  for_each_vector<Real>(context, run.size, [&uv, run, visit]<typename Vec>(int64_t i) {
    const auto column = columns_of<Vec>(run, i);
    const Vec u = Vec::load(uv[0] + i);
    const Vec v = Vec::load(uv[1] + i);
    visit(Motion<Vec>{column, u, v, column.template cast<Real>() + u, static_cast<Real>(run.y) + v},
          i);
  });
}

// The range of rows that a run's bilinear taps can touch, clamped to the frame. `v` is its vertical
// flow, padded to whole vectors. NaN counts as row 0.
template <typename Real>
Span rows_reached(const CpuContext& context, const Run& run, const Real* v, int height) {
  constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
  Real lowest = kInfinity;
  Real highest = -kInfinity;
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    Vec low = lowest;
    Vec high = highest;
    for (int64_t i = 0; i < run.size; i += Vec::kLanes) {
      const Vec values = max(Vec::load(v + i), -kInfinity);
      low = min(low, values);
      high = max(high, values);
    }
    unrolled<Vec::kLanes>([&](int lane) {
      lowest = std::min(lowest, low.get(lane));
      highest = std::max(highest, high.get(lane));
    });
  });
  const auto y = static_cast<Real>(run.y);
  const int last = std::min(locate(y + highest, -1, height).cell + 1, height - 1);
  return {locate(y + lowest, 0, height - 1).cell, last + 1};
}

}  // namespace encoding_ops::kernels
