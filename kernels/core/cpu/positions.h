// Where a flow moves the pixels of a run, and their bilinear taps: the SIMD form of bilinear.h.
#pragma once

#include <limits>

#include "kernels/core/bilinear.h"
#include "kernels/core/cpu/run.h"

namespace encoding_ops::kernels {

// Those of the vector of pixels that starts at index `i` of a run. Lanes past the run's end are in
// its last row.
template <typename Vec>
struct Coordinates {
  using Real = Vec::Scalar;
  using Ints = IntsOf<Vec>;

  Ints column;
  Ints row;
  Ints image = 0;  // within a stack

  Coordinates(const Run& run, int64_t i)
      : column(lane_indices<Vec>() + static_cast<int>(run.x + i)), row(run.y) {
    if (!run.wraps()) return;
    const Ints index = min(column, static_cast<int>(run.size) - 1);
    const Ints down = divide(index, run.frame.x);
    column = index - down * run.frame.x;
    row = row + down;
    if (run.size <= int64_t{run.frame.y} * run.frame.x) return;
    image = divide(down, run.frame.y);
    row = row - image * run.frame.y;
  }

 private:
  // Exact for indices in a run.
  static Ints divide(const Ints& index, int divisor) {
    const Vec centre = index.template cast<Real>() + Real{0.5};
    return (centre * (1 / static_cast<Real>(divisor))).template cast<int32_t>();
  }
};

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
    const IntsOf<Vec> whole = position.template cast<int32_t>();
    const Vec truncated = whole.template cast<typename Vec::Scalar>();
    cell = if_greater(truncated, position, whole - 1, whole);
    fraction = position - if_greater(truncated, position, truncated - 1, truncated);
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
  Coordinates<Vec> from;
  IntsOf<Vec> origin;  // the place of its image's first pixel within a stack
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
    const Coordinates<Vec> from(run, i);
    const Vec u = Vec::load(uv[0] + i);
    const Vec v = Vec::load(uv[1] + i);
    visit(Motion<Vec>{from, from.image * run.frame.y * run.frame.x, u, v,
                      from.column.template cast<Real>() + u, from.row.template cast<Real>() + v},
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
  const Span rows = run.rows();
  const int last = locate(static_cast<Real>(rows.end - 1) + highest, -1, height).cell + 1;
  return {locate(static_cast<Real>(rows.begin) + lowest, 0, height - 1).cell,
          std::min(last, height - 1) + 1};
}

}  // namespace encoding_ops::kernels
