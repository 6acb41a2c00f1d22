// match_anchors in two kernels. matching.h has the definition.
//
// A box's best anchor does not depend on its image, so the first kernel finds it for all boxes at
// once. The second gathers: each anchor looks for its own box, so no two threads write one target
// and no atomics are needed. Each IoU is computed twice, once in each kernel, so the boxes x
// anchors matrix is never stored.
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/matching.h"

namespace encoding_ops::kernels::detection {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

// Most pairs do not intersect, and skip the division.
template <typename Real>
__device__ __forceinline__ void update_with_pair(BestMatch<Real>& best, const Box<Real>& a,
                                                 const Box<Real>& b, int index) {
  if (a.intersection(b, 0) > 0) best.update({a.iou(b, 0), index});
}

template <typename Real>
__device__ BestMatch<Real> warp_argmax(BestMatch<Real> best) {
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    best.update(
        {__shfl_xor_sync(kAllLanes, best.iou, bit), __shfl_xor_sync(kAllLanes, best.index, bit)});
  }
  return best;
}

// A block owns one box. Its threads stride over the anchors, and then reduce their argmax: within
// each warp by shuffles, and across warps through shared memory.
template <typename Real>
__global__ void __launch_bounds__(kThreads)
    best_anchor_kernel(const MatchProblem<Real> problem, int* best_anchors) {
  constexpr int kInFlight = 4;
  __shared__ BestMatch<Real> per_warp[kWarps];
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
      update_with_pair(best, box, anchors[i], min(first + i * kThreads, last));
    }
  }
  best = warp_argmax(best);
  if (lane_index() == 0) per_warp[warp_index()] = best;
  __syncthreads();
  best = warp_argmax(per_warp[lane_index() % kWarps]);
  if (threadIdx.x == 0) best_anchors[blockIdx.x] = problem.is_finite(box) ? best.index : kNoMatch;
}

// A thread owns one anchor of one image. The image's boxes and their best anchors pass through
// shared memory, kThreads at a time.
template <typename Real>
__global__ void __launch_bounds__(kThreads)
    assign_kernel(const MatchProblem<Real> problem, const int* best_anchors,
                  unsigned blocks_per_image) {
  __shared__ Box<Real> boxes[kThreads];
  __shared__ int tile_best_anchors[kThreads];
  const int64_t image = blockIdx.x / blocks_per_image;
  const unsigned unclamped = blockIdx.x % blocks_per_image * kThreads + threadIdx.x;
  const int index = min(unclamped, problem.anchor_count() - 1);
  const Box<Real> anchor = problem.anchor(index);

  BestMatch<Real> best{problem.iou_threshold, kNoMatch};
  int forced_match = kNoMatch;
  const int end = problem.first_box_of(image + 1);
  for (int remaining = end - problem.first_box_of(image); remaining > 0; remaining -= kThreads) {
    const int first = end - remaining;
    const int count = min(remaining, kThreads);
    if (threadIdx.x < count) {
      boxes[threadIdx.x] = problem.box(first + threadIdx.x);
      tile_best_anchors[threadIdx.x] = best_anchors[first + threadIdx.x];
    }
    __syncthreads();
    for (int i = 0; i < count; ++i) {
      update_with_pair(best, Box<Real>(boxes[i]), anchor, first + i);
      if (tile_best_anchors[i] == index) forced_match = first + i;
    }
    __syncthreads();
  }
  if (unclamped == index) {
    problem.write(image, index, forced_match != kNoMatch ? forced_match : best.index);
  }
}

}  // namespace

template <typename Real>
void match_anchors(const CudaContext& context, const MatchProblem<Real>& problem) {
  int* const best_anchors = context.scratch<int>(problem.box_count());
  if (problem.box_count() > 0) {
    launch(context, best_anchor_kernel<Real>,
           LaunchShape{.blocks = problem.box_count(), .threads = kThreads}, problem, best_anchors);
  }
  const int64_t per_image = ceil_div(problem.anchor_count(), kThreads);
  const LaunchShape shape{.blocks = problem.target_labels.sizes[0] * per_image,
                          .threads = kThreads};
  launch(context, assign_kernel<Real>, shape, problem, best_anchors, per_image);
}

template void match_anchors(const CudaContext&, const MatchProblem<float>&);
template void match_anchors(const CudaContext&, const MatchProblem<double>&);

}  // namespace encoding_ops::kernels::detection
