// One warp's three GEMMs in the fused kernel, over its slice of the features. With centre.h's
// terms, and x standing for x - centre:
//
//   project      (positions, K)      x * directions; a partial sum, split over the warps
//   pool         (slice, K)          xᵀ * weights, accumulated in registers across tiles
//   backproject  (positions, slice)  weights * deltas + assignments * G + (Σ weights) x
//
// Operands are split into a high and a low part (fragment.cuh): 3xTF32 for float32 data, and
// bfloat16 parts for 16-bit data. An operand that is bfloat16 already stays whole.
//
// At 512 features a (K, D) matrix takes 64 KB, which many GPUs cannot spare of their shared memory.
// So these matrices live in registers. project() needs its directions as (K, slice), and the other
// steps need (slice, K), marked * below:
//
//   task                 in registers         stashed   project() gets its directions
//   forward              deltas, pooled*      -         as they are
//   aggregate backward   deltas*, G*          -         by transposing G*
//   scaled_l2 backward   deltas*, pooled*     deltas    from the stash
//   encode backward      G*, pooled*          deltas*   by transposing G*
//
// With kExact the deltas and G take half the room, and nothing is stashed. The deltas are the same
// in every block, so in global memory all blocks share one stash, which stays in the caches.
#pragma once

#include "kernels/encoding/gpu/fused/weighing.cuh"

namespace encoding_ops::kernels::encoding {

// Broadcasts the index-th 16 floats of an array in shared memory to a fragment: one for each row
// with kAlongRows, and otherwise one for each column.
template <bool kAlongRows>
__device__ __forceinline__ Fragment broadcast(SharedAddress array, int index) {
  array += 4 * Fragment::kSide * index;
  if constexpr (kAlongRows) {
    const float values[] = {load_shared<float>(array + 4 * Fragment::row(0)),
                            load_shared<float>(array + 4 * Fragment::row(2))};
    return Fragment::generate([&](int i) { return values[i / 2 % 2]; });
  } else {
    const float2 pairs[] = {load_shared<float2>(array + 4 * Fragment::column(0)),
                            load_shared<float2>(array + 4 * Fragment::column(4))};
    return Fragment::generate([&](int i) { return i % 2 == 0 ? pairs[i / 4].x : pairs[i / 4].y; });
  }
}

// Fragments are numbered by d along the features, k along the codewords and i along the positions.
template <typename Traits>
class WarpSlice {
  using T = Traits::Element;
  using Part = SplitType<T>;
  using Compact = CompactFragment<T, Traits::kExact>;
  using Weights = MmaOperand<T, Traits::kExactWeights>;
  static constexpr bool kBackward = is_backward(Traits::kTask);
  static constexpr bool kHasGradient = Steps::of(Traits::kTask).has_gradient;
  static constexpr bool kHasWeights = Steps::of(Traits::kTask).has_weights;
  static constexpr bool kProjects = Steps::of(Traits::kTask).projects;
  static constexpr bool kNchw = Traits::kNchw;
  static constexpr int kFeatureFragments = Traits::kSlice / Fragment::kSide;
  static constexpr int kPositionFragments = Traits::kPositions / Fragment::kSide;
  // A bfloat16 x is an exact MMA operand only while it is not centred, so its centre is subtracted
  // from the sums instead. With 8 bits of precision, x cannot have an offset so large that those
  // float32 sums would cancel.
  static constexpr bool kCentresX = !std::is_same_v<T, BFloat16>;
  // A projection is this * <x operand, direction> + a constant, plus |x - centre|² for a distance.
  static constexpr float kProductScale = kHasGradient ? 1 : 2;

 public:
  using Tile = SharedMatrix<T, Traits::kPitch>;
  // Of a partial (plan.h), per thread.
  static constexpr int kVectors = 2 * kFeatureFragments * kCodewordFragments;

  // This slice of a (K, D) matrix, transposed.
  struct Matrix {
    Fragment at[kFeatureFragments][kCodewordFragments];
  };

  __device__ WarpSlice(const Params<T>& params, const FusedPlan& plan, SharedAddress shared,
                       void* global_stash)
      : p_(params),
        plan_(plan),
        shared_(shared),
        stash_(plan.shared.stash_offset > 0
                   ? __cvta_shared_to_generic(shared + plan.shared.stash_offset)
                   : global_stash) {}

  // Starts copying c or an image's G into the staging buffer.
  template <int kRank, typename... Image>
  __device__ __forceinline__ void fetch(const MixedView<const T, kRank>& tensor,
                                        Image... image) const {
    __syncwarp();
    with_tiles([](const auto& global, const auto& tile) { global.fetch(tile); }, tensor, image...);
    cp_async_commit();
  }

