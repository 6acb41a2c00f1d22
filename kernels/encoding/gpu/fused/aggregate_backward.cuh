// The second kernel of aggregate's backward pass:
//
//   dc[k] = -Σ over images b of (Σ over positions i of assignment[b, i, k]) * G[b, k]
//
// It does not depend on x, so the fused kernel's blocks write only the inner sums: K numbers for
// each image, where a partial would take K * D.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/encoding/gpu/fused/plan.h"
#include "kernels/encoding/gpu/range_sums.cuh"

namespace encoding_ops::kernels::encoding {

inline constexpr int kFeaturesPerBlock = 4 * kWarpSize;
inline constexpr int kMaxImageThreads = 1024;

// One block for each codeword would leave the GPU idle over very many images, so those are divided
// into ranges, at the cost of a launch that adds them up.
inline int image_ranges_for(const Sizes& sizes) {
  const int64_t rounds = sizes.images / kMaxImageThreads;
  return rounds < 2 ? 1 : static_cast<int>(std::min<int64_t>(rounds, 32));
}

// A block owns kFeaturesPerBlock features of one codeword, and takes a range's images in rounds.
// First a sub-warp for each image adds up the blocks' totals, and then the warps stride over the
// images. With several ranges, the results go to `range_rows`.
template <typename T>
__global__ void __launch_bounds__(kMaxImageThreads, 1)
    aggregate_grad_codewords_kernel(const Params<T> p, const FusedPlan plan, const float* totals,
                                    int log2_lanes_per_image, IntDivisor ranges,
                                    float* range_rows) {
  constexpr int kPerLane = kFeaturesPerBlock / kWarpSize;
  constexpr int kBatch = 8;  // images whose loads are in flight
  __shared__ float image_totals[kMaxImageThreads];
  __shared__ float warp_sums[kMaxImageThreads / kWarpSize][kFeaturesPerBlock];
  const int warps = blockDim.x / kWarpSize;
  const int k = blockIdx.x % kFusedCodewords;
  const auto [feature_block, range] = ranges.divide(blockIdx.x / kFusedCodewords);
  const int first_d = feature_block * kFeaturesPerBlock;
  const int features = static_cast<int>(p.sizes.features) - first_d;
  const auto images = static_cast<int>(p.sizes.images);
  const int lanes = 1 << log2_lanes_per_image;
  const int images_per_round = blockDim.x >> log2_lanes_per_image;
  if (k >= p.sizes.codewords) return;

  float sums[kPerLane] = {};
  for (int first = range * images_per_round; first < images;
       first += ranges.divisor() * images_per_round) {
    const int count = min(images - first, images_per_round);
    const int own = threadIdx.x >> log2_lanes_per_image;
    const int last = own < count ? plan.last_block(first + own) : -1;
    int block = plan.first_block(first + own) + (threadIdx.x & (lanes - 1));
    wait_for_previous_kernel();
    float total = 0;
    for (; block <= last; block += lanes) {
      total += __ldcg(totals + FusedPlan::assignment_totals_offset(first + own, block) + k);
    }
    subwarp_sum(lanes, total);
    if ((threadIdx.x & (lanes - 1)) == 0) image_totals[own] = total;
    __syncthreads();

    const auto add = [&]<typename Stored>(const Stored* rows) {
#pragma unroll 1
      for (int start = warp_index(); start < count; start += kBatch * warps) {
        Stored values[kBatch][kPerLane];
#pragma unroll
        for (int n = 0; n < kBatch * kPerLane; ++n) {
          const int image = start + n / kPerLane * warps;
          if (image >= count) break;
          const int d = n % kPerLane * kWarpSize + lane_index();
          values[n / kPerLane][n % kPerLane] =
              load_or_zero(d < features, rows + image * p.grad_encoded.stride(0) + d);
        }
#pragma unroll
        for (int n = 0; n < kBatch * kPerLane; ++n) {
          const int image = start + n / kPerLane * warps;
          if (image >= count) break;
          sums[n % kPerLane] += image_totals[image] * widen(values[n / kPerLane][n % kPerLane]);
        }
      }
    };
    p.grad_encoded.with_pointer(add, first, k, first_d);
    __syncthreads();
  }
#pragma unroll
  for (int n = 0; n < kPerLane; ++n)
    warp_sums[warp_index()][n * kWarpSize + lane_index()] = sums[n];
  __syncthreads();
  for (int d = threadIdx.x; d < min(features, kFeaturesPerBlock); d += blockDim.x) {
    float sum = 0;
    for (int warp = 0; warp < warps; ++warp) sum += warp_sums[warp][d];
    if (ranges.divisor() == 1) {
      p.grad_codewords.set(-sum, k, first_d + d);
    } else {
      range_rows[range * range_row_size(p.sizes) + k * p.sizes.features + first_d + d] = -sum;
    }
  }
}

template <typename T>
void launch_aggregate_grad_codewords(const CudaContext& context, const Params<T>& p,
                                     const FusedPlan& plan, const float* totals, float* range_rows,
                                     bool starts_early) {
  const int ranges = image_ranges_for(p.sizes);
  const auto lanes_per_image =
      static_cast<unsigned>(clamp(kMaxImageThreads / p.sizes.images, 1, kWarpSize));
  launch(context, aggregate_grad_codewords_kernel<T>,
         LaunchShape{
             .blocks = kFusedCodewords * ranges * ceil_div(p.sizes.features, kFeaturesPerBlock),
             .threads = static_cast<int>(std::min<int64_t>(p.sizes.images, kWarpSize)) * kWarpSize,
             .starts_early = starts_early},
         p, plan, totals, static_cast<int>(std::bit_width(lanes_per_image)) - 1, IntDivisor(ranges),
         range_rows);
  if (ranges > 1) add_ranges(context, p, range_rows, ranges);
}

}  // namespace encoding_ops::kernels::encoding
