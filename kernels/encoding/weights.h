// What each task does at one position, between projecting and pooling or spreading (encoding.h).
//
// A *row* has an entry for each codeword. Each kernel brings its own kind:
//
//   using Value = ...;                     a number, or a vector with a position in each lane
//   each(f), sum(f), max(f)                call f(k) for every codeword, and reduce what it returns
//   projection(k), given(k), scale(k)      the inputs
//   put(k, value)                          writes the result table
//   share(k), weight(k), grad_scale(k)     references to the other results
#pragma once

#include <cmath>
#include <concepts>

#include "kernels/encoding/encoding.h"

namespace encoding_ops::kernels::encoding {

// Simd's vocabulary for plain numbers.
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

// The GPU's quick form errs in proportion to the argument, as a logit already does.
template <typename Value>
ENCODING_HOST_DEVICE Value exponential(const Value& value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Value, float>) return __expf(value);
#endif
  using std::exp;
  return exp(value);
}

// Never fused with a later subtraction, which must give exactly 0 for the largest logit.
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
ENCODING_HOST_DEVICE void share_by_softmax(Row& row, const Distance& distance) {
  using Value = Row::Value;
  const Value largest =
      row.max([&](auto k) { return row.share(k) = rounded_product(row.scale(k), distance(k)); });
  const Value inverse = reciprocal(
      row.sum([&](auto k) { return row.share(k) = exponential(row.share(k) - largest); }));
  row.each([&](auto k) { row.share(k) = row.share(k) * inverse; });
}

template <typename Row>
ENCODING_HOST_DEVICE void weigh(Task task, Row& row) {
  using Value = Row::Value;
  // Rounding can make an expanded square negative.
  const auto distance = [&](auto k) {
    return if_nonpositive(row.projection(k), Value(0), row.projection(k));
  };
  const auto from_logit_gradient = [&](auto k, const Value& gradient, const Value& its_distance) {
    row.weight(k) = Value(2) * row.scale(k) * gradient;
    row.grad_scale(k) = gradient * its_distance;
  };

  switch (task) {
    case Task::kEncode:
      share_by_softmax(row, distance);
      return row.each([&](auto k) {
        row.put(k, distance(k));
        row.weight(k) = row.share(k);
      });
    case Task::kEncodeBackward: {
      share_by_softmax(row, [&](auto k) { return row.given(k); });
      const Value mean = row.sum([&](auto k) { return row.share(k) * row.projection(k); });
      return row.each([&](auto k) {
        from_logit_gradient(k, row.share(k) * (row.projection(k) - mean), row.given(k));
      });
    }
    case Task::kScaledL2:
      return row.each([&](auto k) { row.put(k, row.scale(k) * distance(k)); });
    case Task::kScaledL2Backward:
      return row.each([&](auto k) { from_logit_gradient(k, row.given(k), distance(k)); });
    case Task::kAggregate:
      return row.each([&](auto k) { row.weight(k) = row.given(k); });
    case Task::kAggregateBackward:
      return row.each([&](auto k) {
        row.put(k, row.projection(k));
        row.share(k) = row.given(k);
      });
  }
}

}  // namespace encoding_ops::kernels::encoding
