// The fused kernel's small matrices, whose columns are the codewords, as MMA operands.
#pragma once

#include "kernels/core/gpu/fragment.cuh"
#include "kernels/encoding/gpu/fused/plan.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kCodewordFragments = kFusedCodewords / Fragment::kSide;

// An MMA operand is kept, in registers or in shared memory, in one of three compact forms:
//
//   RawFragment<float>       float32 data: split at each use, as TF32 parts take twice the room
//   SplitFragment<BFloat16>  any value that goes with 16-bit data
//   RawFragment<BFloat16>    values that are bfloat16 already
template <typename T, bool kExact = false>
using CompactFragment =
    std::conditional_t<sizeof(T) == 2 && !kExact, SplitFragment<BFloat16>, RawFragment<T>>;

template <typename Compact>
__device__ __forceinline__ auto mma_operand(const Compact& compact) {
  if constexpr (std::is_same_v<Compact, RawFragment<float>>) {
    return SplitFragment<float>::of(compact.values());
  } else {
    return compact;
  }
}

template <typename T, bool kExact>
using MmaOperand = decltype(mma_operand(CompactFragment<T, kExact>{}));

// compact.values(), computed anew at each call. Otherwise the compiler would hoist the values and
// keep them in registers, of which there are too few.
template <typename Compact>
__device__ __forceinline__ Fragment rematerialize(Compact compact) {
  uint32_t words[sizeof(Compact) / sizeof(uint32_t)];
  memcpy(words, &compact, sizeof(words));
#pragma unroll
  for (uint32_t& word : words) asm volatile("" : "+r"(word));
  memcpy(&compact, words, sizeof(words));
  return compact.values();
}

// A matrix of compact fragments in shared memory. If they are split, a row holds its K high parts
// and then its K low parts.
template <typename T, bool kExact = false>
class SharedTable {
  using Part = SplitType<T>;
  using Compact = CompactFragment<T, kExact>;
  static constexpr bool kSplit = std::is_same_v<Compact, SplitFragment<Part>>;

 public:
  __device__ explicit SharedTable(SharedAddress start) : matrix_{start} {}

  template <bool kTransposed = false, Side kSide = Side::kLeft>
  [[nodiscard]] __device__ __forceinline__ Compact load(int row, int column) const {
    if constexpr (kSplit) {
      return {matrix_.template load<kTransposed, kSide>(row, column),
              low_parts().template load<kTransposed, kSide>(row, column)};
    } else {
      return matrix_.template load<kTransposed, kSide>(row, column);
    }
  }

  __device__ __forceinline__ void store(int row, int column, const Compact& fragment) const {
    if constexpr (kSplit) {
      matrix_.store(row, column, fragment.high);
      low_parts().store(row, column, fragment.low);
    } else {
      matrix_.store(row, column, fragment);
    }
  }

  // Stores two adjacent values, and returns what they were rounded to.
  __device__ __forceinline__ float2 store_pair(int row, int column, float2 pair) const {
    if constexpr (std::is_same_v<Part, float>) {
      store_shared(matrix_.address(row, column), pair);
      return pair;
    } else {
      const auto store_part = [&](const auto& matrix, float first, float second) {
        const uint32_t bits = narrow_pair<Part>(first, second);
        store_shared(matrix.address(row, column), bits);
        return float2{widen_from_pair<Part>(bits, 0), widen_from_pair<Part>(bits, 1)};
      };
      const float2 high = store_part(matrix_, pair.x, pair.y);
      const float2 low =
          kSplit ? store_part(low_parts(), pair.x - high.x, pair.y - high.y) : float2{};
      return {high.x + low.x, high.y + low.y};
    }
  }

 private:
  [[nodiscard]] __device__ SharedMatrix<Part, kTablePitch> low_parts() const {
    return {matrix_.address(0, kFusedCodewords)};
  }

  SharedMatrix<Part, kTablePitch> matrix_;
};

// Each warp's partial sums of the projections: (warps, positions, K) floats. The rows are swizzled
// instead of padded, so that an access to four rows has no bank conflict.
template <typename Traits>
struct PartialProjections {
  SharedAddress start;

  [[nodiscard]] __device__ SharedAddress address(int warp, int position, int k) const {
    const int permutation = position % 2 * 16 + position / 2 % 2 * 8;
    return start + (warp * Traits::kPositions + position) * Traits::kRowBytes +
           4 * (k ^ permutation);
  }
};

// A value of a MixedView, as loaded. It is widened at its use, since widening it at once would
// stall on the load.
template <typename T>
class RawValue {
 public:
  __device__ void set(float value) { bits_ = __float_as_uint(value); }
  template <typename Narrow>
  __device__ void set(Narrow value) {
    bits_ = value.bits;
  }

  [[nodiscard]] __device__ float get(bool is_narrow) const {
    if constexpr (sizeof(T) == 2) {
      if (is_narrow) return widen_from_pair<T>(bits_, 0);
    }
    return __uint_as_float(bits_);
  }

 private:
  uint32_t bits_ = 0;
};

}  // namespace encoding_ops::kernels::encoding
