// One warp's work in the fused kernel: projecting, pooling and spreading over its slice of the
// features, on tensor cores. With offset = centre - c, a residual is (x - centre) + offset.
#pragma once

#include "kernels/encoding/gpu/fused/weighing.cuh"

namespace encoding_ops::kernels::encoding {

// A vector of floats in shared memory, repeated to fill the index-th square along it.
template <bool kAlongRows>
__device__ __forceinline__ Fragment repeated(SharedAddress vector, int index) {
  vector += 4 * Fragment::kSide * index;
  if constexpr (kAlongRows) {
    const float values[] = {load_shared<float>(vector + 4 * Fragment::row(0)),
                            load_shared<float>(vector + 4 * Fragment::row(2))};
    return Fragment::generate([&](int i) { return values[i / 2 % 2]; });
  } else {
    const float2 pairs[] = {load_shared<float2>(vector + 4 * Fragment::column(0)),
                            load_shared<float2>(vector + 4 * Fragment::column(4))};
    return Fragment::generate([&](int i) { return i % 2 == 0 ? pairs[i / 4].x : pairs[i / 4].y; });
  }
}

// Squares are numbered by d along the features, k along the codewords and i along the positions.
template <typename Shape>
class Slice {
  using T = Shape::Element;
  using Part = SplitType<T>;
  using Form = Compact<T, Shape::kExact>;
  using Weights = Operand<T, Shape::kExactWeights>;
  static constexpr bool kBackward = is_backward(Shape::kTask);
  static constexpr bool kHasGradient = Steps::of(Shape::kTask).has_gradient;
  static constexpr bool kHasWeights = Steps::of(Shape::kTask).has_weights;
  static constexpr bool kPlanar = Shape::kPlanar;
  static constexpr int kFeatureSquares = Shape::kSlice / Fragment::kSide;
  static constexpr int kPositionSquares = Shape::kPositions / Fragment::kSide;
  // bfloat16 goes to the tensor cores as it is, which is exact. Its centre is taken off afterwards;
  // with 8 bits of precision it cannot have an offset that float32 sums would not survive.
  static constexpr bool kCentresX = !std::is_same_v<T, BFloat16>;
  // A projection is this * <x operand, direction> + a constant, plus |x - centre|² for a distance.
  static constexpr float kProductFactor = kHasGradient ? 1 : 2;

 public:
  using Tile = SharedMatrix<T, Shape::kPitch>;
  static constexpr int kVectors = 2 * kFeatureSquares * kCodewordSquares;  // per thread, in a slot

  // This slice of a (K, D) matrix, transposed.
  struct Matrix {
    Fragment at[kFeatureSquares][kCodewordSquares];
  };

  __device__ Slice(const Params<T>& params, const FusedPlan& plan, SharedAddress shared)
      : p_(params), plan_(plan), shared_(shared) {}

  // Starts copying c or an image's G over the directions.
  template <int kRank, typename... Image>
  __device__ __forceinline__ void fetch(const MixedView<const T, kRank>& tensor,
                                        Image... image) const {
    __syncwarp();
    with_rows([](const auto& rows, const auto& tile) { rows.fetch(tile); }, tensor, image...);
    cp_async_commit();
  }

  // For a G that has to wait until c has been read.
  __device__ __forceinline__ void prefetch_gradient(int image) const {
    const int feature = first_feature();
    if (lane_index() >= p_.sizes.codewords || feature >= p_.sizes.features) return;
    const int last = min(Shape::kSlice, static_cast<int>(p_.sizes.features) - feature) - 1;
    const auto prefetch = [&](const auto* row) {
      prefetch_to_l2(row);
      prefetch_to_l2(row + last);
    };
    p_.grad_encoded.with_pointer(prefetch, image, lane_index(), feature);
  }

