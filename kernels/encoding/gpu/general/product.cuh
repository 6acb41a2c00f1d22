// A batched matrix product for the general kernels. Unlike a library's, it reads 16-bit operands
// at any alignment, centres them on the way and keeps float32's precision on tensor cores.
#pragma once

#include "kernels/core/gpu/mma.cuh"
#include "kernels/encoding/gpu/general/factors.cuh"

namespace encoding_ops::kernels::encoding {

inline constexpr int kProductRows = 128;
inline constexpr int kProductColumns = 64;

inline int64_t product_tiles(int64_t rows, int64_t columns) {
  return ceil_div(rows, kProductRows) * ceil_div(columns, kProductColumns);
}

// One block's tile of one product of the batch. A warp has 32x32 results, and each of its threads
// two blocks of 4x4. Tensor cores do not mind the order of lines or of steps, so both are dealt
// out in fours, and every access to memory is a quad.
template <typename Real>
class Product {
  static constexpr int kWarpSide = 32;
  static constexpr int kBlocks = 2;
  // The orientation with more rows has more padding.
  static constexpr int kStageQuads =
      Stage<Real, kProductRows + kProductColumns, Along::kSteps>::kPaddedQuads;

  // One stage is filled while the other is multiplied, if two fit any GPU's shared memory.
  static constexpr int kStages = sizeof(Real) == 4 ? 2 : 1;

 public:
  static constexpr int kSharedBytes = kStages * kStageQuads * sizeof(Quad<Real>);

  __device__ Product(int64_t rows, int64_t columns, bool portable) : portable_(portable) {
    const auto row_tiles = static_cast<unsigned>(ceil_div(rows, kProductRows));
    const auto column_tiles = static_cast<unsigned>(ceil_div(columns, kProductColumns));
    first_column_ = int64_t{blockIdx.x % column_tiles} * kProductColumns;
    first_row_ = int64_t{blockIdx.x / column_tiles % row_tiles} * kProductRows;
    batch_ = blockIdx.x / column_tiles / row_tiles;
    rows_ = static_cast<int>(clamp(rows - first_row_, 0, kProductRows));
    columns_ = static_cast<int>(clamp(columns - first_column_, 0, kProductColumns));
  }

  [[nodiscard]] __device__ int64_t batch() const { return batch_; }

  // With kNorms, it also adds half of each left line's squared norm to that line's row.
  template <bool kNorms = false, typename Left, typename Right>
  __device__ __forceinline__ void add(const Left& left, const Right& right, int64_t steps) {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<Real, float>) {
      if (!portable_) {
        return left.has_whole_quads(rows_, steps) && right.has_whole_quads(columns_, steps)
                   ? add_stages<kNorms, Path::kWholeQuads>(left, right, steps)
                   : add_stages<kNorms, Path::kAnyQuads>(left, right, steps);
      }
    }
#endif
    add_stages<kNorms, Path::kNoTensorCores>(left, right, steps);
  }

  // Calls visit(row, column, count, quad) for this thread's results. A quad starts there and runs
  // along a row, or with kDown along a column. Its first `count` values lie within the matrix.
  // Those outside are visited too, since a branch would keep their loads from overlapping.
  template <bool kDown = false, typename Visit>
  __device__ __forceinline__ void for_each_quad(const Visit& visit) {
#pragma unroll
    for (int n = 0; n < kBlocks * kQuad; ++n) {
      const int block = n % kBlocks;
      const int line = n / kBlocks;
      const int i = row() + (kDown ? 0 : line);
      const int j = column(block) + (kDown ? line : 0);
      const int count = kDown ? (j < columns_ ? rows_ - i : 0) : (i < rows_ ? columns_ - j : 0);
      const auto sum = [&](int m) -> Real& {
        return sums_[block][kDown ? m : line][kDown ? line : m];
      };
      Quad<Real> quad{sum(0), sum(1), sum(2), sum(3)};
      visit(first_row_ + i, first_column_ + j, count, quad);
#pragma unroll
      for (int m = 0; m < kQuad; ++m) sum(m) = quad.at[m];
    }
  }

 private:
  enum class Path : uint8_t { kWholeQuads, kAnyQuads, kNoTensorCores };

  __device__ static int warp_row() { return warp_index() % 4 * kWarpSide; }
  __device__ static int warp_column() { return warp_index() / 4 * kWarpSide; }
  __device__ static int quarter() { return lane_index() % 4; }
  // The first of the lines that this lane brings to the tensor cores, from either factor. This
  // order leaves four adjacent lanes with adjacent quads of the results.
  __device__ static int line() { return (lane_index() / 8 + lane_index() / 4 % 2 * 4) * kQuad; }
  __device__ static int row() { return warp_row() + line(); }
  __device__ static int column(int block) {
    return warp_column() + (4 * block + quarter()) * kQuad;
  }

