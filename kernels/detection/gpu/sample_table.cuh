// The taps of all samples of one roi, in shared memory: first those of the y axis, then those of
// the x axis. Computing taps costs more than interpolating with them, so a block does it once.
#pragma once

#include "kernels/core/gpu/warp.cuh"
#include "kernels/detection/geometry/align.h"

namespace encoding_ops::kernels::detection {

template <typename Real>
class SampleTable {
  struct alignas(16) Entry : Taps<Real> {};
  static constexpr int kCapacity = 256;
  static constexpr int kOffMap = -1;

 public:
  // Has the for_each_sample() of a SampledAxis, but reads the table.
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

  // The whole block calls this. Its first warp fills the table.
  __device__ __forceinline__ static const SampleTable& build(const RoiAlign<Real>& pooler,
                                                             int roi) {
    __shared__ uint4 memory[sizeof(SampleTable) / sizeof(uint4)];
    auto& table = *reinterpret_cast<SampleTable*>(memory);
    if (warp_index() == 0) table.fill(pooler, roi);
    __syncthreads();
    return table;
  }

  [[nodiscard]] __device__ const RoiGeometry<SampledAxis<Real>>& geometry() const {
    return geometry_;
  }

  // Calls use(y axis, x axis). If the samples do not fit in the table, the axes are the roi's
  // SampledAxis objects, which compute their taps on the fly.
  template <typename Use>
  __device__ __forceinline__ void with_axes(const Use& use) const {
    if (fits_) {
      use(Axis{entries_, geometry_.y.samples_per_bin()},
          Axis{entries_ + x_begin_, geometry_.x.samples_per_bin()});
    } else {
      use(geometry_.y, geometry_.x);
    }
  }

 private:
  __device__ __forceinline__ void fill(const RoiAlign<Real>& pooler, int roi) {
    const auto geometry = pooler.geometry(roi);
    const int64_t y_samples = int64_t{pooler.rows} * geometry.y.samples_per_bin();
    const int64_t total = y_samples + int64_t{pooler.columns} * geometry.x.samples_per_bin();
    if (lane_index() == 0) {
      geometry_ = geometry;
      x_begin_ = static_cast<int>(y_samples);
      fits_ = total <= kCapacity;
    }
    __syncwarp();
    if (total > kCapacity) return;
    for (int i = lane_index(); i < total; i += kWarpSize) {
      const SampledAxis<Real>& axis = i < y_samples ? geometry_.y : geometry_.x;
      const unsigned sample = i < y_samples ? i : i - x_begin_;
      entries_[i].pixel[0] = kOffMap;
      axis.if_on_map(sample / axis.samples_per_bin(), sample % axis.samples_per_bin(),
                     [&](const Taps<Real>& taps) { entries_[i] = {taps}; });
    }
  }

  Entry entries_[kCapacity];
  RoiGeometry<SampledAxis<Real>> geometry_;
  int x_begin_;
  bool fits_;
};

}  // namespace encoding_ops::kernels::detection