  // Once the copy has arrived.
  template <int kRank, typename... Image>
  __device__ __forceinline__ Matrix read(const MixedView<const T, kRank>& tensor,
                                         Image... image) const {
    Matrix matrix{};
    const auto read_tile = [&](const auto& rows, const auto& tile) {
      rows.align(tile);
      for_each_square(
          [&](int d, int k) { matrix.at[d][k] = tile.template load<true>(d, k).values(); });
    };
    __syncwarp();
    with_rows(read_tile, tensor, image...);
    __syncwarp();
    return matrix;
  }

  // Starts loading samples of this slice's first feature. Those of all features would cost several
  // microseconds in NCHW, and x seldom has an offset.
  __device__ __forceinline__ FeatureSamples<T> fetch_first_samples() const {
    return Shape::kExact ? FeatureSamples<T>{} : FeatureSamples<T>::of(p_, first_feature());
  }

  __device__ __forceinline__ void take_codewords(const Matrix& codewords,
                                                 const FeatureSamples<T>& first_samples) {
    // x's offsets wait where the centre will be.
    const bool has_offsets = !Shape::kExact && __any_sync(kAllLanes, first_samples.offset() != 0);
    if (has_offsets) {
#pragma unroll 1
      for (int d = lane_index(); d < Shape::kSlice; d += kWarpSize)
        store_shared(centre() + 4 * d, FeatureSamples<T>::of(p_, first_feature() + d).offset());
      __syncwarp();
    }
#pragma unroll
    for (int d = 0; d < kFeatureSquares; ++d) {
      float centres[2] = {};
#pragma unroll
      for (int half = 0; half < 2 && !Shape::kExact; ++half) {
        const SharedAddress place = centre() + 4 * (d * Fragment::kSide + Fragment::row(2 * half));
        centres[half] =
            centre_of_row(codewords.at[d], half, has_offsets ? load_shared<float>(place) : 0);
        store_shared(place, centres[half]);
      }
#pragma unroll
      for (int k = 0; k < kCodewordSquares; ++k) {
        offsets_[d][k] = Form::of(Fragment::generate(
            [&](int j) { return centres[j / 2 % 2] - codewords.at[d][k].at[j]; }));
      }
    }
    __syncwarp();
    if constexpr (!kHasGradient) set_directions([&](int d, int k) { return offsets_[d][k]; });
    if constexpr (!kBackward &&
                  Shape::kTask !=
                      Task::kAggregate) {  // it projects with them, where backward spreads
      for_each_square([&](int d, int k) { offsets_[d][k] = direction_to_project(d, k); });
    }
  }

  __device__ __forceinline__ void take_gradient(const Matrix& gradient) {
    set_directions([&](int d, int k) { return Form::of(gradient.at[d][k]); });
  }

