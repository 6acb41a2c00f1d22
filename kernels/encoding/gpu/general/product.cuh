// A batched matrix product for the general kernels. Unlike a library's, it reads 16-bit operands
// with any strides, centres them on the way and keeps float32's precision on tensor cores.
#pragma once

#include "kernels/core/gpu/square.cuh"
#include "kernels/core/integer.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kProductThreads = 256;
inline constexpr int kProductRows = 128;
inline constexpr int kProductColumns = 64;
inline constexpr int kProductDepth = Square::kSide;

inline int64_t product_tiles(int64_t rows, int64_t columns) {
  return ceil_div(rows, kProductRows) * ceil_div(columns, kProductColumns);
}

// A *line* is a row of the left factor or a column of the right one. The sum runs along it.
template <typename Stored>
struct Lines {
  const Stored* data;
  int64_t line_stride;
  int64_t step_stride;
};

// Lines of x, minus those of a centre. Without kCentred there is none.
template <typename Stored, bool kCentred = false>
struct Factor {
  Lines<Stored> values;
  Lines<Compute<Stored>> centre{};
};

// Moves kProductDepth steps of kLines lines at a time through registers into shared memory.
template <int kLines, typename Stored, bool kCentred>
class Stager {
  using Real = Compute<Stored>;
  static constexpr int kItems = kLines * kProductDepth / kProductThreads;

 public:
  // Adjacent threads take whatever is adjacent in memory.
  __device__ Stager(const Factor<Stored, kCentred>& factor, int64_t first_line, int lines)
      : lines_(lines), lines_inner_(factor.values.line_stride < factor.values.step_stride) {
    line_ = lines_inner_ ? threadIdx.x % kLines : threadIdx.x / kProductDepth;
    step_ = lines_inner_ ? threadIdx.x / kLines : threadIdx.x % kProductDepth;
    values_ = reader(factor.values, first_line);
    centre_ = reader(factor.centre, first_line);
  }

  __device__ __forceinline__ void fetch(int64_t steps_left) {
    steps_ = static_cast<int>(clamp(steps_left, 0, kProductDepth));
    read(values_, fetched_);
  }

  // The centre is in the L1 cache, and not worth registers while the others are being fetched.
  template <typename Tile>
  __device__ __forceinline__ void store(const Tile& tile) {
    Real centres[kItems] = {};
    if constexpr (kCentred) read(centre_, centres);
    SharedAddress to = tile.address(step_, line_);
    const int stride = tile.address(step(1), line(1)) - to;
#pragma unroll
    for (int n = 0; n < kItems; ++n, to += stride)
      store_shared(to, widen(fetched_[n]) - centres[n]);
  }

 private:
  template <typename Value>
  struct Reader {
    const Value* at;
    int64_t item_stride;
    int64_t stage_stride;
  };

  template <typename Value>
  __device__ __forceinline__ void read(Reader<Value>& reader, Value (&items)[kItems]) const {
    const Value* at = reader.at;
#pragma unroll
    for (int n = 0; n < kItems; ++n, at += reader.item_stride) {
      items[n] = line(n) < lines_ && step(n) < steps_ ? *at : Value{};
    }
    reader.at += reader.stage_stride;
  }

  __device__ int line(int n) const {
    return line_ + n * (lines_inner_ ? 0 : kProductThreads / kProductDepth);
  }
  __device__ int step(int n) const {
    return step_ + n * (lines_inner_ ? kProductThreads / kLines : 0);
  }

  template <typename Value>
  __device__ Reader<Value> reader(const Lines<Value>& lines, int64_t first_line) const {
    return {lines.data + (first_line + line_) * lines.line_stride + step_ * lines.step_stride,
            (line(1) - line_) * lines.line_stride + (step(1) - step_) * lines.step_stride,
            kProductDepth * lines.step_stride};
  }

  int lines_;
  int steps_ = 0;  // that were fetched
  bool lines_inner_;
  int line_;
  int step_;
  Reader<Stored> values_;
  Reader<Real> centre_;
  Stored fetched_[kItems];
};

// One block's tile of one product of the batch. A warp has 2x2 squares of it.
template <typename Real>
class Product {
  // Both are (steps, lines). The padding spreads a square's loads over all banks.
  using LeftTile = SharedMatrix<Real, (kProductRows + 4) * sizeof(Real)>;
  using RightTile = SharedMatrix<Real, (kProductColumns + 4) * sizeof(Real)>;
  static constexpr int kWarpSide = 2 * Square::kSide;

 public:
  static constexpr int kSharedBytes =
      kProductDepth * (kProductRows + kProductColumns + 8) * sizeof(Real);

