#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/matching.h"

namespace encoding_ops::kernels::detection {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

// Most pairs do not meet, and need no division.
template <typename Real>
__device__ __forceinline__ void offer_pair(BestMatch<Real>& best, const Box<Real>& a,
                                           const Box<Real>& b, int index) {
  if (a.intersection(b, 0) > 0) best.offer({a.iou(b, 0), index});
}

template <typename Real>
__device__ BestMatch<Real> best_in_warp(BestMatch<Real> best) {
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    best.offer(
        {__shfl_xor_sync(kAllLanes, best.iou, bit), __shfl_xor_sync(kAllLanes, best.index, bit)});
  }
  return best;
}

// A block finds the claim of one box.
template <typename Real>
__global__ void __launch_bounds__(kThreads)
    claim_kernel(const MatchProblem<Real> problem, int* claims) {
  constexpr int kInFlight = 4;
  __shared__ BestMatch<Real> of_warps[kWarps];
  const Box<Real> box = problem.box(blockIdx.x);
  const unsigned last = problem.anchor_count() - 1;
  BestMatch<Real> best{0, 0};
  for (unsigned first = threadIdx.x; first <= last; first += kInFlight * kThreads) {
    Box<Real> anchors[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      anchors[i] = problem.anchor(min(first + i * kThreads, last));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      offer_pair(best, box, anchors[i], min(first + i * kThreads, last));
    }
  }
  best = best_in_warp(best);
  if (lane_index() == 0) of_warps[warp_index()] = best;
  __syncthreads();
  best = best_in_warp(of_warps[lane_index() % kWarps]);
  if (threadIdx.x == 0) claims[blockIdx.x] = problem.is_finite(box) ? best.index : kNoMatch;
}

// A thread finds the box of one anchor in one image.
template <typename Real>
__global__ void __launch_bounds__(kThreads)
    assign_kernel(const MatchProblem<Real> problem, const int* claims, unsigned blocks_per_image) {
  __shared__ Box<Real> boxes[kThreads];
  __shared__ int claimed[kThreads];
  const int64_t image = blockIdx.x / blocks_per_image;
  const unsigned mine = blockIdx.x % blocks_per_image * kThreads + threadIdx.x;
  const int index = min(mine, problem.anchor_count() - 1);
  const Box<Real> anchor = problem.anchor(index);

  BestMatch<Real> best{problem.iou_threshold, kNoMatch};
  int claimant = kNoMatch;
  const int end = problem.first_box_of(image + 1);
  for (int left = end - problem.first_box_of(image); left > 0; left -= kThreads) {
    const int first = end - left;
    const int count = min(left, kThreads);
    if (threadIdx.x < count) {
      boxes[threadIdx.x] = problem.box(first + threadIdx.x);
      claimed[threadIdx.x] = claims[first + threadIdx.x];
    }
    __syncthreads();
    for (int i = 0; i < count; ++i) {
      offer_pair(best, Box<Real>(boxes[i]), anchor, first + i);
      if (claimed[i] == index) claimant = first + i;
    }
    __syncthreads();
  }
  if (mine == index) problem.write(image, index, claimant != kNoMatch ? claimant : best.index);
}

}  // namespace

template <typename Real>
void match_anchors(const CudaContext& context, const MatchProblem<Real>& problem) {
  int* const claims = context.scratch<int>(problem.box_count());
  if (problem.box_count() > 0) {
    launch(context, claim_kernel<Real>,
           LaunchShape{.blocks = problem.box_count(), .threads = kThreads}, problem, claims);
  }
  const int64_t per_image = ceil_div(problem.anchor_count(), kThreads);
  const LaunchShape shape{.blocks = problem.target_labels.sizes[0] * per_image,
                          .threads = kThreads};
  launch(context, assign_kernel<Real>, shape, problem, claims, per_image);
}

template void match_anchors(const CudaContext&, const MatchProblem<float>&);
template void match_anchors(const CudaContext&, const MatchProblem<double>&);

}  // namespace encoding_ops::kernels::detection