  // Leaves this slice's part of the tile's projections in shared memory.
  __device__ __forceinline__ void project(const Tile& tile) const {
    Fragment products[kPositionSquares][kCodewordSquares] = {};
    float norms[kPositionSquares][2] = {};
#pragma unroll
    for (int d = 0; d < kFeatureSquares; ++d) {
      const Fragment centres = kCentresX || !kHasGradient ? centre_along<false>(d) : Fragment{};
      Operand<T, Shape::kExact> directions[kCodewordSquares];
#pragma unroll
      for (int k = 0; k < kCodewordSquares; ++k) {
        directions[k] = operand(kBackward ? direction_to_project(d, k) : offsets_[d][k]);
      }
#pragma unroll
      for (int i = 0; i < kPositionSquares; ++i) {
        const RawFragment<T> x = tile.template load<kPlanar>(i, d);
        const Fragment centred = x.values() - centres;
#pragma unroll
        for (int j = 0; j < Fragment::kValues; ++j) {
          norms[i][j / 2 % 2] = fmaf(centred.at[j], centred.at[j], norms[i][j / 2 % 2]);
        }
        const auto factor = x_operand(x, centred);
#pragma unroll
        for (int k = 0; k < kCodewordSquares; ++k)
          mma_fragments(products[i][k], factor, directions[k]);
      }
    }

    const PartialProjections<Shape> partial{shared_ + Shape::kProjections};
    const Fragment constant[] = {repeated<false>(constants(), 0), repeated<false>(constants(), 1)};
#pragma unroll
    for (int i = 0; i < kPositionSquares; ++i) {
#pragma unroll
      for (float& norm : norms[i]) norm = kHasGradient ? 0 : sum_lanes<1, 4>(norm);
#pragma unroll
      for (int k = 0; k < kCodewordSquares; ++k) {
        const Fragment sum = Fragment::generate([&](int j) {
          const float linear = fmaf(kProductFactor, products[i][k].at[j], constant[k].at[j]);
          return kHasGradient ? linear : linear + norms[i][j / 2 % 2];
        });
#pragma unroll
        for (int j = 0; j < Fragment::kValues; j += 2) {
          // A lane's rows are permuted alike, so one register addresses them all.
          const SharedAddress in_first_row = partial.address(
              warp_index(), Fragment::row(0), k * Fragment::kSide + Fragment::column(j));
          store_shared(
              in_first_row + (i * Fragment::kSide + Fragment::row_step(j)) * Shape::kRowBytes,
              float2{sum.at[j], sum.at[j + 1]});
        }
      }
    }
  }

  // Calls release(d) when it has read the d-th square of features for the last time.
  template <typename Release>
  __device__ __forceinline__ void pool(const Tile& tile, const Release& release) {
    Weights weights[kCodewordSquares][kPositionSquares];
#pragma unroll
    for (int n = 0; n < kCodewordSquares * kPositionSquares; ++n) {
      const int k = n % kCodewordSquares;
      const int i = n / kCodewordSquares;
      weights[k][i] = operand(table(Shape::kWeights).template load<true, Side::kRight>(k, i));
    }
#pragma unroll
    for (int d = 0; d < kFeatureSquares; ++d) {
      RawFragment<T> x[kPositionSquares];
#pragma unroll
      for (int i = 0; i < kPositionSquares; ++i) x[i] = tile.template load<!kPlanar>(d, i);
      const Fragment centres = subtracted_from_x(d);
      release(d);
      Fragment sums[kCodewordSquares] = {};
#pragma unroll
      for (int i = 0; i < kPositionSquares; ++i) {
        const auto factor = x_operand(x[i], x[i].values() - centres);
#pragma unroll
        for (int k = 0; k < kCodewordSquares; ++k) mma_fragments(sums[k], factor, weights[k][i]);
      }
#pragma unroll
      for (int k = 0; k < kCodewordSquares; ++k) pooled_[d][k] = pooled_[d][k] + sums[k];
    }
  }

