// The steps of encoding.h as separate kernels, for any sizes, dtype and GPU. They pass (B, N, K)
// tables through global memory, and those that a task needs run in this order:
//
//   centre_kernel         the centre and the deltas (centre.h)
//   directions_kernel     the constants, and G widened
//   project_kernel        GEMM over the features
//   weigh_kernel          weights and assignments (weighing.cuh)
//   backproject_kernel    GEMM over the codewords
//   totals_kernel         the tables' sums over each split (weighing.cuh)
//   pool_kernel           GEMM over each split's positions (splits.h)
//   reduce_splits_kernel  E or dc, and the scale's gradient (splits_cuda.cu)
//
// gemm.cuh says what a block, a warp and a thread own in the GEMMs.
#pragma once

#include "kernels/encoding/gpu/general/params.cuh"

namespace encoding_ops::kernels::encoding {

inline constexpr int kLanesPerFeature = 8;

// A sub-warp for each feature, whose lanes stride over the codewords.
template <typename T>
__global__ void __launch_bounds__(kGeneralThreads) centre_kernel(const GeneralParams<T> g) {
  using Real = Compute<T>;
  const auto [images, positions, features, codewords] = g.p.sizes;
  const int64_t d = thread_in_grid() / kLanesPerFeature;
  const int64_t first = d < features ? threadIdx.x % kLanesPerFeature : codewords;
  NearestValue<Real> nearest{FeatureSamples<T>::of(g.p, d).common_offset()};
  for (int64_t k = first; k < codewords; k += kLanesPerFeature)
    nearest.update(g.p.codewords.get(k, d));
  const Real centre = nearest_in_subwarp<kLanesPerFeature>(nearest);
  if (d < g.padded_features()) g.centre[d] = centre;
  for (int64_t k = first; k < codewords; k += kLanesPerFeature) {
    g.deltas[k * features + d] = centre - g.p.codewords.get(k, d);
  }
}

// A warp for each direction: a row of the deltas or of G.
template <typename T>
__global__ void __launch_bounds__(kGeneralThreads)
    directions_kernel(const GeneralParams<T> g, int64_t count) {
  const auto [images, positions, features, codewords] = g.p.sizes;
  const int64_t row = thread_in_grid() / kWarpSize;
  if (row >= count) return;
  const int64_t image = row / codewords;
  const int64_t k = row - image * codewords;
  Compute<T> sum = 0;
#pragma unroll 4
  for (int64_t d = lane_index(); d < features; d += kWarpSize) {
    const auto delta = g.deltas[k * features + d];
    const auto direction = g.p.grad_encoded.get_or(delta, image, k, d);
    if (g.steps.has_gradient) g.gradient[row * features + d] = direction;
    sum += direction * delta;
  }
  g.constants[row] = sum_lanes<1, kWarpSize>(sum);
}

// projections (N, K) = (x - centre) * directionsᵀ + constants, for each image. With kDistances the
// GEMM also adds half of |x - centre|², and the epilogue doubles both.
template <typename T, bool kNchw, bool kDistances>
__global__ void __launch_bounds__(kGeneralThreads, 8 / sizeof(Compute<T>))
    project_kernel(const GeneralParams<T> g) {
  using Real = Compute<T>;
  using Features = CentredOperand<T, kNchw ? Dim::kOuter : Dim::kDepth, Dim::kDepth>;
  const int64_t features = g.p.sizes.features;
  const int64_t codewords = g.p.sizes.codewords;
  BlockGemm<Real> gemm(g.p.sizes.positions, codewords, g.portable);
  const int64_t image = gemm.batch();
  const int64_t first = g.first_direction(image);
  const Real* const directions = kDistances ? g.deltas : g.gradient + first * features;
  gemm.template accumulate<kDistances>(Features{{&g.p.x(image, 0, 0), g.pitch()}, g.centre},
                                       GemmOperand<Real, Dim::kDepth>{directions, features},
                                       features);

  gemm.for_each_vec4([&](int64_t /*i*/, int64_t k, int count, Vec4<Real>& sums) {
    const Vec4<Real> constant = load_vec4(g.constants + first + k, count);
#pragma unroll
    for (int n = 0; n < kVecSize; ++n)
      sums.at[n] = (kDistances ? 2 : 1) * sums.at[n] + constant.at[n];
  });
  const GlobalMatrix<Real> table(g.projections + g.row_start(image, 0), codewords, codewords);
  gemm.for_each_vec4([&](auto... vec) { table.store(vec...); });
}

// pooled (D, K) = (x - centre)ᵀ * weights, for each split. The epilogue adds (Σ weights) delta and
// (Σ assignments) G, and stores the transpose.
template <typename T, bool kNchw>
__global__ void __launch_bounds__(kGeneralThreads, 8 / sizeof(Compute<T>))
    pool_kernel(const GeneralParams<T> g) {
  using Real = Compute<T>;
  using Features = CentredOperand<T, kNchw ? Dim::kDepth : Dim::kOuter, Dim::kOuter>;
  const int64_t features = g.p.sizes.features;
  const int64_t codewords = g.p.sizes.codewords;
  BlockGemm<Real> gemm(features, codewords, g.portable);
  const int64_t split = gemm.batch();
  const int64_t image = g.splits.image(split);
  const int64_t begin = g.splits.begin(split);
  if (g.steps.has_weights) {
    gemm.accumulate(
        Features{{&g.p.x(image, begin, 0), g.pitch()}, g.centre},
        GemmOperand<Real, Dim::kOuter>{g.weights + g.row_start(image, begin), codewords},
        g.splits.end(split, g.p.sizes) - begin);
  }

  const auto add_multiples = [&](const Real* totals, const Real* matrix) {
    gemm.template for_each_vec4<true>([&](int64_t d, int64_t k, int count, Vec4<Real>& sums) {
      const Real total = load_or_zero(count > 0, totals + split * codewords + k);
      const Vec4<Real> values = load_vec4(matrix + k * features + d, count);
#pragma unroll
      for (int n = 0; n < kVecSize; ++n) sums.at[n] += total * values.at[n];
    });
  };
  if (g.steps.has_weights) add_multiples(g.weight_totals, g.deltas);
  if (g.steps.has_gradient)
    add_multiples(g.assignment_totals, g.gradient + image * codewords * features);
  const GlobalMatrix<Real> pooled(g.splits.pooled + split * codewords * features, features,
                                  features);
  gemm.template for_each_vec4<true>([&](int64_t d, int64_t k, int count, const Vec4<Real>& sums) {
    pooled.store(k, d, count, sums);
  });
}

// dx (N, D) = weights * deltas + assignments * G, for each image. The epilogue adds x - centre
// times the sum of the weights. For NCHW the GEMM is transposed, so that its stores coalesce.
template <typename T, bool kNchw>
__global__ void __launch_bounds__(kGeneralThreads, 8 / sizeof(Compute<T>))
    backproject_kernel(const GeneralParams<T> g) {
  using Real = Compute<T>;
  const int64_t positions = g.p.sizes.positions;
  const int64_t features = g.p.sizes.features;
  const int64_t codewords = g.p.sizes.codewords;
  const int64_t width = kNchw ? positions : features;
  BlockGemm<Real> gemm(kNchw ? features : positions, width, g.portable);
  const int64_t image = gemm.batch();
  const GlobalMatrix<const T> x(&g.p.x(image, 0, 0), g.pitch(), width);
  if (g.steps.has_weights) {
    gemm.for_each_vec4([&](int64_t row, int64_t column, int count, const auto&) {
      if (count > 0) prefetch_to_l2(x.at(row, column));
    });
  }
#pragma unroll 1
  for (int term = g.steps.has_weights ? 0 : 1; term < (g.steps.has_gradient ? 2 : 1); ++term) {
    const GemmOperand<Real, Dim::kDepth> table{
        (term == 0 ? g.weights : g.assignments) + g.row_start(image, 0), codewords};
    const GemmOperand<Real, Dim::kOuter> vectors{
        term == 0 ? g.deltas : g.gradient + g.first_direction(image) * features, features};
    if constexpr (kNchw) {
      gemm.accumulate(vectors, table, codewords);
    } else {
      gemm.accumulate(table, vectors, codewords);
    }
  }

  const Real* const weight_sums = g.weight_sums + image * positions;
  const auto add_multiples_of_x = [&](auto vectorized) {
    constexpr bool kVectorized = decltype(vectorized)::value;
    gemm.for_each_vec4([&](int64_t row, int64_t column, int count, Vec4<Real>& sums) {
      const Vec4<Real> values = load_vec4<kVectorized>(x.at(row, column), count);
      const Vec4<Real> of_columns =
          load_vec4<kVectorized>((kNchw ? weight_sums : g.centre) + column, count);
      const Real of_row = load_or_zero(count > 0, (kNchw ? g.centre : weight_sums) + row);
#pragma unroll
      for (int n = 0; n < kVecSize; ++n) {
        sums.at[n] += kNchw ? of_columns.at[n] * (values.at[n] - of_row)
                            : of_row * (values.at[n] - of_columns.at[n]);
      }
    });
  };
  if (g.steps.has_weights) {
    x.vectorized ? add_multiples_of_x(std::true_type{}) : add_multiples_of_x(std::false_type{});
  }
  const GlobalMatrix<T> grad_x(&g.p.grad_x(image, 0, 0), g.pitch(), width);
  gemm.for_each_vec4([&](auto... vec) { grad_x.store(vec...); });
}

}  // namespace encoding_ops::kernels::encoding
