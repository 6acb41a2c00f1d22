// The general kernels move their matrices in *quads*: four adjacent values of a row.
#pragma once

#include <type_traits>

#include "kernels/core/dtypes.h"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/integer.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kQuad = 4;

template <typename Value>
struct alignas(sizeof(Value) == 2 ? 8 : 16) Quad {
  Value at[kQuad];
};

// A matrix in global memory.
template <typename Stored>
struct Rows {
  using Value = std::remove_const_t<Stored>;

  Stored* data;
  int64_t pitch;
  bool whole_quads;  // each is aligned, and none straddles the end of a row

  __device__ Rows(Stored* start, int64_t row_pitch, int64_t columns)
      : data(start),
        pitch(row_pitch),
        whole_quads(is_aligned(start, alignof(Quad<Value>)) && (row_pitch | columns) % kQuad == 0) {
  }

  [[nodiscard]] __device__ Stored* at(int64_t row, int64_t column) const {
    return data + row * pitch + column;
  }

  // Of the quad's values, the first `count` lie within the matrix.
  __device__ __forceinline__ void store(int64_t row, int64_t column, int count,
                                        const Quad<Compute<Value>>& quad) const {
    Quad<Value> narrowed;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) narrowed.at[i] = narrow<Value>(quad.at[i]);
    if (whole_quads) {
      if (count > 0) *reinterpret_cast<Quad<Value>*>(at(row, column)) = narrowed;
      return;
    }
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (i < count) at(row, column)[i] = narrowed.at[i];
    }
  }
};

// A quad as it came from memory, in one access or in four. Widening it at once would wait for them.
template <typename T, bool kWhole>
class FetchedQuad {
  static constexpr bool kPaired = kWhole && sizeof(T) == 2;

 public:
  // The values from `count` on are zeros.
  __device__ __forceinline__ void fetch(const T* from, int count) {
    if constexpr (kWhole) {
      bits_ = {};
      if (count > 0) bits_ = *reinterpret_cast<const decltype(bits_)*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) bits_.at[i] = load_or_zero(i < count, from + i);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Quad<Compute<T>> values() const {
    Quad<Compute<T>> quad;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if constexpr (kPaired) {
        quad.at[i] = widen_from_pair<T>(i < 2 ? bits_.x : bits_.y, i % 2);
      } else {
        quad.at[i] = widen(bits_.at[i]);
      }
    }
    return quad;
  }

 private:
  std::conditional_t<kPaired, uint2, Quad<T>> bits_;
};

template <bool kWhole = false, typename T>
__device__ __forceinline__ Quad<Compute<T>> load_quad(const T* from, int count) {
  FetchedQuad<T, kWhole> quad;
  quad.fetch(from, count);
  return quad.values();
}

}  // namespace encoding_ops::kernels::encoding
