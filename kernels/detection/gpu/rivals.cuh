// Up to a block's worth of boxes in shared memory, which each thread compares its own box with.
#pragma once

#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/nms.h"

namespace encoding_ops::kernels::detection {

inline constexpr int kChunk = 512;
inline constexpr int kChunkWords = kChunk / kWarpSize;

// IoU > t means intersection > t / (1 + t) * (sum of the areas). Each box carries a little less
// than its part of that bound, which rules nearly all pairs out without a division.
template <typename Real>
struct Contender : Candidate<Real> {
  Real least_overlap;

  __device__ Contender(const Candidate<Real>& candidate, NmsRule<Real> rule)
      : Candidate<Real>(candidate) {
    const Real part = Real(0.999) / (1 + 1 / rule.iou_threshold);
    // Where products underflow, rounding is no longer relative.
    least_overlap = fmax(candidate.box.area(rule.offset) * part - Real{0x1p-120}, Real{0});
  }
};

template <typename Real>
class Rivals {
 public:
  // Every thread of the block puts one.
  __device__ void put(const Contender<Real>& contender) {
    boxes_[threadIdx.x] = contender.box;
    labels_[threadIdx.x] = contender.label;
    least_overlaps_[threadIdx.x] = contender.least_overlap;
  }

  // A bit for each of `count` rivals from `first` on that may conflict with `mine`. It goes on to
  // the next multiple of eight.
  [[nodiscard]] __device__ __forceinline__ unsigned suspects(const Contender<Real>& mine, int first,
                                                             int count, Real offset) const {
    constexpr int kUnrolled = 8;
    unsigned all = 0;
#pragma unroll 1
    for (int start = 0; start < count; start += kUnrolled) {
      unsigned some = 0;
#pragma unroll
      for (int i = 0; i < kUnrolled; ++i) {
        const int rival = first + start + i;
        const Real bound = mine.least_overlap + least_overlaps_[rival];
        if (mine.box.intersection(Box<Real>(boxes_[rival]), offset) > bound) some |= 1U << i;
      }
      all |= some << start;
    }
    return all;
  }

  // Those that do. With `one_will_do`, it stops at the first.
  [[nodiscard]] __device__ __forceinline__ unsigned conflicts(const Candidate<Real>& mine,
                                                              int first, unsigned suspects,
                                                              NmsRule<Real> rule,
                                                              bool one_will_do) const {
    unsigned found = 0;
    for (; suspects != 0 && !(one_will_do && found != 0); suspects &= suspects - 1) {
      const int i = __ffs(suspects) - 1;
      if (rule.conflict(mine, {boxes_[first + i], labels_[first + i]})) found |= 1U << i;
    }
    return found;
  }

 private:
  Box<Real> boxes_[kChunk];
  alignas(16) Real least_overlaps_[kChunk];
  int64_t labels_[kChunk];
};

}  // namespace encoding_ops::kernels::detection
