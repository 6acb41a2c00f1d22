// A block works out the taps of its roi once. They cost more than the arithmetic that uses them.
#pragma once

#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/geometry/align.h"

namespace encoding_ops::kernels::detection {

// It lives in shared memory.
template <typename Real>
class SampleTable {
  struct alignas(16) Entry : Taps<Real> {};
  static constexpr int kCapacity = 256;
  static constexpr int kOffMap = -1;

 public:
  // Stands in for a SampledAxis.
  struct Axis {
    const Entry* entries;
    int samples;

    template <typename Use>
    __device__ __forceinline__ void for_each_sample(int bin, const Use& use) const {
#pragma unroll 1
      for (int i = bin * samples; i < (bin + 1) * samples; ++i) {
        const Entry taps = entries[i];
        if (taps.pixel[0] != kOffMap) use(taps);
      }
    }
  };

  // The whole block calls this.
  __device__ __forceinline__ static const SampleTable& of(const RoiAlign<Real>& pooler, int roi) {
    __shared__ uint4 memory[sizeof(SampleTable) / sizeof(uint4)];
    auto& table = *reinterpret_cast<SampleTable*>(memory);
    if (warp_index() == 0) table.fill(pooler, roi);
    __syncthreads();
    return table;
  }

  [[nodiscard]] __device__ const Region<SampledAxis<Real>>& region() const { return region_; }

  // Calls use(y axis, x axis), with the region's own if it has too many samples for the table.
  template <typename Use>
  __device__ __forceinline__ void with_axes(const Use& use) const {
    if (is_filled_) {
      use(Axis{entries_, region_.y.samples_per_bin()},
          Axis{entries_ + first_of_x_, region_.x.samples_per_bin()});
    } else {
      use(region_.y, region_.x);
    }
  }

 private:
  __device__ __forceinline__ void fill(const RoiAlign<Real>& pooler, int roi) {
    const auto region = pooler.region(roi);
    const int64_t of_y = int64_t{pooler.rows} * region.y.samples_per_bin();
    const int64_t all = of_y + int64_t{pooler.columns} * region.x.samples_per_bin();
    if (lane_index() == 0) {
      region_ = region;
      first_of_x_ = static_cast<int>(of_y);
      is_filled_ = all <= kCapacity;
    }
    __syncwarp();
    if (all > kCapacity) return;
    for (int i = lane_index(); i < all; i += kWarpSize) {
      const SampledAxis<Real>& axis = i < of_y ? region_.y : region_.x;
      const unsigned sample = i < of_y ? i : i - first_of_x_;
      entries_[i].pixel[0] = kOffMap;
      axis.if_on_map(sample / axis.samples_per_bin(), sample % axis.samples_per_bin(),
                     [&](const Taps<Real>& taps) { entries_[i] = {taps}; });
    }
  }

  Entry entries_[kCapacity];
  Region<SampledAxis<Real>> region_;
  int first_of_x_;
  bool is_filled_;
};

}  // namespace encoding_ops::kernels::detection
