// Where a flow takes the pixels of a run: bilinear.h, in vectors.
#pragma once

#include <limits>

#include "kernels/core/bilinear.h"
#include "kernels/core/cpu/run.h"

namespace encoding_ops::kernels {

template <typename Pack>
using IntsOf = Simd<int32_t, Pack::kLanes>;

// The columns of a vector that starts at pixel `i` of a run.
template <typename Pack>
IntsOf<Pack> columns_of(const Run& run, int64_t i) {
  static constexpr int32_t kLaneNumbers[kMostLanes] = {0, 1, 2, 3, 4, 5, 6, 7};
  return IntsOf<Pack>::load(kLaneNumbers) + static_cast<int>(run.x + i);
}

// from[place], for each lane.
template <typename T, int kLanes>
Simd<T, kLanes> gather(const T* from, const Simd<int32_t, kLanes>& places) {
  int32_t indices[kLanes];
  places.store(indices);
  return Simd<T, kLanes>::gather(from, indices);
}

template <typename Pack>
struct VectorBetween {
  IntsOf<Pack> cell;
  Pack fraction;

  // The position must be finite, and fit in an int.
  explicit VectorBetween(const Pack& position) {
    const Pack truncated = position.template cast<int32_t>().template cast<typename Pack::Scalar>();
    const Pack whole = if_nonpositive(truncated - position, truncated, truncated - 1);
    cell = whole.template cast<int32_t>();
    fraction = position - whole;
  }

  [[nodiscard]] Pack weight(int tap) const { return tap == 0 ? 1 - fraction : fraction; }
};

// The four pixels around a position. Corner 2 * m + n is in row m and column n of them.
template <typename Pack>
struct Corners {
  VectorBetween<Pack> x;
  VectorBetween<Pack> y;

  [[nodiscard]] Pack weight(int corner) const {
    return y.weight(corner / 2) * x.weight(corner % 2);
  }

  // The derivatives of the weighted sum of `values` by the position.
  [[nodiscard]] Pack slope_x(const Pack (&values)[4]) const {
    return y.weight(0) * (values[1] - values[0]) + y.weight(1) * (values[3] - values[2]);
  }
  [[nodiscard]] Pack slope_y(const Pack (&values)[4]) const {
    return x.weight(0) * (values[2] - values[0]) + x.weight(1) * (values[3] - values[1]);
  }
};

// A vector of pixels, their flow, and where it takes them. That may be anywhere, or NaN.
template <typename Pack>
struct Motion {
  IntsOf<Pack> column;
  Pack u;
  Pack v;
  Pack x;
  Pack y;
};

// Calls visit(motion, index in the run) for whole vectors. Lanes past the run have no flow.
template <typename Real, typename Map, typename Visit>
void for_each_motion(const CpuContext& context, const Run& run, const Map& flow,
                     const Visit& visit) {
  RunValues<Real, 2> steps;
  steps.load(context, run, flow);
  for_each_vector<Real>(context, run.size, [&steps, run, visit]<typename Pack>(int64_t i) {
    const auto column = columns_of<Pack>(run, i);
    const Pack u = Pack::load(steps[0] + i);
    const Pack v = Pack::load(steps[1] + i);
    visit(
        Motion<Pack>{column, u, v, column.template cast<Real>() + u, static_cast<Real>(run.y) + v},
        i);
  });
}

// Bounds on the rows of a run's corners, clamped to the frame. `v` is its vertical flow, in whole
// vectors. NaN counts as row 0.
template <typename Real>
Span rows_reached(const CpuContext& context, const Run& run, const Real* v, int height) {
  constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
  Real lowest = kInfinity;
  Real highest = -kInfinity;
  for_best_instruction_set<Real>(context, [&]<typename Pack>(std::type_identity<Pack>) {
    Pack low = lowest;
    Pack high = highest;
    for (int64_t i = 0; i < run.size; i += Pack::kLanes) {
      const Pack values = max(Pack::load(v + i), -kInfinity);
      low = min(low, values);
      high = max(high, values);
    }
    unrolled<Pack::kLanes>([&](int lane) {
      lowest = std::min(lowest, low.get(lane));
      highest = std::max(highest, high.get(lane));
    });
  });
  const auto y = static_cast<Real>(run.y);
  const int last = std::min(locate(y + highest, -1, height).cell + 1, height - 1);
  return {locate(y + lowest, 0, height - 1).cell, last + 1};
}

}  // namespace encoding_ops::kernels
