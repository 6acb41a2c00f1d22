// Working buffers, and the copy that moves data between them and tensors. Only that copy deals with
// dtypes and strides, so the hot loops see nothing but padded rows of the compute type.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/core/cpu/instruction_set.h"
#include "kernels/core/cpu/loops.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels {

inline constexpr int64_t kMaxLanes = 8;  // of the widest Simd: floats in AVX2

// A strided, non-owning 2-D view without sizes.
template <typename T>
struct Matrix {
  T* data;
  int64_t row_stride;
  int64_t column_stride = 1;

  T* operator[](int64_t row) const { return data + row * row_stride; }
  T& operator()(int64_t row, int64_t column) const { return (*this)[row][column * column_stride]; }
  [[nodiscard]] Matrix from(int64_t row, int64_t column = 0) const {
    return {(*this)[row] + column * column_stride, row_stride, column_stride};
  }
  [[nodiscard]] Matrix every(int64_t columns) const {
    return {data, row_stride, columns * column_stride};
  }
  [[nodiscard]] Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// One row of an image, as (channel, x).
template <typename T>
Matrix<T> image_row(const View<T, 4>& map, int64_t image, int64_t y) {
  return {&map(image, 0, y, 0), map.strides[1], map.strides[3]};
}

// Leaves at least one vector of padding between rows. The pitch is an odd number of vectors, so
// that a column spreads over all cache sets.
constexpr int64_t padded_pitch(int64_t length) {
  return (round_up(length, kMaxLanes) + kMaxLanes) | kMaxLanes;
}

// Aligned, zero-initialised rows. A vector that overhangs either end of a row stays within the
// padding, so loops need no scalar tail.
template <typename Real>
class Rows {
 public:
  Rows(int64_t count, int64_t length)
      : pitch_(padded_pitch(length)), values_(count * pitch_ + 2 * kMaxLanes) {}

  Real* operator[](int64_t row) {
    const int64_t skew = misalignment(values_.data(), kMaxLanes * sizeof(Real)) / sizeof(Real);
    return values_.data() + 2 * kMaxLanes - skew + row * pitch_;
  }
  Matrix<Real> from(int64_t row, int64_t column = 0) { return {(*this)[row] + column, pitch_}; }
  Matrix<Real> all() { return from(0); }
  void clear() { std::ranges::fill(values_, Real{0}); }
  void clear(int64_t row, int64_t count) { std::fill_n((*this)[row], count * pitch_, Real{0}); }

 private:
  int64_t pitch_;
  std::vector<Real> values_;
};

// Calls body.operator()<Vec>(first index) for each vector of a padded row of `length` elements.
template <typename Real, typename Body>
void for_each_vector(const CpuContext& context, int64_t length, const Body& body) {
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    const Body local = body;  // stores cannot alias a local, so its captures stay in registers
    for (int64_t i = 0, end = length; i < end; i += Vec::kLanes) {
      local.template operator()<Vec>(i);
    }
  });
}

// Calls visit(first index) for vectors that cover [0, count), where count >= Vec::kLanes. The last
// vector overlaps the one before it, in place of a scalar tail.
template <typename Vec, typename Visit>
void cover_with_vectors(int64_t count, const Visit& visit) {
  for (int64_t i = 0; i < count - Vec::kLanes; i += Vec::kLanes) visit(i);
  visit(count - Vec::kLanes);
}

// Transposes a matrix of kCount channels between dense NHWC and rows of pixels. Returns whether the
// matrices have that form.
template <typename Vec, int kCount, typename From, typename To>
bool copy_interleaved(Matrix<From> from, Matrix<To> to, int64_t rows, int64_t columns,
                      Compute<To> scale) {
  if (from.row_stride != 1 || to.column_stride != 1) return false;
  Vec block[kCount];
  if (columns == kCount && to.row_stride == kCount && rows >= Vec::kLanes) {
    cover_with_vectors<Vec>(rows, [&](int64_t row) {
      unrolled<kCount>([&](int i) { block[i] = Vec::load(&from(row, i)) * scale; });
      Vec::interleave(block);
      unrolled<kCount>([&](int64_t i) { block[i].store(to[row] + i * Vec::kLanes); });
    });
    return true;
  }
  if (rows != kCount || from.column_stride != kCount || columns < Vec::kLanes) return false;
  cover_with_vectors<Vec>(columns, [&](int64_t column) {
    const From* const first = from.data + column * kCount;
    unrolled<kCount>([&](int64_t i) { block[i] = Vec::load(first + i * Vec::kLanes) * scale; });
    Vec::deinterleave(block);
    unrolled<kCount>([&](int i) { block[i].store(to[i] + column); });
  });
  return true;
}