  // Prefetches G into L2, for when its copy must wait.
  __device__ __forceinline__ void prefetch_gradient(int image) const {
    const int feature = first_feature();
    if (lane_index() >= p_.sizes.codewords || feature >= p_.sizes.features) return;
    const int last = min(Traits::kSlice, static_cast<int>(p_.sizes.features) - feature) - 1;
    const auto prefetch = [&](const auto* row) {
      prefetch_to_l2(row);
      prefetch_to_l2(row + last);
    };
    p_.grad_encoded.with_pointer(prefetch, image, lane_index(), feature);
  }

  // Reads what fetch() copied into registers. The caller must have waited for the copy.
  template <int kRank, typename... Image>
  __device__ __forceinline__ Matrix read(const MixedView<const T, kRank>& tensor,
                                         Image... image) const {
    Matrix matrix{};
    const auto read_tile = [&](const auto& global, const auto& tile) {
      global.align(tile);
      for_each_fragment(
          [&](int d, int k) { matrix.at[d][k] = tile.template load<true>(d, k).values(); });
    };
    __syncwarp();
    with_tiles(read_tile, tensor, image...);
    __syncwarp();
    return matrix;
  }

  // Starts loading the samples of this slice's first feature, which decide whether to sample the
  // others. Sampling all would cost several microseconds in NCHW, and x seldom has an offset.
  __device__ __forceinline__ FeatureSamples<T> fetch_first_samples() const {
    return Traits::kExact ? FeatureSamples<T>{} : FeatureSamples<T>::of(p_, first_feature());
  }

  // Finds the centre and the deltas. In a task without G, the deltas become the directions.
  __device__ __forceinline__ void set_codewords(const Matrix& codewords,
                                                const FeatureSamples<T>& first_samples) {
    // x's common offsets are kept in the centre's buffer until the centre replaces them.
    const bool has_offsets =
        !Traits::kExact && __any_sync(kAllLanes, first_samples.common_offset() != 0);
    if (has_offsets) {
#pragma unroll 1
      for (int d = lane_index(); d < Traits::kSlice; d += kWarpSize)
        store_shared(centre() + 4 * d,
                     FeatureSamples<T>::of(p_, first_feature() + d).common_offset());
      __syncwarp();
    }
#pragma unroll
    for (int d = 0; d < kFeatureFragments; ++d) {
      float centres[2] = {};
#pragma unroll
      for (int half = 0; half < 2 && !Traits::kExact; ++half) {
        const SharedAddress address =
            centre() + 4 * (d * Fragment::kSide + Fragment::row(2 * half));
        centres[half] =
            centre_of_row(codewords.at[d], half, has_offsets ? load_shared<float>(address) : 0);
        store_shared(address, centres[half]);
      }
#pragma unroll
      for (int k = 0; k < kCodewordFragments; ++k) {
        deltas_[d][k] = Compact::of(Fragment::generate(
            [&](int j) { return centres[j / 2 % 2] - codewords.at[d][k].at[j]; }));
      }
    }
    __syncwarp();
    if constexpr (kProjects && !kHasGradient) set_constants(deltas_);
    for_each_fragment([&](int d, int k) {
      if constexpr (Traits::kHasStash) {
        stash_.store(stash_index(d, k), kHasGradient ? deltas_[d][k] : transposed(deltas_[d][k]));
      } else if constexpr (kProjects && !kBackward) {
        deltas_[d][k] = transposed(deltas_[d][k]);
      }
    });
  }

  __device__ __forceinline__ void set_gradient(const Matrix& gradient) {
    for_each_fragment([&](int d, int k) { gradient_[d][k] = Compact::of(gradient.at[d][k]); });
    set_constants(gradient_);
  }

