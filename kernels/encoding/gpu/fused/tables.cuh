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

// Transposes an 8x8 matrix of 16-bit values, of which each lane holds a pair. The asm is volatile
// so that it is not hoisted out of the main loop, where the result would occupy registers.
__device__ __forceinline__ uint32_t movmatrix(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

// Transposes a fragment across the warp's registers. Floats go as their two 16-bit halves.
template <typename T>
__device__ __forceinline__ RawFragment<T> transposed(const RawFragment<T>& fragment) {
  constexpr unsigned kLowHalves = 0x5410;
  constexpr unsigned kHighHalves = 0x7632;
  RawFragment<T> result;
#pragma unroll
  for (int quadrant = 0; quadrant < 4; ++quadrant) {
    const int mirrored = quadrant % 2 * 2 + quadrant / 2;
    if constexpr (sizeof(T) == 2) {
      result.words[mirrored] = movmatrix(fragment.words[quadrant]);
    } else {
      const uint32_t first = fragment.words[2 * quadrant];
      const uint32_t second = fragment.words[2 * quadrant + 1];
      const uint32_t low = movmatrix(__byte_perm(first, second, kLowHalves));
      const uint32_t high = movmatrix(__byte_perm(first, second, kHighHalves));
      result.words[2 * mirrored] = __byte_perm(low, high, kLowHalves);
      result.words[2 * mirrored + 1] = __byte_perm(low, high, kHighHalves);
    }
  }
  return result;
}

template <typename Part>
__device__ __forceinline__ SplitFragment<Part> transposed(const SplitFragment<Part>& fragment) {
  return {transposed(fragment.high), transposed(fragment.low)};
}

// Compact fragments for which the registers have no room. Each thread reads back only what it has
// stored, as coalesced vectors. The addresses are generic, so this may be shared or global memory.
template <typename Compact>
class Stash {
  static constexpr int kVectors = sizeof(Compact) / sizeof(uint4);

 public:
  __device__ explicit Stash(void* start) : first_(static_cast<uint4*>(start) + threadIdx.x) {}

  __device__ __forceinline__ void store(int index, const Compact& fragment) const {
    uint4 vectors[kVectors];
    memcpy(vectors, &fragment, sizeof(vectors));
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      asm volatile("st.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address(index, n)), "r"(vectors[n].x),
                   "r"(vectors[n].y), "r"(vectors[n].z), "r"(vectors[n].w));
    }
  }

  [[nodiscard]] __device__ __forceinline__ Compact load(int index) const {
    uint4 vectors[kVectors];
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      asm volatile("ld.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(vectors[n].x), "=r"(vectors[n].y), "=r"(vectors[n].z), "=r"(vectors[n].w)
                   : "l"(address(index, n)));
    }
    Compact fragment;
    memcpy(&fragment, vectors, sizeof(vectors));
    return fragment;
  }

 private:
  __device__ uint4* address(int index, int vector) const {
    return first_ + (index * kVectors + vector) * kFusedThreads;
  }

  uint4* first_;
};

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

}  // namespace encoding_ops::kernels::encoding
