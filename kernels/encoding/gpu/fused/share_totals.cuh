// aggregate's dc, which is minus the sum over images of G times the image's total share. The fused
// kernel's blocks pass on only those totals, K numbers each, where slots would take K * D.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/encoding/gpu/fused/plan.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kShareFeatures = 4 * kWarpSize;

// A block takes kShareFeatures of one codeword, and its warps take the images in turn.
template <typename T>
__global__ void __launch_bounds__(kWarpSize* kWarpSize)
    share_totals_kernel(const Params<T> p, const FusedPlan plan, const float* totals) {
  constexpr int kPerLane = kShareFeatures / kWarpSize;
  __shared__ float of_warps[kWarpSize][kShareFeatures];
  const int warps = blockDim.x / kWarpSize;
  const int k = blockIdx.x % kFusedCodewords;
  const int first_d = blockIdx.x / kFusedCodewords * kShareFeatures;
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
    float share = 0;
    for (; block <= last; block += kWarpSize) {
      share += __ldcg(totals + FusedPlan::share_totals_at(image, block) + k);
    }
    share = sum_lanes<1, kWarpSize>(share);
#pragma unroll
    for (int n = 0; n < kPerLane; ++n) sums[n] = fmaf(share, gradient[n], sums[n]);
  }
#pragma unroll
  for (int n = 0; n < kPerLane; ++n) of_warps[warp_index()][n * kWarpSize + lane_index()] = sums[n];
  __syncthreads();
  for (int d = threadIdx.x; d < min(features, kShareFeatures); d += blockDim.x) {
    float sum = 0;
    for (int warp = 0; warp < warps; ++warp) sum += of_warps[warp][d];
    p.grad_codewords.set(-sum, k, first_d + d);
  }
}

template <typename T>
void add_share_totals(const CudaContext& context, const Params<T>& p, const FusedPlan& plan,
                      const float* totals, bool starts_early) {
  launch(context, share_totals_kernel<T>,
         LaunchShape{
             .blocks = kFusedCodewords * ceil_div(p.sizes.features, kShareFeatures),
             .threads = static_cast<int>(std::min<int64_t>(p.sizes.images, kWarpSize)) * kWarpSize,
             .starts_early = starts_early},
         p, plan, totals);
}

}  // namespace encoding_ops::kernels::encoding
