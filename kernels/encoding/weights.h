// The weighing step (encoding.h): what each task computes at one position, between the GEMMs. It is
// written once, for the CPU and both GPU paths. With s the scale:
//
//   task                 given       assignment          weight      result table
//   encode               -           softmax(s |r|²)     assignment  |r|²
//   encode backward      |r|²        softmax(s * given)  2 s h       -
//   scaled_l2            -           -                   -           s |r|²
//   scaled_l2 backward   h           -                   2 s h       -
//   aggregate            assignment  -                   given       -
//   aggregate backward   assignment  given               -           <G, r>
//
// h is the gradient of the logit s |r|², and h |r|² is the position's term of the scale's gradient.
//
// A *row* is one position's entries, one for each codeword. Each kernel brings its own type:
//
//   using Value = ...;                       a number, or a vector with a position in each lane
//   for_each(f), sum(f), max(f)              call f(k) for every codeword, and reduce the results
//   projection(k), given(k), scale(k)        the inputs
//   set_result(k, value)                     writes the result table
//   assignment(k), weight(k), grad_scale(k)  references to the other results
#pragma once

#include <cmath>
#include <concepts>

#include "kernels/encoding/encoding.h"

namespace encoding_ops::kernels::encoding {

// Scalar forms of two Simd functions, so that weigh() compiles for both.
template <std::floating_point Real>
ENCODING_HOST_DEVICE Real if_nonpositive(Real test, Real then, Real otherwise) {
  return test <= 0 ? then : otherwise;
}
template <std::floating_point Real>
ENCODING_HOST_DEVICE Real reciprocal(Real value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) return __fdividef(1, value);
#endif
  return 1 / value;
}

// The error of __expf grows with its argument, but so does the rounding error of the logit itself.
template <typename Value>
ENCODING_HOST_DEVICE Value exponential(const Value& value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Value, float>) return __expf(value);
#endif
  using std::exp;
  return exp(value);
}

// On the GPU this is never contracted into an FMA with the subtraction of the maximum, which must
// give exactly 0 for the largest logit.
template <typename Value>
ENCODING_HOST_DEVICE Value rounded_product(const Value& a, const Value& b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Value, float>) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  return a * b;
#endif
}

template <typename Row, typename Distance>
ENCODING_HOST_DEVICE void softmax_assignments(Row& row, const Distance& distance) {
  using Value = Row::Value;
  const Value max_logit = row.max(
      [&](auto k) { return row.assignment(k) = rounded_product(row.scale(k), distance(k)); });
  const Value inverse = reciprocal(row.sum(
      [&](auto k) { return row.assignment(k) = exponential(row.assignment(k) - max_logit); }));
  row.for_each([&](auto k) { row.assignment(k) = row.assignment(k) * inverse; });
}

template <typename Row>
ENCODING_HOST_DEVICE void weigh(Task task, Row& row) {
  using Value = Row::Value;
  // Rounding can make an expanded square negative.
  const auto distance = [&](auto k) {
    return if_nonpositive(row.projection(k), Value(0), row.projection(k));
  };
  const auto from_logit_gradient = [&](auto k, const Value& gradient,
                                       const Value& squared_distance) {
    row.weight(k) = Value(2) * row.scale(k) * gradient;
    row.grad_scale(k) = gradient * squared_distance;
  };

  switch (task) {
    case Task::kEncode:
      softmax_assignments(row, distance);
      return row.for_each([&](auto k) {
        row.set_result(k, distance(k));
        row.weight(k) = row.assignment(k);
      });
    case Task::kEncodeBackward: {
      softmax_assignments(row, [&](auto k) { return row.given(k); });
      const Value mean = row.sum([&](auto k) { return row.assignment(k) * row.projection(k); });
      return row.for_each([&](auto k) {
        from_logit_gradient(k, row.assignment(k) * (row.projection(k) - mean), row.given(k));
      });
    }
    case Task::kScaledL2:
      return row.for_each([&](auto k) { row.set_result(k, row.scale(k) * distance(k)); });
    case Task::kScaledL2Backward:
      return row.for_each([&](auto k) { from_logit_gradient(k, row.given(k), distance(k)); });
    case Task::kAggregate:
      return row.for_each([&](auto k) { row.weight(k) = row.given(k); });
    case Task::kAggregateBackward:
      return row.for_each([&](auto k) {
        row.set_result(k, row.projection(k));
        row.assignment(k) = row.given(k);
      });
  }
}

}  // namespace encoding_ops::kernels::encoding
