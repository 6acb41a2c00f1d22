// The general kernels move their matrices as Vec4s: four adjacent values of a row. That is one
// vectorized access where the matrix is aligned, and four predicated ones elsewhere.
#pragma once

#include <type_traits>

#include "kernels/core/dtypes.h"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/integer.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kVecSize = 4;

template <typename Value>
struct alignas(sizeof(Value) == 2 ? 8 : 16) Vec4 {
  Value at[kVecSize];
};

// A matrix in global memory.
template <typename Stored>
struct GlobalMatrix {
  using Value = std::remove_const_t<Stored>;

  Stored* data;
  int64_t pitch;
  bool vectorized;  // every Vec4 is aligned, and none straddles the end of a row

  __device__ GlobalMatrix(Stored* start, int64_t row_pitch, int64_t columns)
      : data(start),
        pitch(row_pitch),
        vectorized(is_aligned(start, alignof(Vec4<Value>)) &&
                   (row_pitch | columns) % kVecSize == 0) {}

  [[nodiscard]] __device__ Stored* at(int64_t row, int64_t column) const {
    return data + row * pitch + column;
  }

  // Stores the first `count` values, which are those in bounds.
  __device__ __forceinline__ void store(int64_t row, int64_t column, int count,
                                        const Vec4<Compute<Value>>& vec) const {
    Vec4<Value> narrowed;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) narrowed.at[i] = narrow<Value>(vec.at[i]);
    if (vectorized) {
      if (count > 0) *reinterpret_cast<Vec4<Value>*>(at(row, column)) = narrowed;
      return;
    }
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (i < count) at(row, column)[i] = narrowed.at[i];
    }
  }
};

// A Vec4 as loaded. It is widened at its use, since widening it at once would stall on the load.
template <typename T, bool kVectorized>
class RawVec4 {
  static constexpr bool kPaired = kVectorized && sizeof(T) == 2;

 public:
  // The values from `count` on are zeros.
  __device__ __forceinline__ void fetch(const T* from, int count) {
    if constexpr (kVectorized) {
      bits_ = {};
      if (count > 0) bits_ = *reinterpret_cast<const decltype(bits_)*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) bits_.at[i] = load_or_zero(i < count, from + i);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Vec4<Compute<T>> values() const {
    Vec4<Compute<T>> vec;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if constexpr (kPaired) {
        vec.at[i] = widen_from_pair<T>(i < 2 ? bits_.x : bits_.y, i % 2);
      } else {
        vec.at[i] = widen(bits_.at[i]);
      }
    }
    return vec;
  }

 private:
  std::conditional_t<kPaired, uint2, Vec4<T>> bits_;
};

template <bool kVectorized = false, typename T>
__device__ __forceinline__ Vec4<Compute<T>> load_vec4(const T* from, int count) {
  RawVec4<T, kVectorized> vec;
  vec.fetch(from, count);
  return vec.values();
}

}  // namespace encoding_ops::kernels::encoding
