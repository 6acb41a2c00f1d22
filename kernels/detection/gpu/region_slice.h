// One of several disjoint subsets of the regions, which together cover them all.
//
// Regions come in groups of 32 (footprint_index.cuh). Up to 32 slices share the bits of each group.
// More slices take one bit each, of one in every few groups. Both choices are hashed, so that
// slices get equal shares of a run of padding, or of rois that alternate between images.
#pragma once

#include "kernels/core/drift.h"
#include "kernels/core/gpu/limits.h"

namespace encoding_ops::kernels::detection {

class RegionSlice {
 public:
  // The most slices that the regions can be cut into, up to `wanted`.
  ENCODING_HOST_DEVICE static int count_up_to(int wanted) {
    return wanted > kWarpSize ? wanted / kWarpSize * kWarpSize : wanted;
  }

  // All regions.
  RegionSlice() = default;

  ENCODING_HOST_DEVICE RegionSlice(int index, int count)
      : bits_(0), stride_(count > kWarpSize ? count / kWarpSize : 1), phase_(index / kWarpSize) {
    for (int bit = index % kWarpSize; bit < kWarpSize; bit += count) bits_ |= 1U << bit;
  }

  // The slice visits one group at each step, which is this one or one of the next few.
  [[nodiscard]] ENCODING_HOST_DEVICE int first_group_at(int step) const { return step * stride_; }

  [[nodiscard]] ENCODING_HOST_DEVICE int group_at(int step) const {
    if (stride_ == 1) return step;
    return first_group_at(step) + (phase_ + static_cast<int>(hash32(step) >> 16)) % stride_;
  }

  // A bit for each of the slice's regions in a group that it visits.
  [[nodiscard]] ENCODING_HOST_DEVICE unsigned regions_of(int group) const {
    const unsigned rotation = hash32(group) >> 27;
    return bits_ << rotation | bits_ >> (-rotation % kWarpSize);
  }

 private:
  unsigned bits_ = ~0U;
  int stride_ = 1;
  int phase_ = 0;
};

}  // namespace encoding_ops::kernels::detection