  // Turns the tile into its gradient and stores that. Products come out in x's own orientation, and
  // leave as soon as their rows are whole: all at once, they would stall the tensor cores.
  template <typename Piece>
  __device__ __forceinline__ void spread(const Tile& tile,
                                         const GlobalRows<Shape, T>& grad_x) const {
    constexpr Side kFeatureSide = kPlanar ? Side::kLeft : Side::kRight;
    constexpr Side kPositionSide = kPlanar ? Side::kRight : Side::kLeft;
    const auto add = [](Fragment& sum, const auto& by_feature, const Weights& by_position) {
      kPlanar ? mma_fragments(sum, by_feature, by_position)
              : mma_fragments(sum, by_position, by_feature);
    };
#pragma unroll
    for (int i = 0; i < kPositionSquares; ++i) {
      Weights shares[kCodewordSquares];
      Weights weights[kCodewordSquares];
#pragma unroll
      for (int k = 0; k < kCodewordSquares; ++k) {
        if constexpr (kHasGradient)
          shares[k] = operand(table(Shape::kShares).template load<false, kPositionSide>(i, k));
        if constexpr (kHasWeights)
          weights[k] = operand(table(Shape::kWeights).template load<false, kPositionSide>(i, k));
      }
      const Fragment weight_sums = repeated<!kPlanar>(shared_ + Shape::kWeightSums, i);
#pragma unroll
      for (int d = 0; d < kFeatureSquares; ++d) {
        const int row = kPlanar ? d : i;
        const int column = kPlanar ? i : d;
        Fragment sums[2] = {};  // two, so that the tensor cores need not wait for a result
#pragma unroll
        for (int k = 0; k < kCodewordSquares; ++k) {
          if constexpr (kHasWeights)
            add(sums[kHasGradient ? 0 : k], operand(offsets_[d][k]), weights[k]);
          if constexpr (kHasGradient) {
            const Form gradient = direction_table().template load<false, kFeatureSide>(d, k);
            add(sums[kHasWeights ? 1 : k], operand(gradient), shares[k]);
          }
        }
        if constexpr (kHasWeights) {
          const Fragment centred = tile.load(row, column).values() - centre_along<kPlanar>(d);
          sums[0] = multiply_add(weight_sums, centred, sums[0]);
        }
        tile.store(row, column, RawFragment<T>::of(sums[0] + sums[1]));
        if (column == Shape::kColumns / Fragment::kSide - 1)
          grad_x.template store<Piece>(tile, row);
      }
    }
  }

  // Adds the terms that pool() leaves out, from the totals that FusedRow published.
  __device__ __forceinline__ void complete_pooled() {
    const auto total = [&](Total which, int k) {
      return repeated<false>(shared_ + Shape::kTotals + which * Shape::kRowBytes, k);
    };
    for_each_square([&](int d, int k) {
      const Fragment offset =
          kBackward ? values_afresh(offsets_[d][k]) : direction_table().load(d, k).values();
      pooled_[d][k] = multiply_add(total(kWeightTotal, k), offset - left_in_x(d), pooled_[d][k]);
    });
    if constexpr (kHasGradient) {
      for_each_square([&](int d, int k) {
        const Fragment gradient = direction_table().load(d, k).values();
        pooled_[d][k] = multiply_add(total(kShareTotal, k), gradient, pooled_[d][k]);
      });
    }
  }

  // Calls visit(n, number of a vector within a slot, its four pooled sums).
  template <typename Visit>
  __device__ __forceinline__ void for_each_vector(const Visit& visit) const {
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      const float* const sums = pooled_[n / 4][n / 2 % 2].at + n % 2 * 4;
      if (vector(n) < plan_.slot_vectors)
        visit(n, vector(n), float4{sums[0], sums[1], sums[2], sums[3]});
    }
  }
  __device__ static int vector(int n) {
    return (warp_index() * kVectors + n) * kWarpSize + lane_index();
  }

  __device__ __forceinline__ void clear_pooled() {
    for_each_square([&](int d, int k) { pooled_[d][k] = {}; });
  }

 private:
  template <typename Visit>
  __device__ __forceinline__ static void for_each_square(const Visit& visit) {
#pragma unroll
    for (int n = 0; n < kFeatureSquares * kCodewordSquares; ++n) {
      visit(n / kCodewordSquares, n % kCodewordSquares);
    }
  }

  // Four lanes share a row of squares. Each has two pairs of columns in each square.
  __device__ __forceinline__ float centre_of_row(const Fragment (&squares)[kCodewordSquares],
                                                 int half, float x_offset) const {
    NearestValue<float> nearest{x_offset};
#pragma unroll
    for (int n = 0; n < 4 * kCodewordSquares; ++n) {
      const int j = 2 * half + n % 2 + n / 2 % 2 * 4;
      if (n / 4 * Fragment::kSide + Fragment::column(j) < static_cast<int>(p_.sizes.codewords))
        nearest.show(squares[n / 4].at[j]);
    }
    return nearest_in_lanes<4>(nearest);
  }

