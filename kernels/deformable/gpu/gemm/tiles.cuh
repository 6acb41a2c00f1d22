// What the three GEMM kernels share: their operands in shared memory, and the product of those.
//
// A block of eight warps computes a tile of 64 rows by 64 or 128 columns. It takes 128 bytes of
// depth in each *step*: it fills both operands, synchronises, and multiplies. There is one stage,
// which leaves most of the on-chip memory to the L1 cache for the corners. The other resident
// blocks multiply while this one waits for its loads.
#pragma once

#include "kernels/core/aligned_array.h"
#include "kernels/core/gpu/fragment.cuh"
#include "kernels/deformable/gpu/corners.cuh"

namespace encoding_ops::kernels::deformable {

inline constexpr int kGemmThreads = 256;
inline constexpr int kTileRows = 64;
template <typename T>
inline constexpr int kStepDepth = 128 / sizeof(T);

// Which of an operand's two dimensions is contiguous.
enum class Inner : uint8_t { kDepth, kSize };

// `kSize` rows or columns of the product, by one step of depth.
template <typename T, int kSize, Inner kInner>
struct OperandTile {
  static constexpr bool kTransposed = kInner == Inner::kSize;
  // The tile as it lies in memory.
  static constexpr int kLines = kTransposed ? kStepDepth<T> : kSize;
  static constexpr int kVectors = (kTransposed ? kSize : kStepDepth<T>) / kVectorChannels<T>;
  static constexpr int kPadding = sizeof(T) == 4 && kTransposed ? 32 : 16;  // for the banks
  static constexpr int kPitch = kVectors * kVectorBytes + kPadding;
  static constexpr int kBytes = kLines * kPitch;
  static constexpr int kCopiesPerThread = kLines * kVectors / kGemmThreads;

  SharedAddress start;

  [[nodiscard]] __device__ SharedAddress address(int line, int vector) const {
    return start + line * kPitch + vector * kVectorBytes;
  }

  // The line of one of this thread's copies.
  __device__ static int line_of(int copy) {
    return static_cast<int>(copy * (kGemmThreads / kVectors) + threadIdx.x / kVectors);
  }

  // Starts to copy the tile from a matrix that has `length` more elements in each row. row_of(copy)
  // gives that line's row. The rest, and a row of -1, become zeros.
  template <typename RowOf>
  __device__ __forceinline__ void copy(Plane<const T> matrix, int length,
                                       const RowOf& row_of) const {
    const int vector = threadIdx.x % kVectors;
    matrix.first += vector * kVectorChannels<T>;
#pragma unroll
    for (int i = 0; i < kCopiesPerThread; ++i) {
      const int row = row_of(i);
      const bool exists = row >= 0 && vector * kVectorChannels<T> < length;
      cp_async_zfill(address(line_of(i), vector), matrix.at(row), exists ? kVectorBytes : 0);
    }
  }

  // One MMA's depth, which is 32 bytes, of 16 rows or columns. The words are in the order of one A
  // operand, or of two B operands.
  template <Side kSide>
  [[nodiscard]] __device__ __forceinline__ uint4 load(int index, int depth) const {
    constexpr bool kIsLeft = kSide == Side::kLeft;
    uint32_t words[4];
    if constexpr (sizeof(T) == 4 && kTransposed) {
      const SharedAddress first =
          start + lane_index() % 4 * kPitch + (index * Fragment::kSide + lane_index() / 4) * 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int across = kIsLeft ? i % 2 : i / 2;
        const int deeper = kIsLeft ? i / 2 : i % 2;
        words[i] = load_shared<uint32_t>(first + (2 * depth + deeper) * 4 * kPitch + across * 32);
      }
    } else {
      const int across = 2 * index + (kIsLeft ? lane_index() / 8 % 2 : lane_index() / 16);
      const int deeper = kIsLeft ? lane_index() / 16 : lane_index() / 8 % 2;
      ldmatrix_x4<kTransposed>(
          words, kTransposed ? address(8 * deeper + lane_index() % 8, across) + 16 * depth * kPitch
                             : address(8 * across + lane_index() % 8, deeper) + 32 * depth);
    }
    return {words[0], words[1], words[2], words[3]};
  }
};

// Ends the filling of a step's operands.
__device__ __forceinline__ void wait_for_operands() {
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
}

// The block's tile of the product. A warp has 32 columns of 16 or 32 rows.
template <typename T, int kColumns>
class TileProduct {
  static constexpr int kSide = Fragment::kSide;
  static constexpr int kAcross = 2;
  static constexpr int kWarpsAcross = kColumns / (kAcross * kSide);
  static constexpr int kDown = kTileRows / kSide * kWarpsAcross / (kGemmThreads / kWarpSize);

