// Small padded matrices for the CPU kernel's tiles, with GEMM microkernels and a transpose.
#pragma once

#include <algorithm>
#include <cstdint>
#include <new>
#include <vector>

#include "kernels/core/cpu/simd.h"
#include "kernels/core/integer.h"

namespace encoding_ops::kernels::encoding {

// Aligns to cache lines, so that no vector straddles two.
template <typename Value>
struct CacheLineAllocator {
  using value_type = Value;  // NOLINT(readability-identifier-naming)
  static constexpr std::align_val_t kAlignment{64};

  Value* allocate(size_t count) {
    return static_cast<Value*>(operator new(count * sizeof(Value), kAlignment));
  }
  void deallocate(Value* values, size_t /*count*/) { operator delete(values, kAlignment); }
  bool operator==(const CacheLineAllocator&) const = default;
};

template <typename Stored>
struct MatrixView {
  Stored* data;
  int64_t pitch;

  Stored* operator[](int64_t row) const { return data + row * pitch; }
};

// Starts as zeros. Both sizes are padded, so that loops may run over whole micro-tiles and vectors.
template <typename Real>
class Matrix {
 public:
  static constexpr int64_t kPadding = 16;

  Matrix(int64_t rows, int64_t columns)
      // Long rows get extra padding, or a whole column could map to one cache set.
      : pitch_(round_up(columns, kPadding) + (columns > 4 * kPadding ? kPadding : 0)),
        values_(round_up(rows, kPadding) * pitch_) {}

  Real* operator[](int64_t row) { return values_.data() + row * pitch_; }
  const Real* operator[](int64_t row) const { return values_.data() + row * pitch_; }
  [[nodiscard]] MatrixView<Real> view() { return {values_.data(), pitch_}; }
  [[nodiscard]] int64_t pitch() const { return pitch_; }
  void clear() { std::ranges::fill(values_, Real{0}); }

 private:
  int64_t pitch_;
  std::vector<Real, CacheLineAllocator<Real>> values_;
};

// The accumulators of the GEMM microkernel, which stay in registers: eight vectors, kVectors to a
// row.
template <typename Vec, int kVectors = 2>
struct MicroTile {
  using Real = Vec::Scalar;
  static constexpr int kRows = 8 / kVectors;
  static constexpr int kColumns = kVectors * Vec::kLanes;

  Vec sums[kRows][kVectors];

  MicroTile() {
    for_each([](int /*row*/, int /*column*/, Vec& sum) { sum = 0; });
  }

  // Calls visit(row, first column, sum).
  template <typename Visit>
  void for_each(const Visit& visit) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) visit(row, v * Vec::kLanes, sums[row][v]);
    }
  }

  // Adds left(row, i) * right(i, column) for each i below `depth`.
  void add_product(const Real* left, int64_t left_row_stride, int64_t left_step, const Real* right,
                   int64_t right_step, int64_t depth) {
    for (; depth > 0; --depth, left += left_step, right += right_step) {
      for_each([&](int row, int column, Vec& sum) {
        sum = multiply_add(Vec(left[row * left_row_stride]), Vec::load(right + column), sum);
      });
    }
  }

  void add_to(Matrix<Real>& matrix, int64_t first_row, int64_t first_column) {
    for_each([&](int row, int column, Vec& sum) {
      Real* const to = matrix[first_row + row] + first_column + column;
      (Vec::load(to) + sum).store(to);
    });
  }
};

// The dot products of two rows of one matrix with four of another, which has the same pitch. The
// rows must be padded with zeros to whole vectors.
template <typename Vec>
struct DotTile {
  using Real = Vec::Scalar;
  static constexpr int kRows = 2;
  static constexpr int kColumns = 4;
  static constexpr int kLanes = Vec::kLanes;
  static constexpr int kGroups = kRows * kColumns / kLanes;

  Real dots[kRows * kColumns];

  DotTile(const Real* left, const Real* right, int64_t pitch, int64_t depth) {
    Vec sums[kGroups][kLanes];
    unrolled<kRows * kColumns>([&](int i) { sums[i / kLanes][i % kLanes] = 0; });
    for (int64_t d = 0; d < depth; d += kLanes) {
      unrolled<kRows * kColumns>([&](int i) {
        Vec& sum = sums[i / kLanes][i % kLanes];
        sum = multiply_add(Vec::load(left + i / kColumns * pitch + d),
                           Vec::load(right + i % kColumns * pitch + d), sum);
      });
    }
    unrolled<kGroups>([&](int64_t i) { Vec::sum_each(sums[i]).store(dots + i * kLanes); });
  }

  void add_to(Matrix<Real>& matrix, int64_t first_row, int64_t first_column) const {
    unrolled<kRows * kColumns>(
        [&](int i) { matrix[first_row + i / kColumns][first_column + i % kColumns] += dots[i]; });
  }
};

template <typename Vec, typename From, typename To>
void convert(const From* from, To* to, int64_t count) {
  int64_t i = 0;
  for (; i + Vec::kLanes <= count; i += Vec::kLanes) Vec::load(from + i).store(to + i);
  for (; i < count; ++i) to[i] = narrow<To>(widen(from[i]));
}

template <typename Vec, typename Real>
void add(const Real* from, Real* to, int64_t count) {
  int64_t i = 0;
  for (; i + Vec::kLanes <= count; i += Vec::kLanes) {
    (Vec::load(to + i) + Vec::load(from + i)).store(to + i);
  }
  for (; i < count; ++i) to[i] += from[i];
}

// to[j][i] = from[i][j], minus subtrahends[j] if there are any.
template <typename Vec, typename From, typename To>
void transpose(MatrixView<From> from, MatrixView<To> to, int64_t rows, int64_t columns,
               const typename Vec::Scalar* subtrahends = nullptr) {
  constexpr int kSide = Vec::kLanes;
  if (rows < kSide || columns < kSide) {
    for (int64_t j = 0; j < columns; ++j) {
      const auto subtrahend = subtrahends != nullptr ? subtrahends[j] : 0;
      for (int64_t i = 0; i < rows; ++i) to[j][i] = narrow<To>(widen(from[i][j]) - subtrahend);
    }
    return;
  }
  // The last tile of a row or column overlaps the one before it, so no scalar tail is needed.
  for (int64_t down = 0; down < rows; down += kSide) {
    const int64_t i = std::min(down, rows - kSide);
    for (int64_t across = 0; across < columns; across += kSide) {
      const int64_t j = std::min(across, columns - kSide);
      Vec tile[kSide];
#pragma GCC unroll 8
      for (int n = 0; n < kSide; ++n) {
        tile[n] = Vec::load(from[i + n] + j);
        if (subtrahends != nullptr) tile[n] = tile[n] - Vec::load(subtrahends + j);
      }
      Vec::transpose(tile);
#pragma GCC unroll 8
      for (int n = 0; n < kSide; ++n) tile[n].store(to[j + n] + i);
    }
  }
}

// Both rows must be padded with zeros to whole vectors.
template <typename Vec, typename Real>
Real dot(const Real* a, const Real* b, int64_t count) {
  Vec sum = 0;
  for (int64_t i = 0; i < count; i += Vec::kLanes) {
    sum = multiply_add(Vec::load(a + i), Vec::load(b + i), sum);
  }
  return sum.sum();
}

}  // namespace encoding_ops::kernels::encoding
