// The batched GEMM of the general kernels. Unlike a library's, it reads 16-bit operands at any
// alignment, centres them as it loads them, and keeps float32's precision on tensor cores (3xTF32).
// float64, and GPUs before sm_80, use FMAs instead.
//
//   block   a 128x64 tile of one matrix of the batch, as 4x2 warps
//   warp    32x32 of the tile
//   thread  two 4x4 micro-tiles of accumulators
//
// Shared memory holds stages of both operands, 16 deep (gemm_operands.cuh). The main loop stores
// the stage that it has in registers, starts loading the next one, and multiplies after a barrier.
//
// An MMA's result does not depend on which outer or depth index a lane supplies, as long as the
// operands and accumulators agree. Lanes therefore take both four at a time, and not in the MMA's
// nominal order, which makes every access to memory a Vec4.
#pragma once

#include "kernels/core/gpu/mma.cuh"
#include "kernels/encoding/gpu/general/gemm_operands.cuh"

namespace encoding_ops::kernels::encoding {

inline constexpr int kGemmRows = 128;
inline constexpr int kGemmColumns = 64;

inline int64_t gemm_tiles(int64_t rows, int64_t columns) {
  return ceil_div(rows, kGemmRows) * ceil_div(columns, kGemmColumns);
}

// One block's tile. A kernel adds products with accumulate(), and then runs its epilogue with
// for_each_vec4().
template <typename Real>
class BlockGemm {
  static constexpr int kWarpSide = 32;
  static constexpr int kMicroTiles = 2;
  // Sized for depth-contiguous operands, which have more rows and so more padding.
  static constexpr int kStageVecs = Stage<Real, kGemmRows + kGemmColumns, Dim::kDepth>::kPaddedVecs;

  // Double buffering saves a barrier, but two stages of doubles would exceed the 48 KB of shared
  // memory that every GPU has.
  static constexpr int kStages = sizeof(Real) == 4 ? 2 : 1;

 public:
  static constexpr int kSharedBytes = kStages * kStageVecs * sizeof(Vec4<Real>);

  __device__ BlockGemm(int64_t rows, int64_t columns, bool portable) : portable_(portable) {
    const auto row_tiles = static_cast<unsigned>(ceil_div(rows, kGemmRows));
    const auto column_tiles = static_cast<unsigned>(ceil_div(columns, kGemmColumns));
    first_column_ = int64_t{blockIdx.x % column_tiles} * kGemmColumns;
    first_row_ = int64_t{blockIdx.x / column_tiles % row_tiles} * kGemmRows;
    batch_ = blockIdx.x / column_tiles / row_tiles;
    rows_ = static_cast<int>(clamp(rows - first_row_, 0, kGemmRows));
    columns_ = static_cast<int>(clamp(columns - first_column_, 0, kGemmColumns));
  }

  [[nodiscard]] __device__ int64_t batch() const { return batch_; }

  // Adds left * right. With kNorms it also adds half the squared norm of each row of `left` to that
  // row of the result.
  template <bool kNorms = false, typename Left, typename Right>
  __device__ __forceinline__ void accumulate(const Left& left, const Right& right, int64_t depth) {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<Real, float>) {
      if (!portable_) {
        return left.is_vectorized(rows_, depth) && right.is_vectorized(columns_, depth)
                   ? main_loop<kNorms, Path::kVectorized>(left, right, depth)
                   : main_loop<kNorms, Path::kUnaligned>(left, right, depth);
      }
    }
#endif
    main_loop<kNorms, Path::kNoTensorCores>(left, right, depth);
  }

  // Calls visit(row, column, count, vec) for this thread's accumulators. A Vec4 starts there and
  // runs along a row, or a column with kAlongColumn. Its first `count` values are in bounds. Those
  // out of bounds are visited too, since a branch would keep the visitor's loads from overlapping.
  template <bool kAlongColumn = false, typename Visit>
  __device__ __forceinline__ void for_each_vec4(const Visit& visit) {
#pragma unroll
    for (int n = 0; n < kMicroTiles * kVecSize; ++n) {
      const int tile = n % kMicroTiles;
      const int outer = n / kMicroTiles;
      const int i = row() + (kAlongColumn ? 0 : outer);
      const int j = column(tile) + (kAlongColumn ? outer : 0);
      const int count =
          kAlongColumn ? (j < columns_ ? rows_ - i : 0) : (i < rows_ ? columns_ - j : 0);
      const auto sum = [&](int m) -> Real& {
        return accumulators_[tile][kAlongColumn ? m : outer][kAlongColumn ? outer : m];
      };
      Vec4<Real> vec{sum(0), sum(1), sum(2), sum(3)};
      visit(first_row_ + i, first_column_ + j, count, vec);
#pragma unroll
      for (int m = 0; m < kVecSize; ++m) sum(m) = vec.at[m];
    }
  }

 private:
  enum class Path : uint8_t { kVectorized, kUnaligned, kNoTensorCores };

  __device__ static int warp_row() { return warp_index() % 4 * kWarpSide; }
  __device__ static int warp_column() { return warp_index() / 4 * kWarpSide; }
  __device__ static int lane_in_quad() { return lane_index() % 4; }
  // The first of the four outer indices that this lane supplies to the MMAs, of either operand.
  // This order gives four adjacent lanes adjacent Vec4s of the result, so that stores coalesce.
  __device__ static int outer_in_warp() {
    return (lane_index() / 8 + lane_index() / 4 % 2 * 4) * kVecSize;
  }
  __device__ static int row() { return warp_row() + outer_in_warp(); }
  __device__ static int column(int tile) {
    return warp_column() + (4 * tile + lane_in_quad()) * kVecSize;
  }

