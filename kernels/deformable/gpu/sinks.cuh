// Where sorted_scatter.cuh puts its partial sums. A sink's part(image, head, channel) has
// add(images after that one, pixel, sum, is_crowded).
#pragma once

#include "kernels/core/gpu/fixed_point_sum.cuh"
#include "kernels/deformable/gpu/corners.cuh"

namespace encoding_ops::kernels::deformable {

template <typename Real>
struct AtomicSink {
  View<Real, 4> sums;
  // Whether crowded cells can give one pixel enough partial sums to drift.
  bool may_drift;

  struct Part {
    Plane<Real> plane;
    int64_t image_stride;
    bool may_drift;

    __device__ __forceinline__ void add(int image, unsigned pixel, const SumPack<Real>& sum,
                                        bool is_crowded) const {
      add_atomically(plane.at(pixel) + as_index(image) * image_stride, sum,
                     is_crowded && may_drift);
    }
  };

  [[nodiscard]] __device__ Part part(int64_t image, int head, int channel) const {
    return {Plane<Real>::of(sums, image, head, channel), sums.strides[0], may_drift};
  }
};

// Deterministic. A first pass finds the largest partial sum of each image and head, and a second
// adds them in fixed point.
template <typename Real>
struct FixedPointSink {
  // A row holds every lane's first channel, then their second and so on, which coalesces them.
  View<FixedPointSum<Real>, 4> sums;
  MaxMagnitude<Real>* bounds;  // (B, heads)
  int log2_terms;
  bool finds_bounds;

  [[nodiscard]] __device__ MaxMagnitude<Real>& bound(int64_t image, int head) const {
    return bounds[image * sums.sizes[2] + head];
  }
  [[nodiscard]] __device__ auto format(int64_t image, int head) const {
    return typename FixedPointSum<Real>::Format{bound(image, head).exponent(), log2_terms};
  }

  [[nodiscard]] __device__ int64_t place_of(int channel) const {
    return channel % kSumChannels * (sums.sizes[3] / kSumChannels) + channel / kSumChannels;
  }

  struct Part {
    const FixedPointSink& sink;
    int64_t first_image;
    int head;
    int channel;

    __device__ __noinline__ void add(int later, unsigned pixel, SumPack<Real> sum,
                                     bool /*is_crowded*/) const {
      const int64_t image = first_image + later;
      if (sink.finds_bounds) {
        Real largest = 0;
        for (const Real value : sum.at) largest = fmax(largest, isfinite(value) ? fabs(value) : 0);
        return sink.bound(image, head).include(largest);
      }
      const auto format = sink.format(image, head);
      FixedPointSum<Real>* const to = &sink.sums(image, pixel, head, 0);
#pragma unroll
      for (int i = 0; i < kSumChannels; ++i) to[sink.place_of(channel + i)].add(sum.at[i], format);
    }
  };

  [[nodiscard]] __device__ Part part(int64_t image, int head, int channel) const {
    return {*this, image, head, channel};
  }
};

inline constexpr int kFinishThreads = 256;

// Adds the fixed-point sums to `totals`, which is dense like them.
template <typename Real>
__global__ void add_fixed_point_kernel(const FixedPointSink<Real> sink, Real* totals,
                                       Divisor by_image, Divisor by_row) {
  const int64_t index = int64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  const int64_t image = index / by_image;
  if (image >= sink.sums.sizes[0]) return;
  const int64_t row = index / by_row;
  const int64_t first = row * sink.sums.sizes[3];
  const auto& sum = sink.sums.data[first + sink.place_of(static_cast<int>(index - first))];
  totals[index] += sum.value(sink.format(image, static_cast<int>(row % sink.sums.sizes[2])));
}

}  // namespace encoding_ops::kernels::deformable