// Takes the first path that applies: a vectorized copy, an in-register transpose, the same two with
// narrower vectors, or a scalar loop.
template <typename Vec, typename From, typename To>
void copy_matrix_simd(Matrix<From> from, Matrix<To> to, int64_t rows, int64_t columns,
                      Compute<To> scale) {
  const bool stores_vectors = to.column_stride == 1 && columns >= Vec::kLanes;
  if (stores_vectors && from.column_stride == 1) {
    for (int64_t row = 0; row < rows; ++row) {
      cover_with_vectors<Vec>(columns, [&](int64_t column) {
        (Vec::load(from[row] + column) * scale).store(to[row] + column);
      });
    }
  } else if (stores_vectors && from.row_stride == 1 && rows >= Vec::kLanes) {
    cover_with_vectors<Vec>(rows, [&](int64_t row) {
      cover_with_vectors<Vec>(columns, [&](int64_t column) {
        Vec block[Vec::kLanes];
        unrolled<Vec::kLanes>([&](int i) { block[i] = Vec::load(&from(row, column + i)); });
        Vec::transpose(block);
        unrolled<Vec::kLanes>([&](int i) { (block[i] * scale).store(to[row + i] + column); });
      });
    });
  } else if (Vec::kLanes > 4 && to.column_stride == 1 && std::min(rows, columns) >= 4) {
    if constexpr (Vec::kLanes > 4) {
      copy_matrix_simd<Simd<Compute<To>, 4>>(from, to, rows, columns, scale);
    }
  } else {
    if (columns < rows) {  // make the inner loop the longer one
      from = from.transposed();
      to = to.transposed();
      std::swap(rows, columns);
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < columns; ++i) to(row, i) = narrow<To>(widen(from(row, i)) * scale);
    }
  }
}

// to = from * scale, rounded once.
template <typename From, typename To>
[[gnu::noinline]] void copy_matrix(const CpuContext& context, Matrix<From> from, Matrix<To> to,
                                   int64_t rows, int64_t columns, Compute<To> scale = 1) {
  if (to.column_stride != 1 || (columns == 1 && to.row_stride == 1)) {
    from = from.transposed();
    to = to.transposed();
    std::swap(rows, columns);
  }
  if (from.column_stride == 1 && to.column_stride == 1 && from.row_stride == columns &&
      to.row_stride == columns) {
    columns *= std::exchange(rows, 1);
  }
  for_best_instruction_set<Compute<To>>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    if constexpr (Vec::kLanes == kMaxLanes) {
      if (copy_interleaved<Vec, 2>(from, to, rows, columns, scale)) return;
      if (copy_interleaved<Vec, 4>(from, to, rows, columns, scale)) return;
    }
    copy_matrix_simd<Vec>(from, to, rows, columns, scale);
  });
}

// Some matrices of one shape, each `step` elements after the last.
template <typename T>
struct Matrices {
  Matrix<T> first;
  int64_t step;

  Matrix<T> operator[](int64_t index) const {
    return {first.data + index * step, first.row_stride, first.column_stride};
  }
  // The same column of each.
  [[nodiscard]] Matrix<T> across(int64_t column) const {
    return {&first(0, column), first.row_stride, step};
  }
};

// Copies `count` matrices. If they are tiny, its loops run across them.
template <typename From, typename To>
[[gnu::noinline]] void copy_matrices(const CpuContext& context, Matrices<From> from,
                                     Matrices<To> to, int64_t count, int64_t rows,
                                     int64_t columns) {
  constexpr int64_t kTiny = 32;
  if (from.step == columns * from.first.column_stride &&
      to.step == columns * to.first.column_stride) {
    copy_matrix(context, from.first, to.first, rows, count * columns);
  } else if (columns == 1 || (columns < kMaxLanes && columns < count && rows * columns < kTiny)) {
    for (int64_t i = 0; i < columns; ++i) {
      copy_matrix(context, from.across(i), to.across(i), rows, count);
    }
  } else {
    for (int64_t i = 0; i < count; ++i) copy_matrix(context, from[i], to[i], rows, columns);
  }
}

template <typename Vec, typename Real>
void add_matrix_simd(Matrix<Real> from, Matrix<Real> to, int64_t rows, int64_t columns) {
  const bool contiguous = from.column_stride == 1 && to.column_stride == 1;
  for (int64_t row = 0; row < rows; ++row) {
    int64_t i = 0;
    for (; contiguous && i + Vec::kLanes <= columns; i += Vec::kLanes) {
      (Vec::load(to[row] + i) + Vec::load(from[row] + i)).store(to[row] + i);
    }
    for (; i < columns; ++i) to(row, i) += from(row, i);
  }
}

// to += from
template <typename Real>
void add_matrix(const CpuContext& context, Matrix<Real> from, Matrix<Real> to, int64_t rows,
                int64_t columns) {
  for_best_instruction_set<Real>(context, [&]<typename Vec>(std::type_identity<Vec>) {
    add_matrix_simd<Vec>(from, to, rows, columns);
  });
}

}  // namespace encoding_ops::kernels