  template <typename Visit>
  __device__ __forceinline__ static void for_each_accumulator(const Visit& visit) {
#pragma unroll
    for (int n = 0; n < kMicroTiles * kVecSize * kVecSize; ++n) visit(n / 16, n / 4 % 4, n % 4);
  }

  template <bool kNorms, Path kPath, typename Left, typename Right>
  __device__ __forceinline__ void main_loop(const Left& left, const Right& right, int64_t depth) {
    extern __shared__ uint4 shared[];
    using LeftLoader = StageLoader<kGemmRows, Left, kPath == Path::kVectorized>;
    using RightLoader = StageLoader<kGemmColumns, Right, kPath == Path::kVectorized>;
    LeftLoader left_loader(left, first_row_, rows_);
    RightLoader right_loader(right, first_column_, columns_);
    const auto fetch = [&] {
      const int clamped_depth = depth < kLookaheadDepth ? static_cast<int>(depth) : kLookaheadDepth;
      left_loader.fetch(clamped_depth);
      right_loader.fetch(clamped_depth);
    };

    Vec4<Real> norms{};  // of this thread's rows, over a quarter of the depth
    fetch();
#pragma unroll 1
    while (depth > 0) {
      const typename LeftLoader::Target a{reinterpret_cast<Vec4<Real>*>(shared) + stage_};
      const typename RightLoader::Target b{a.vecs + LeftLoader::Target::kPaddedVecs};
      stage_ = (kStages - 1) * kStageVecs - stage_;
      if (kStages == 1) __syncthreads();
      left_loader.store(a);
      right_loader.store(b);
      depth -= kStageDepth;
      fetch();
      __syncthreads();
      if (warp_row() >= rows_ || warp_column() >= columns_) continue;
      const auto a_tile = a.micro_tile(row() / kVecSize, lane_in_quad());
      if constexpr (kNorms) add_squares(norms, a_tile);
      if constexpr (kPath == Path::kNoTensorCores) {
        multiply_with_fma(a, b);
      } else {
        multiply_with_mma(
            a_tile, b.micro_tile((warp_column() + outer_in_warp()) / kVecSize, lane_in_quad()));
      }
    }
    if constexpr (kNorms) {
#pragma unroll
      for (Real& norm : norms.at) norm = sum_lanes<1, 4>(norm) / 2;
      for_each_accumulator(
          [&](int tile, int i, int j) { accumulators_[tile][i][j] += norms.at[i]; });
    }
  }

  template <typename Left, typename Right>
  __device__ __forceinline__ void multiply_with_fma(const Left& left, const Right& right) {
#pragma unroll
    for (int tile = 0; tile < kMicroTiles; ++tile) {
      Real partials[kVecSize][kVecSize] = {};  // short sums round less
#pragma unroll 1
      for (int depth = 0; depth < kStageDepth / kVecSize; ++depth) {
        const auto a = left.micro_tile(row() / kVecSize, depth);
        const auto b = right.micro_tile(column(tile) / kVecSize, depth);
#pragma unroll
        for (int n = 0; n < kVecSize * kVecSize * kVecSize; ++n) {
          Real& partial = partials[n / 4 % 4][n % 4];
          partial = fma(a.outer[n / 4 % 4].at[n / 16], b.outer[n % 4].at[n / 16], partial);
        }
      }
#pragma unroll
      for (int n = 0; n < kVecSize * kVecSize; ++n)
        accumulators_[tile][n / 4][n % 4] += partials[n / 4][n % 4];
    }
  }

  // For one MMA, a lane supplies two outer indices of `a` and one of `b`, each at two depths.
  template <typename Left, typename Right>
  __device__ __forceinline__ void multiply_with_mma(const Left& a, const Right& b) {
    const auto bits = [](const auto& tile, int outer, int depth) {
      return __float_as_uint(tile.outer[outer].at[depth]);
    };
    const auto left = [&](int i, int depth) {
      return uint4{bits(a, i, depth), bits(a, i + 1, depth), bits(a, i, depth + 1),
                   bits(a, i + 1, depth + 1)};
    };
    const Operand<float, uint4> lefts[2][2] = {{left(0, 0), left(0, 2)}, {left(2, 0), left(2, 2)}};
#pragma unroll
    for (int j = 0; j < kVecSize; ++j) {
      const Operand<float, uint2> rights[] = {uint2{bits(b, j, 0), bits(b, j, 1)},
                                              uint2{bits(b, j, 2), bits(b, j, 3)}};
#pragma unroll
      for (int i = 0; i < kVecSize; i += 2) {
        float sums[] = {accumulators_[0][i][j], accumulators_[1][i][j], accumulators_[0][i + 1][j],
                        accumulators_[1][i + 1][j]};
        mma_accumulate(sums, lefts[i / 2], rights);
#pragma unroll
        for (int n = 0; n < 4; ++n) accumulators_[n % 2][i + n / 2][j] = sums[n];
      }
    }
  }

  template <typename MicroTile>
  __device__ __forceinline__ static void add_squares(Vec4<Real>& norms, const MicroTile& tile) {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      Real partial = 0;
#pragma unroll
      for (const Real value : tile.outer[i].at) partial = fma(value, value, partial);
      norms.at[i] += partial;
    }
  }

  bool portable_;
  int stage_ = 0;  // where the next stage starts, in Vec4s
  int64_t batch_;
  int64_t first_row_;
  int64_t first_column_;
  int rows_;  // of the tile that lie within the matrix
  int columns_;
  Real accumulators_[kMicroTiles][kVecSize][kVecSize] = {};
};

}  // namespace encoding_ops::kernels::encoding