  // Writes this slice's partial sums of the tile's projections to shared memory.
  __device__ __forceinline__ void project(const Tile& tile) const {
    Fragment products[kPositionFragments][kCodewordFragments] = {};
    float norms[kPositionFragments][2] = {};
#pragma unroll
    for (int d = 0; d < kFeatureFragments; ++d) {
      const Fragment centres = kCentresX || !kHasGradient ? centre_along<false>(d) : Fragment{};
      MmaOperand<T, Traits::kExact> directions[kCodewordFragments];
#pragma unroll
      for (int k = 0; k < kCodewordFragments; ++k) {
        directions[k] = mma_operand(direction_to_project(d, k));
      }
#pragma unroll
      for (int i = 0; i < kPositionFragments; ++i) {
        const RawFragment<T> x = tile.template load<kNchw>(i, d);
        const Fragment centred = x.values() - centres;
#pragma unroll
        for (int j = 0; j < Fragment::kValues; ++j) {
          norms[i][j / 2 % 2] = fmaf(centred.at[j], centred.at[j], norms[i][j / 2 % 2]);
        }
        const auto x_fragment = x_operand(x, centred);
#pragma unroll
        for (int k = 0; k < kCodewordFragments; ++k)
          mma_fragments(products[i][k], x_fragment, directions[k]);
      }
    }

    const PartialProjections<Traits> partial{shared_ + Traits::kProjectionsOffset};
    const Fragment constant[] = {broadcast<false>(constants(), 0),
                                 broadcast<false>(constants(), 1)};
#pragma unroll
    for (int i = 0; i < kPositionFragments; ++i) {
#pragma unroll
      for (float& norm : norms[i]) norm = kHasGradient ? 0 : sum_lanes<1, 4>(norm);
#pragma unroll
      for (int k = 0; k < kCodewordFragments; ++k) {
        const Fragment sum = Fragment::generate([&](int j) {
          const float linear = fmaf(kProductScale, products[i][k].at[j], constant[k].at[j]);
          return kHasGradient ? linear : linear + norms[i][j / 2 % 2];
        });
#pragma unroll
        for (int j = 0; j < Fragment::kValues; j += 2) {
          // All of a lane's rows have the same swizzle, so one register addresses them all.
          const SharedAddress in_first_row = partial.address(
              warp_index(), Fragment::row(0), k * Fragment::kSide + Fragment::column(j));
          store_shared(
              in_first_row + (i * Fragment::kSide + Fragment::row_step(j)) * Traits::kRowBytes,
              float2{sum.at[j], sum.at[j + 1]});
        }
      }
    }
  }

  // Adds the tile to the pooled sums. Calls release(d) after its last read of the d-th 16 features.
  // Tensor cores truncate, so each tile has fresh accumulators, which are then added in float32.
  template <typename Release>
  __device__ __forceinline__ void pool(const Tile& tile, const Release& release) {
    Weights weights[kCodewordFragments][kPositionFragments];
#pragma unroll
    for (int n = 0; n < kCodewordFragments * kPositionFragments; ++n) {
      const int k = n % kCodewordFragments;
      const int i = n / kCodewordFragments;
      weights[k][i] =
          mma_operand(table(Traits::kWeightsOffset).template load<true, Side::kRight>(k, i));
    }
#pragma unroll
    for (int d = 0; d < kFeatureFragments; ++d) {
      // Without this branch the compiler starts all the MMAs at once, and spills their
      // accumulators. A reload is slow, because it queues behind the copies of x.
      if (kHasGradient && sizeof(T) == 2 && d > 0 &&
          first_feature() + d * Fragment::kSide >= static_cast<int>(p_.sizes.features))
        break;
      RawFragment<T> x[kPositionFragments];
#pragma unroll
      for (int i = 0; i < kPositionFragments; ++i) x[i] = tile.template load<!kNchw>(d, i);
      const Fragment centres = centre_subtracted_from_x(d);
      release(d);
      Fragment sums[kCodewordFragments] = {};
#pragma unroll
      for (int i = 0; i < kPositionFragments; ++i) {
        const auto x_fragment = x_operand(x[i], x[i].values() - centres);
#pragma unroll
        for (int k = 0; k < kCodewordFragments; ++k)
          mma_fragments(sums[k], x_fragment, weights[k][i]);
      }
#pragma unroll
      for (int k = 0; k < kCodewordFragments; ++k) pooled_[d][k] = pooled_[d][k] + sums[k];
    }
  }