 public:
  // Adds one step. On return the operands may be overwritten.
  template <typename Left, typename Right>
  __device__ __forceinline__ void add(const Left& left, const Right& right, bool allows_tf32) {
    if constexpr (sizeof(T) == 2) {
      for_each_depth(left, right,
                     [&](const Operands& given) { multiply(sums_, given.a, given.b); });
    } else if (allows_tf32) {
      for_each_depth(left, right, [&](const Operands& given) {
        multiply(sums_, each(given.a, rounded), each(given.b, rounded));
      });
    } else {
      add_3xtf32(left, right);
    }
    __syncthreads();
  }

  // Calls for_row(row) for each of this thread's rows. That returns the function which then gets
  // (column, value) for each of the thread's columns.
  template <typename ForRow>
  __device__ __forceinline__ void for_each(const ForRow& for_row) const {
#pragma unroll
    for (int down = 0; down < 2 * kDown; ++down) {
      const auto use = for_row((top() + down / 2) * kSide + Fragment::row(down % 2 * 2));
#pragma unroll
      for (int across = 0; across < 4 * kAcross; ++across) {
        const int i = across / 2 % 2 * 4 + down % 2 * 2 + across % 2;
        use((left() + across / 4) * kSide + Fragment::column(i), sums_[down / 2][across / 4].at[i]);
      }
    }
  }

  template <int kPitch>
  __device__ __forceinline__ void store(const SharedMatrix<float, kPitch>& matrix) const {
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      matrix.store(top() + i / kAcross, left() + i % kAcross,
                   RawFragment<float>::of(sums_[i / kAcross][i % kAcross]));
    }
  }

 private:
  // The warp's first fragment.
  __device__ static int top() { return warp_index() / kWarpsAcross * kDown; }
  __device__ static int left() { return warp_index() % kWarpsAcross * kAcross; }

  using Sums = Fragment[kDown][kAcross];
  template <int kCount>
  using Words = AlignedArray<uint4, kCount>;
  struct Operands {
    Words<kDown> a;
    Words<kAcross> b;
  };

  template <typename Left, typename Right, typename Use>
  __device__ __forceinline__ static void for_each_depth(const Left& rows, const Right& columns,
                                                        const Use& use) {
#pragma unroll
    for (int depth = 0; depth < kStepDepth<T> * sizeof(T) / 32; ++depth) {
      Operands operands;
#pragma unroll
      for (int i = 0; i < kDown; ++i)
        operands.a.at[i] = rows.template load<Side::kLeft>(top() + i, depth);
#pragma unroll
      for (int i = 0; i < kAcross; ++i)
        operands.b.at[i] = columns.template load<Side::kRight>(left() + i, depth);
      use(operands);
    }
  }

  // No two of these MMAs depend on each other, which hides their latency.
  __device__ __forceinline__ static void multiply(Sums& sums, const Words<kDown>& a,
                                                  const Words<kAcross>& b) {
#pragma unroll
    for (int n = 0; n < 2 * kAcross * kDown; ++n) {
      const uint4 pair = b.at[n / 2 % kAcross];
      const uint2 half = n % 2 == 0 ? uint2{pair.x, pair.y} : uint2{pair.z, pair.w};
      float* const sum = sums[n / 2 / kAcross][n / 2 % kAcross].at + n % 2 * 4;
      if constexpr (sizeof(T) == 2) {
        mma_16_bit<T>(sum, a.at[n / 2 / kAcross], half);
      } else {
        mma_tf32(sum, a.at[n / 2 / kAcross], half);
      }
    }
  }

  template <int kCount, typename Change, typename... Others>
  __device__ __forceinline__ static Words<kCount> each(const Words<kCount>& words,
                                                       const Change& change,
                                                       const Others&... others) {
    Words<kCount> result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      result.at[i] = {
          change(words.at[i].x, others.at[i].x...), change(words.at[i].y, others.at[i].y...),
          change(words.at[i].z, others.at[i].z...), change(words.at[i].w, others.at[i].w...)};
    }
    return result;
  }

  __device__ __forceinline__ static uint32_t rounded(uint32_t bits) {
    return round_to_tf32(__uint_as_float(bits));
  }

  // The left operand is rounded to its high part, and the right one is left to be truncated, which
  // saves an instruction. Tensor cores also truncate when they accumulate, so each step starts from
  // zero, and ordinary additions carry the totals.
  template <typename Left, typename Right>
  __device__ __forceinline__ void add_3xtf32(const Left& left, const Right& right) {
    const auto difference = [](uint32_t whole, uint32_t part) {
      return __float_as_uint(__uint_as_float(whole) - __uint_as_float(part));
    };
    Sums products = {};
    for_each_depth(left, right, [&](const Operands& given) {
      const Words<kDown> high = each(given.a, rounded);
      multiply(products, high, given.b);
      multiply(products, each(given.a, difference, high), given.b);
      multiply(products, high, each(given.b, [](uint32_t bits) { return tf32_low_part(bits); }));
    });
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      Fragment& sum = sums_[i / kAcross][i % kAcross];
      sum = sum + products[i / kAcross][i % kAcross];
    }
  }

  Sums sums_ = {};
};

}  // namespace encoding_ops::kernels::deformable
