// The second kernel of aggregate's backward pass:
//
//   dc[k] = -Σ over images b of (Σ over positions i of assignment[b, i, k]) * G[b, k]
//
// It does not depend on x, so the fused kernel's blocks write only the inner sums: K numbers for
// each image, where a partial would take K * D.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/encoding/gpu/fused/plan.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kFeaturesPerBlock = 4 * kWarpSize;

// A block owns kFeaturesPerBlock features of one codeword, and its warps stride over the images.
// From sm_90 on it starts while the fused kernel runs, and loads G before it waits for the totals.
template <typename T>
__global__ void __launch_bounds__(kWarpSize* kWarpSize)
    aggregate_grad_codewords_kernel(const Params<T> p, const FusedPlan plan, const float* totals) {
  constexpr int kPerLane = kFeaturesPerBlock / kWarpSize;
  __shared__ float warp_sums[kWarpSize][kFeaturesPerBlock];
  const int warps = blockDim.x / kWarpSize;
  const int k = blockIdx.x % kFusedCodewords;
  const int first_d = blockIdx.x / kFusedCodewords * kFeaturesPerBlock;
  const int features = static_cast<int>(p.sizes.features) - first_d;
  if (k >= p.sizes.codewords) return;

  float sums[kPerLane] = {};
  for (int image = warp_index(); image < p.sizes.images; image += warps) {
    float gradient[kPerLane] = {};
    const auto read = [&](const auto* row) {
#pragma unroll
      for (int n = 0; n < kPerLane; ++n) {
        const int d = n * kWarpSize + lane_index();
        if (d < features) gradient[n] = widen(row[d]);
      }
    };
    p.grad_encoded.with_pointer(read, image, k, first_d);
    const int last = plan.last_block(image);
    int block = plan.first_block(image) + lane_index();
    wait_for_previous_kernel();
    float total = 0;
    for (; block <= last; block += kWarpSize) {
      total += __ldcg(totals + FusedPlan::assignment_totals_offset(image, block) + k);
    }
    total = sum_lanes<1, kWarpSize>(total);
#pragma unroll
    for (int n = 0; n < kPerLane; ++n) sums[n] = fmaf(total, gradient[n], sums[n]);
  }
#pragma unroll
  for (int n = 0; n < kPerLane; ++n)
    warp_sums[warp_index()][n * kWarpSize + lane_index()] = sums[n];
  __syncthreads();
  for (int d = threadIdx.x; d < min(features, kFeaturesPerBlock); d += blockDim.x) {
    float sum = 0;
    for (int warp = 0; warp < warps; ++warp) sum += warp_sums[warp][d];
    p.grad_codewords.set(-sum, k, first_d + d);
  }
}

template <typename T>
void launch_aggregate_grad_codewords(const CudaContext& context, const Params<T>& p,
                                     const FusedPlan& plan, const float* totals,
                                     bool starts_early) {
  launch(context, aggregate_grad_codewords_kernel<T>,
         LaunchShape{
             .blocks = kFusedCodewords * ceil_div(p.sizes.features, kFeaturesPerBlock),
             .threads = static_cast<int>(std::min<int64_t>(p.sizes.images, kWarpSize)) * kWarpSize,
             .starts_early = starts_early},
         p, plan, totals);
}

}  // namespace encoding_ops::kernels::encoding