  // Overwrites the tile with its dx, and stores that. The GEMM's result has x's own orientation.
  // Each band is stored as soon as it is complete: a burst of stores would stall the tensor cores.
  template <typename Access>
  __device__ __forceinline__ void backproject(const Tile& tile,
                                              const GlobalTile<Traits, T>& grad_x) const {
    constexpr Side kPositionSide = kNchw ? Side::kRight : Side::kLeft;
    const auto add = [](Fragment& sum, const auto& by_feature, const Weights& by_position) {
      kNchw ? mma_fragments(sum, by_feature, by_position)
            : mma_fragments(sum, by_position, by_feature);
    };
    // A load from the stash cannot overtake a store. So where the MMAs are too short to hide it,
    // each step loads the next one's first deltas before it stores its result.
    constexpr int kAhead = Traits::kHasStash && kHasGradient && sizeof(T) == 2 ? 1 : 0;
    Compact deltas[kCodewordFragments];
    if (kAhead > 0) deltas[0] = delta(0, 0);
#pragma unroll
    for (int i = 0; i < kPositionFragments; ++i) {
      Weights assignments[kCodewordFragments];
      Weights weights[kCodewordFragments];
#pragma unroll
      for (int k = 0; k < kCodewordFragments; ++k) {
        if constexpr (kHasGradient)
          assignments[k] = mma_operand(
              table(Traits::kAssignmentsOffset).template load<false, kPositionSide>(i, k));
        if constexpr (kHasWeights)
          weights[k] =
              mma_operand(table(Traits::kWeightsOffset).template load<false, kPositionSide>(i, k));
      }
      const Fragment weight_sums = broadcast<!kNchw>(shared_ + Traits::kWeightSumsOffset, i);
#pragma unroll
      for (int d = 0; d < kFeatureFragments; ++d) {
        const int row = kNchw ? d : i;
        const int column = kNchw ? i : d;
        Fragment sums[2] = {};  // independent accumulators hide the latency of the MMAs
#pragma unroll
        for (int k = kAhead; k < kCodewordFragments && kHasWeights; ++k) deltas[k] = delta(d, k);
#pragma unroll
        for (int k = 0; k < kCodewordFragments; ++k) {
          if constexpr (kHasGradient)
            add(sums[kHasWeights ? 1 : k], mma_operand(gradient_[d][k]), assignments[k]);
          if constexpr (kHasWeights)
            add(sums[kHasGradient ? 0 : k], mma_operand(deltas[k]), weights[k]);
        }
        const bool is_last = i == kPositionFragments - 1 && d == kFeatureFragments - 1;
        if (kAhead > 0 && !is_last) deltas[0] = delta((d + 1) % kFeatureFragments, 0);
        if constexpr (kHasWeights) {
          const Fragment centred = tile.load(row, column).values() - centre_along<kNchw>(d);
          sums[0] = multiply_add(weight_sums, centred, sums[0]);
        }
        tile.store(row, column, RawFragment<T>::of(sums[0] + sums[1]));
        if (column == Traits::kColumns / Fragment::kSide - 1)
          grad_x.template store<Access>(tile, row);
      }
    }
  }

  // Adds the terms that do not depend on x: (Σ weights) delta and (Σ assignments) G. It needs
  // FusedRow::reduce_totals() first.
  __device__ __forceinline__ void finish_pooled() {
    const auto total = [&](Total which, int k) {
      return broadcast<false>(shared_ + Traits::kTotalsOffset + which * Traits::kRowBytes, k);
    };
    for_each_fragment([&](int d, int k) {
      pooled_[d][k] = multiply_add(total(kWeightTotal, k),
                                   rematerialize(delta(d, k)) - centre_left_in_x(d), pooled_[d][k]);
    });
    if constexpr (kHasGradient) {
      for_each_fragment([&](int d, int k) {
        pooled_[d][k] =
            multiply_add(total(kAssignmentTotal, k), rematerialize(gradient_[d][k]), pooled_[d][k]);
      });
    }
  }

  // Calls visit(n, index in a partial, four pooled sums) for each of this thread's vectors.
  template <typename Visit>
  __device__ __forceinline__ void for_each_vector(const Visit& visit) const {
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      const float* const sums = pooled_[n / 4][n / 2 % 2].at + n % 2 * 4;
      if (vector_index(n) < plan_.vectors_per_partial)
        visit(n, vector_index(n), float4{sums[0], sums[1], sums[2], sums[3]});
    }
  }
  __device__ static int vector_index(int n) {
    return (warp_index() * kVectors + n) * kWarpSize + lane_index();
  }

  __device__ __forceinline__ void clear_pooled() {
    for_each_fragment([&](int d, int k) { pooled_[d][k] = {}; });
  }

 private:
  using CompactMatrix = Compact[kFeatureFragments][kCodewordFragments];

  template <typename Visit>
  __device__ __forceinline__ static void for_each_fragment(const Visit& visit) {
#pragma unroll
    for (int n = 0; n < kFeatureFragments * kCodewordFragments; ++n) {
      visit(n / kCodewordFragments, n % kCodewordFragments);
    }
  }