  __device__ Product(int64_t rows, int64_t columns, bool portable) : portable_(portable) {
    extern __shared__ uint4 shared[];
    left_.start = shared_address(shared);
    right_.start = left_.address(kProductDepth, 0);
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
  template <bool kNorms = false, typename Left, bool kCentred>
  __device__ __forceinline__ void add(const Factor<Left, kCentred>& left, const Factor<Real>& right,
                                      int64_t steps) {
    Stager<kProductRows, Left, kCentred> lefts(left, first_row_, rows_);
    Stager<kProductColumns, Real, false> rights(right, first_column_, columns_);
    Real norms[4] = {};  // of this thread's rows, over a quarter of the steps
    lefts.fetch(steps);
    rights.fetch(steps);
    while (steps > 0) {
      __syncthreads();
      lefts.store(left_);
      rights.store(right_);
      __syncthreads();
      steps -= kProductDepth;
      lefts.fetch(steps);
      rights.fetch(steps);
      if (warp_row() >= rows_ || warp_column() >= columns_) continue;
      multiply();
      if constexpr (kNorms) add_squares(norms);
    }
    if constexpr (kNorms) {
#pragma unroll
      for (Real& norm : norms) norm = sum_lanes<1, 4>(norm) / 2;
      for_each_output([&](int r, int c, int j) { sums_[r][c][j] += norms[2 * r + j / 2 % 2]; });
    }
  }

  // Calls store(row, column, finish(row, column, sum)) for this thread's outputs. All of finish()'s
  // loads come first, since a store would keep them from overlapping.
  template <typename Finish, typename Store>
  __device__ __forceinline__ void write(const Finish& finish, const Store& store) {
    const auto within_matrix = [&](const auto& visit) {
      for_each_output([&](int r, int c, int j) {
        if (row(r, j) < rows_ && column(c, j) < columns_) {
          visit(first_row_ + row(r, j), first_column_ + column(c, j), sums_[r][c][j]);
        }
      });
    };
    within_matrix([&](int64_t row, int64_t column, Real& sum) { sum = finish(row, column, sum); });
    within_matrix(store);
  }

 private:
  __device__ static int warp_row() { return warp_index() % 4 * kWarpSide; }
  __device__ static int warp_column() { return warp_index() / 4 * kWarpSide; }
  __device__ static int row(int r, int j) {
    return warp_row() + r * Square::kSide + Square::row(j);
  }
  __device__ static int column(int c, int j) {
    return warp_column() + c * Square::kSide + Square::column(j);
  }

  template <typename Visit>
  __device__ __forceinline__ static void for_each_output(const Visit& visit) {
#pragma unroll
    for (int n = 0; n < 4 * Square::kValues; ++n) visit(n / 16, n / 8 % 2, n % 8);
  }

  // Each stage is summed on its own, since short sums round less.
  __device__ __forceinline__ void multiply() {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<Real, float>) {
      if (!portable_) return multiply_on_tensor_cores();
    }
#endif
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Real pieces[2][Square::kValues] = {};
#pragma unroll 1
      for (int step = 0; step < kProductDepth; ++step) {
        const Real lefts[] = {load_shared<Real>(left_.address(step, row(r, 0))),
                              load_shared<Real>(left_.address(step, row(r, 2)))};
#pragma unroll
        for (int n = 0; n < 8; ++n) {
          const int j = n % 2 + n / 2 % 2 * 4;
          const auto right = load_shared<Real>(right_.address(step, column(n / 4, j)));
          pieces[n / 4][j] = fma(lefts[0], right, pieces[n / 4][j]);
          pieces[n / 4][j + 2] = fma(lefts[1], right, pieces[n / 4][j + 2]);
        }
      }
#pragma unroll
      for (int n = 0; n < 2 * Square::kValues; ++n) sums_[r][n / 8][n % 8] += pieces[n / 8][n % 8];
    }
  }

  __device__ __forceinline__ void multiply_on_tensor_cores() {
    const auto split = [](const auto& tile, int line) {
      return SplitSquare<float>::of(tile.template load<true>(line / Square::kSide, 0).values());
    };
    const SplitSquare<float> rights[] = {split(right_, warp_column()),
                                         split(right_, warp_column() + Square::kSide)};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const SplitSquare<float> left = split(left_, warp_row() + r * Square::kSide);
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        Square piece{};
        add_product(piece, left, rights[c]);
#pragma unroll
        for (int j = 0; j < Square::kValues; ++j) sums_[r][c][j] += piece.at[j];
      }
    }
  }

  __device__ __forceinline__ void add_squares(Real (&norms)[4]) const {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      Real piece = 0;
#pragma unroll
      for (const int j : {0, 1, 4, 5}) {
        const auto value =
            load_shared<Real>(left_.address(Square::column(j), row(n / 2, n % 2 * 2)));
        piece = fma(value, value, piece);
      }
      norms[n] += piece;
    }
  }

  bool portable_;
  LeftTile left_;
  RightTile right_;
  int64_t batch_;
  int64_t first_row_;
  int64_t first_column_;
  int rows_;  // of the tile that lie within the matrix
  int columns_;
  Real sums_[2][2][Square::kValues] = {};
};

}  // namespace encoding_ops::kernels::encoding
