// Small padded matrices and their product, for the CPU kernel's tiles.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/core/cpu/simd.h"
#include "kernels/core/integer.h"

namespace encoding_ops::kernels::encoding {

// Zeros at first. Both sizes are padded, so that loops may run over whole blocks and vectors.
template <typename Real>
class Matrix {
  static constexpr int64_t kPadding = 16;

 public:
  Matrix(int64_t rows, int64_t columns)
      // Long rows get a skew, or a column would fall into a single cache set.
      : pitch_(round_up(columns, kPadding) + (columns > 4 * kPadding ? kPadding : 0)),
        values_(round_up(rows, kPadding) * pitch_) {}

  Real* operator[](int64_t row) { return values_.data() + row * pitch_; }
  const Real* operator[](int64_t row) const { return values_.data() + row * pitch_; }
  [[nodiscard]] int64_t pitch() const { return pitch_; }
  void clear() { std::ranges::fill(values_, Real{0}); }

 private:
  int64_t pitch_;
  std::vector<Real> values_;
};

// The part of a product that stays in registers.
template <typename Pack>
struct Block {
  using Real = Pack::Scalar;
  static constexpr int kRows = 4;
  static constexpr int kVectors = 2;
  static constexpr int kColumns = kVectors * Pack::kLanes;

  Pack sums[kRows][kVectors];

  Block() {
    for_each([](int /*row*/, int /*column*/, Pack& sum) { sum = 0; });
  }

  // Calls visit(row, first column, sum).
  template <typename Visit>
  void for_each(const Visit& visit) {
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) visit(row, v * Pack::kLanes, sums[row][v]);
    }
  }

  // Adds left(row, i) * right(i, column) for each i below `depth`.
  void add_product(const Real* left, int64_t left_row_stride, int64_t left_step, const Real* right,
                   int64_t right_step, int64_t depth) {
    for (; depth > 0; --depth, left += left_step, right += right_step) {
      for_each([&](int row, int column, Pack& sum) {
        sum = multiply_add(Pack(left[row * left_row_stride]), Pack::load(right + column), sum);
      });
    }
  }

  void add_to(Matrix<Real>& matrix, int64_t first_row, int64_t first_column) {
    for_each([&](int row, int column, Pack& sum) {
      Real* const to = matrix[first_row + row] + first_column + column;
      (Pack::load(to) + sum).store(to);
    });
  }
};

template <typename Pack, typename From, typename To>
void convert(const From* from, To* to, int64_t count) {
  int64_t i = 0;
  for (; i + Pack::kLanes <= count; i += Pack::kLanes) Pack::load(from + i).store(to + i);
  for (; i < count; ++i) to[i] = narrow<To>(widen(from[i]));
}

// The lanes of `second` are numbered after those of `first`.
template <int... kLane, typename Vector>
Vector shuffle(const Vector& first, const Vector& second) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(first, second, kLane...);
#else  // g++ 11
  return __builtin_shuffle(first, second, decltype(first < second){kLane...});
#endif
}

template <typename Real>
void transpose(const Matrix<Real>& from, Matrix<Real>& to, int64_t rows, int64_t columns) {
  using Quad = detail::VectorOf<Real, 4>::Type;
  for (int64_t column = 0; column < columns; column += 4) {
    for (int64_t row = 0; row < rows; row += 4) {
      Quad in[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) std::memcpy(&in[i], from[row + i] + column, sizeof(Quad));
      const Quad left_top = shuffle<0, 4, 1, 5>(in[0], in[1]);
      const Quad right_top = shuffle<2, 6, 3, 7>(in[0], in[1]);
      const Quad left_bottom = shuffle<0, 4, 1, 5>(in[2], in[3]);
      const Quad right_bottom = shuffle<2, 6, 3, 7>(in[2], in[3]);
      const auto put = [&](int i, const Quad& values) {
        std::memcpy(to[column + i] + row, &values, sizeof(Quad));
      };
      put(0, shuffle<0, 1, 4, 5>(left_top, left_bottom));
      put(1, shuffle<2, 3, 6, 7>(left_top, left_bottom));
      put(2, shuffle<0, 1, 4, 5>(right_top, right_bottom));
      put(3, shuffle<2, 3, 6, 7>(right_top, right_bottom));
    }
  }
}

// Of two padded rows.
template <typename Pack, typename Real>
Real dot(const Real* a, const Real* b, int64_t count) {
  Pack sum = 0;
  for (int64_t i = 0; i < count; i += Pack::kLanes) {
    sum = multiply_add(Pack::load(a + i), Pack::load(b + i), sum);
  }
  return sum.sum();
}

}  // namespace encoding_ops::kernels::encoding