  // The centre of one feature. Four adjacent lanes share that row of the fragments, and each holds
  // two pairs of columns of each fragment.
  __device__ __forceinline__ float centre_of_row(const Fragment (&fragments)[kCodewordFragments],
                                                 int half, float x_offset) const {
    NearestValue<float> nearest{x_offset};
#pragma unroll
    for (int n = 0; n < 4 * kCodewordFragments; ++n) {
      const int j = 2 * half + n % 2 + n / 2 % 2 * 4;
      if (n / 4 * Fragment::kSide + Fragment::column(j) < static_cast<int>(p_.sizes.codewords))
        nearest.update(fragments[n / 4].at[j]);
    }
    return nearest_in_subwarp<4>(nearest);
  }

  __device__ static int first_feature() { return warp_index() * Traits::kSlice; }
  __device__ SharedAddress centre() const {
    return shared_ + Traits::kCentreOffset + warp_index() * Traits::kSlice * 4;
  }
  __device__ SharedAddress constants() const {
    return shared_ + Traits::kConstantsOffset + warp_index() * Traits::kRowBytes;
  }
  __device__ auto table(int byte_offset) const {
    return SharedTable<T, Traits::kExactWeights>(shared_ + byte_offset);
  }
  __device__ SharedAddress staging() const {
    return shared_ + plan_.shared.staging_offset + warp_index() * Traits::kStagingBytes;
  }
  __device__ static int stash_index(int d, int k) { return d * kCodewordFragments + k; }

  // As (slice, K).
  __device__ __forceinline__ Compact delta(int d, int k) const {
    if (Traits::kHasStash && kHasGradient) return stash_.load(stash_index(d, k));
    return kProjects && !kBackward ? transposed(deltas_[d][k]) : deltas_[d][k];
  }
  // As (K, slice).
  __device__ __forceinline__ Compact direction_to_project(int d, int k) const {
    if (kHasGradient) return transposed(gradient_[d][k]);
    return Traits::kHasStash ? stash_.load(stash_index(d, k)) : deltas_[d][k];
  }

  // Calls use(the matrix's slice in global memory, its buffer in shared memory).
  template <typename Use, int kRank, typename... Image>
  __device__ __forceinline__ void with_tiles(const Use& use,
                                             const MixedView<const T, kRank>& tensor,
                                             Image... image) const {
    const auto use_matrix = [&]<typename Stored>(const Stored* data) {
      if constexpr (!Traits::kExact || std::is_same_v<Stored, T>) {
        using Layout = CodewordLayout<Stored, Traits::kSlice>;
        const int byte_offset = Traits::kExact && kRank == 3 ? Layout::kBytes : 0;
        const View<const Stored, 3> matrix{data, {1, p_.sizes.codewords, p_.sizes.features}};
        use(GlobalTile<Layout, const Stored>(matrix, {}),
            SharedMatrix<Stored, Layout::kPitch>{staging() + byte_offset});
      }
    };
    tensor.with_pointer(use_matrix, image..., 0, 0);
  }

  // With kExact the centre is 0.
  template <bool kAlongRows>
  __device__ Fragment centre_along(int d) const {
    return Traits::kExact ? Fragment{} : broadcast<kAlongRows>(centre(), d);
  }
  // One of these two is the centre and the other is 0 (kCentresX). The features are the rows.
  __device__ Fragment centre_subtracted_from_x(int d) const {
    return kCentresX ? centre_along<true>(d) : Fragment{};
  }
  __device__ Fragment centre_left_in_x(int d) const {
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

  // Stores this slice's partial sums of the constants in shared memory.
  __device__ __forceinline__ void set_constants(const CompactMatrix& directions) const {
    Fragment sums[kCodewordFragments] = {};
    for_each_fragment([&](int d, int k) {
      const Fragment direction = rematerialize(directions[d][k]);
      const Fragment deltas = kHasGradient ? rematerialize(delta(d, k)) : direction;
      const Fragment uncentred = centre_left_in_x(d);
      sums[k] = multiply_add(direction, Fragment::generate([&](int j) {
                               return fmaf(-kProductScale, uncentred.at[j], deltas.at[j]);
                             }),
                             sums[k]);
    });
#pragma unroll
    for (int n = 0; n < kCodewordFragments * 4; ++n) {
      const int j = n % 2 + n / 2 % 2 * 4;
      store_shared(constants() + 4 * (n / 4 * Fragment::kSide + Fragment::column(j)),
                   sum_lanes<4, kWarpSize>(sums[n / 4].at[j] + sums[n / 4].at[j + 2]));
    }
    __syncwarp();
  }

  const Params<T>& p_;
  const FusedPlan& plan_;
  SharedAddress shared_;
  Stash<Compact> stash_;
  CompactMatrix deltas_;
  CompactMatrix gradient_;
  Fragment pooled_[kFeatureFragments][kCodewordFragments] = {};
};

}  // namespace encoding_ops::kernels::encoding
