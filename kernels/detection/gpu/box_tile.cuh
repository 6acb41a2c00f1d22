// A tile of boxes in shared memory, against which each thread tests its own candidate in two
// passes: prefilter() rules out most pairs cheaply, and iou_mask() computes the IoU of the others.
#pragma once

#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/nms.h"

namespace encoding_ops::kernels::detection {

inline constexpr int kChunkSize = 512;
inline constexpr int kChunkWords = kChunkSize / kWarpSize;

// IoU > t is equivalent to intersection > t / (1 + t) * (sum of the areas), which needs no
// division. `min_intersection` is this box's term of that bound, lowered slightly so that rounding
// cannot rule out a pair wrongly.
template <typename Real>
struct BoundedCandidate : Candidate<Real> {
  Real min_intersection;

  __device__ BoundedCandidate(const Candidate<Real>& candidate, NmsRule<Real> rule)
      : Candidate<Real>(candidate) {
    const Real factor = Real(0.999) / (1 + 1 / rule.iou_threshold);
    // The absolute margin covers products that underflow, whose rounding error is not relative.
    min_intersection = fmax(candidate.box.area(rule.offset) * factor - Real{0x1p-120}, Real{0});
  }
};

template <typename Real>
class BoxTile {
 public:
  // Every thread of the block stores one box.
  __device__ void store(const BoundedCandidate<Real>& candidate) {
    boxes_[threadIdx.x] = candidate.box;
    labels_[threadIdx.x] = candidate.label;
    min_intersections_[threadIdx.x] = candidate.min_intersection;
  }

  // Bit i is set if box first + i may suppress the candidate. `count` is at most 32, and is rounded
  // up to a multiple of 8, so the tile must be padded with empty boxes.
  [[nodiscard]] __device__ __forceinline__ unsigned prefilter(
      const BoundedCandidate<Real>& candidate, int first, int count, Real offset) const {
    constexpr int kUnroll = 8;
    unsigned mask = 0;
#pragma unroll 1
    for (int start = 0; start < count; start += kUnroll) {
      unsigned bits = 0;
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        const int other = first + start + i;
        const Real bound = candidate.min_intersection + min_intersections_[other];
        if (candidate.box.intersection(Box<Real>(boxes_[other]), offset) > bound) bits |= 1U << i;
      }
      mask |= bits << start;
    }
    return mask;
  }

  // The bits of `to_test` whose boxes do suppress the candidate. With `stop_at_first`, it returns
  // only the lowest such bit.
  [[nodiscard]] __device__ __forceinline__ unsigned iou_mask(const Candidate<Real>& candidate,
                                                             int first, unsigned to_test,
                                                             NmsRule<Real> rule,
                                                             bool stop_at_first) const {
    unsigned mask = 0;
    for (; to_test != 0 && !(stop_at_first && mask != 0); to_test &= to_test - 1) {
      const int i = __ffs(to_test) - 1;
      if (rule.is_suppressed_by(candidate, {boxes_[first + i], labels_[first + i]})) {
        mask |= 1U << i;
      }
    }
    return mask;
  }

 private:
  Box<Real> boxes_[kChunkSize];
  alignas(16) Real min_intersections_[kChunkSize];
  int64_t labels_[kChunkSize];
};

}  // namespace encoding_ops::kernels::detection
