// What the three GEMM kernels share: their operands in shared memory, and the product of those.
//
// A block of eight warps computes a tile of 64 rows by 64 or 128 columns. It takes 128 bytes of
// depth in each *step*: it fills both operands, synchronises, and multiplies. There is one stage,
// which leaves most of the on-chip memory to the L1 cache for the corners. The other resident
// blocks multiply while this one waits for its loads.
#pragma once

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
  // Against bank conflicts. A lane loads a pair of floats along the depth.
  static constexpr int kPadding = sizeof(T) == 4 && !kTransposed ? 32 : 16;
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
  __device__ __forceinline__ void copy(Plane<const T> matrix, int length, const RowOf& row_of) const {
    const int vector = threadIdx.x % kVectors;
    matrix.first += vector * kVectorChannels<T>;
#pragma unroll
    for (int i = 0; i < kCopiesPerThread; ++i) {
      const int row = row_of(i);
      const bool exists = row >= 0 && vector * kVectorChannels<T> < length;
      cp_async_zfill(address(line_of(i), vector), matrix.at(row), exists ? kVectorBytes : 0);
    }
  }

  template <Side kSide>
  [[nodiscard]] __device__ __forceinline__ RawFragment<T> load(int index, int depth) const {
    return SharedMatrix<T, kPitch>{start}.template load<kTransposed, kSide>(index, depth);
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
      multiply(left, right, [](const RawFragment<T>& raw) { return raw; }, accumulate_in_place);
    } else if (allows_tf32) {
      multiply(
          left, right, [](const RawFragment<T>& raw) { return split(raw).high; },
          accumulate_in_place);
    } else {
      // Tensor cores truncate when they accumulate, so ordinary additions carry the totals.
      multiply(left, right, split, [](Fragment& sum, const auto& a, const auto& b) {
        Fragment product{};
        mma_fragments(product, a, b);
        sum = sum + product;
      });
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

  __device__ __forceinline__ static SplitFragment<float> split(const RawFragment<T>& raw) {
    return SplitFragment<float>::of(raw.values());
  }
  __device__ __forceinline__ static void accumulate_in_place(Fragment& sum, const RawFragment<T>& a,
                                                             const RawFragment<T>& b) {
    mma_fragments(sum, a, b);
  }

  template <typename Left, typename Right, typename Prepare, typename Accumulate>
  __device__ __forceinline__ void multiply(const Left& rows, const Right& columns,
                                           const Prepare& prepare, const Accumulate& accumulate) {
#pragma unroll
    for (int depth = 0; depth < kStepDepth<T> / kSide; ++depth) {
      decltype(prepare(RawFragment<T>{})) a[kDown];
#pragma unroll
      for (int i = 0; i < kDown; ++i)
        a[i] = prepare(rows.template load<Side::kLeft>(top() + i, depth));
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const auto b = prepare(columns.template load<Side::kRight>(left() + j, depth));
#pragma unroll
        for (int i = 0; i < kDown; ++i) accumulate(sums_[i][j], a[i], b);
      }
    }
  }

  Fragment sums_[kDown][kAcross] = {};
};

}  // namespace encoding_ops::kernels::deformable