  __device__ static int first_feature() { return warp_index() * Shape::kSlice; }
  __device__ SharedAddress centre() const {
    return shared_ + Shape::kCentre + warp_index() * Shape::kSlice * 4;
  }
  __device__ SharedAddress constants() const {
    return shared_ + Shape::kConstants + warp_index() * Shape::kRowBytes;
  }
  __device__ auto table(int offset) const {
    return SharedTable<T, Shape::kExactWeights>(shared_ + offset);
  }
  // What x is multiplied with in projecting: the offsets or G, as (slice, K).
  __device__ SharedAddress directions() const {
    return shared_ + Shape::kDirections + warp_index() * Shape::kDirectionBytes;
  }
  __device__ auto direction_table() const { return SharedTable<T, Shape::kExact>(directions()); }
  __device__ Form direction_to_project(int d, int k) const {
    return direction_table().template load<true, Side::kRight>(k, d);
  }

  // Calls use(the matrix's rows in global memory, their place in shared memory).
  template <typename Use, int kRank, typename... Image>
  __device__ __forceinline__ void with_rows(const Use& use, const MixedView<const T, kRank>& tensor,
                                            Image... image) const {
    const auto use_matrix = [&]<typename Stored>(const Stored* data) {
      if constexpr (!Shape::kExact || std::is_same_v<Stored, T>) {
        using Layout = CodewordLayout<Stored, Shape::kSlice>;
        const int offset = Shape::kExact && kRank == 3 ? Layout::kBytes : 0;
        const View<const Stored, 3> matrix{data, {1, p_.sizes.codewords, p_.sizes.features}};
        use(GlobalRows<Layout, const Stored>(matrix, {}),
            SharedMatrix<Stored, Layout::kPitch>{directions() + offset});
      }
    };
    tensor.with_pointer(use_matrix, image..., 0, 0);
  }

  // Exact operands need no centre: their tasks square nothing.
  template <bool kAlongRows>
  __device__ Fragment centre_along(int d) const {
    return Shape::kExact ? Fragment{} : repeated<kAlongRows>(centre(), d);
  }
  // The centre is one of these two, with the features along the rows.
  __device__ Fragment subtracted_from_x(int d) const {
    return kCentresX ? centre_along<true>(d) : Fragment{};
  }
  __device__ Fragment left_in_x(int d) const {
    return kCentresX ? Fragment{} : centre_along<true>(d);
  }

  __device__ __forceinline__ static auto x_operand(const RawFragment<T>& x,
                                                   const Fragment& centred) {
    if constexpr (kCentresX) {
      return SplitFragment<Part>::of(centred);
    } else {
      return x;
    }
  }

  template <typename Direction>
  __device__ __forceinline__ void set_directions(const Direction& direction) const {
    Fragment sums[kCodewordSquares] = {};
    for_each_square([&](int d, int k) {
      const Form square = direction(d, k);
      direction_table().store(d, k, square);
      const Fragment offset = values_afresh(offsets_[d][k]);
      const Fragment excess = left_in_x(d);
      sums[k] = multiply_add(square.values(), Fragment::generate([&](int j) {
                               return fmaf(-kProductFactor, excess.at[j], offset.at[j]);
                             }),
                             sums[k]);
    });
#pragma unroll
    for (int n = 0; n < kCodewordSquares * 4 && Shape::kTask != Task::kAggregate; ++n) {
      const int j = n % 2 + n / 2 % 2 * 4;
      store_shared(constants() + 4 * (n / 4 * Fragment::kSide + Fragment::column(j)),
                   sum_lanes<4, kWarpSize>(sums[n / 4].at[j] + sums[n / 4].at[j + 2]));
    }
    __syncwarp();
  }

  const Params<T>& p_;
  const FusedPlan& plan_;
  SharedAddress shared_;
  Form offsets_[kFeatureSquares][kCodewordSquares];
  Fragment pooled_[kFeatureSquares][kCodewordSquares] = {};
};

}  // namespace encoding_ops::kernels::encoding