  template <typename Visit>
  __device__ __forceinline__ static void for_each_sum(const Visit& visit) {
#pragma unroll
    for (int n = 0; n < kBlocks * kQuad * kQuad; ++n) visit(n / 16, n / 4 % 4, n % 4);
  }

  template <bool kNorms, Path kPath, typename Left, typename Right>
  __device__ __forceinline__ void add_stages(const Left& left, const Right& right, int64_t steps) {
    extern __shared__ uint4 shared[];
    using Lefts = Stager<kProductRows, Left, kPath == Path::kWholeQuads>;
    using Rights = Stager<kProductColumns, Right, kPath == Path::kWholeQuads>;
    Lefts lefts(left, first_row_, rows_);
    Rights rights(right, first_column_, columns_);
    const auto fetch = [&] {
      const int near = steps < kFarSteps ? static_cast<int>(steps) : kFarSteps;
      lefts.fetch(near);
      rights.fetch(near);
    };

    Quad<Real> norms{};  // of this thread's rows, over a quarter of the steps
    fetch();
#pragma unroll 1
    while (steps > 0) {
      const typename Lefts::Target a{reinterpret_cast<Quad<Real>*>(shared) + stage_};
      const typename Rights::Target b{a.quads + Lefts::Target::kPaddedQuads};
      stage_ = (kStages - 1) * kStageQuads - stage_;
      if (kStages == 1) __syncthreads();
      lefts.store(a);
      rights.store(b);
      steps -= kStageSteps;
      fetch();
      __syncthreads();
      if (warp_row() >= rows_ || warp_column() >= columns_) continue;
      const auto mine = a.block(row() / kQuad, quarter());
      if constexpr (kNorms) add_squares(norms, mine);
      if constexpr (kPath == Path::kNoTensorCores) {
        multiply(a, b);
      } else {
        multiply_on_tensor_cores(mine, b.block((warp_column() + line()) / kQuad, quarter()));
      }
    }
    if constexpr (kNorms) {
#pragma unroll
      for (Real& norm : norms.at) norm = sum_lanes<1, 4>(norm) / 2;
      for_each_sum([&](int block, int i, int j) { sums_[block][i][j] += norms.at[i]; });
    }
  }

  template <typename Left, typename Right>
  __device__ __forceinline__ void multiply(const Left& left, const Right& right) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      Real pieces[kQuad][kQuad] = {};  // short sums round less
#pragma unroll 1
      for (int steps = 0; steps < kStageSteps / kQuad; ++steps) {
        const auto a = left.block(row() / kQuad, steps);
        const auto b = right.block(column(block) / kQuad, steps);
#pragma unroll
        for (int n = 0; n < kQuad * kQuad * kQuad; ++n) {
          Real& piece = pieces[n / 4 % 4][n % 4];
          piece = fma(a.lines[n / 4 % 4].at[n / 16], b.lines[n % 4].at[n / 16], piece);
        }
      }
#pragma unroll
      for (int n = 0; n < kQuad * kQuad; ++n) sums_[block][n / 4][n % 4] += pieces[n / 4][n % 4];
    }
  }

  // One instruction takes two lines of `a`, one of `b`, and two steps.
  template <typename Left, typename Right>
  __device__ __forceinline__ void multiply_on_tensor_cores(const Left& a, const Right& b) {
    const auto bits = [](const auto& block, int line, int step) {
      return __float_as_uint(block.lines[line].at[step]);
    };
    const auto left = [&](int i, int step) {
      return uint4{bits(a, i, step), bits(a, i + 1, step), bits(a, i, step + 1),
                   bits(a, i + 1, step + 1)};
    };
    const Operand<float, uint4> lefts[2][2] = {{left(0, 0), left(0, 2)}, {left(2, 0), left(2, 2)}};
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      const Operand<float, uint2> rights[] = {uint2{bits(b, j, 0), bits(b, j, 1)},
                                              uint2{bits(b, j, 2), bits(b, j, 3)}};
#pragma unroll
      for (int i = 0; i < kQuad; i += 2) {
        float sums[] = {sums_[0][i][j], sums_[1][i][j], sums_[0][i + 1][j], sums_[1][i + 1][j]};
        mma_accumulate(sums, lefts[i / 2], rights);
#pragma unroll
        for (int n = 0; n < 4; ++n) sums_[n % 2][i + n / 2][j] = sums[n];
      }
    }
  }

  template <typename Block>
  __device__ __forceinline__ static void add_squares(Quad<Real>& norms, const Block& block) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      Real piece = 0;
#pragma unroll
      for (const Real value : block.lines[i].at) piece = fma(value, value, piece);
      norms.at[i] += piece;
    }
  }

  bool portable_;
  int stage_ = 0;  // where the next one starts, in quads
  int64_t batch_;
  int64_t first_row_;
  int64_t first_column_;
  int rows_;  // of the tile that lie within the matrix
  int columns_;
  Real sums_[kBlocks][kQuad][kQuad] = {};
};

}  // namespace encoding_ops::kernels::encoding
