// Where sorted_scatter.cuh puts its partial sums. A sink's part(image, head, channel) has
// add(images after that one, pixel, sum, is_crowded).
#pragma once

#include "kernels/core/gpu/fixed_point_sum.cuh"
#include "kernels/deformable/gpu/query_kernels.cuh"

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

// The largest finite factors of one image's and head's terms.
template <typename Real>
struct TermBounds {
  MaxMagnitude<Real> gradient;
  MaxMagnitude<Real> scale;
};

// The grid is that of query_kernels.cuh.
template <typename T, typename Samples>
__global__ void __launch_bounds__(kQueryThreads)
    term_bounds_kernel(const Samples samples, const QueryJob<T> job, const uint4* grad_rows,
                       TermBounds<Compute<T>>* bounds) {
  using Real = Compute<T>;
  const QueryLane<T, Samples> lane(samples, job);
  const auto larger = [](Real largest, Real value) {
    return isfinite(value) ? fmax(largest, fabs(value)) : largest;
  };
  Real scale = 0;
  for (int sample = lane.sublane; sample < lane.count; sample += lane.lanes) {
    scale = larger(scale, lane.locate(sample).sample.scale);
  }
  Real gradient = 0;
  for (int sample = 0; sample < (Samples::kSummed ? 1 : lane.count); ++sample) {
    for (int vector = lane.sublane; vector < job.vectors; vector += lane.lanes) {
      const auto values = Corners<T>::widened(grad_rows[lane.offset(sample, vector)]);
#pragma unroll
      for (const Real value : values.at) gradient = larger(gradient, value);
    }
  }
  for (int bit = 1; bit < lane.lanes; bit *= 2) {
    scale = fmax(scale, __shfl_xor_sync(kAllLanes, scale, bit));
    gradient = fmax(gradient, __shfl_xor_sync(kAllLanes, gradient, bit));
  }
  if (lane.sublane != 0) return;
  TermBounds<Real>& own = bounds[lane.first.image * samples.sizes.heads + lane.first.head];
  own.gradient.include(gradient);
  own.scale.include(scale);
}

// Deterministic: it adds in fixed point.
template <typename Real>
struct FixedPointSink {
  // A row holds every lane's first channel, then their second and so on, which coalesces them.
  View<FixedPointSum<Real>, 4> sums;
  const TermBounds<Real>* bounds;  // (B, heads)
  int log2_terms;

  [[nodiscard]] __device__ typename FixedPointSum<Real>::Format format(int64_t image,
                                                                       int head) const {
    const TermBounds<Real>& own = bounds[image * sums.sizes[2] + head];
    const int exponent = own.gradient.exponent() + own.scale.exponent();
    return {exponent, log2_terms};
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
      const auto format = sink.format(image, head);
      FixedPointSum<Real>* const to = &sink.sums(image, pixel, head, 0);
#pragma unroll
      for (int i = 0; i < kSumChannels; ++i) {
        if (sum.at[i] != 0) to[sink.place_of(channel + i)].add(sum.at[i], format);
      }
    }
  };

  [[nodiscard]] __device__ Part part(int64_t image, int head, int channel) const {
    return {*this, image, head, channel};
  }
};

inline constexpr int kFinishThreads = 256;

// Adds the fixed-point sums to `totals`, which is dense like them. A thread takes one pack.
template <typename Real>
__global__ void add_fixed_point_kernel(const FixedPointSink<Real> sink, SumPack<Real>* totals,
                                       Divisor packs_per_image, Divisor packs_per_row) {
  const int64_t pack = int64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  const int64_t image = pack / packs_per_image;
  if (image >= sink.sums.sizes[0]) return;
  const int64_t row = pack / packs_per_row;
  const int channel = static_cast<int>(pack * kSumChannels - row * sink.sums.sizes[3]);
  FixedPointSum<Real> sums[kSumChannels];
  bool is_empty = true;
#pragma unroll
  for (int i = 0; i < kSumChannels; ++i) {
    sums[i] = sink.sums.data[row * sink.sums.sizes[3] + sink.place_of(channel + i)];
    is_empty &= sums[i].is_zero();
  }
  if (is_empty) return;  // as most of a decoder's map is

  const auto format = sink.format(image, static_cast<int>(row % sink.sums.sizes[2]));
  SumPack<Real> total = totals[pack];
#pragma unroll
  for (int i = 0; i < kSumChannels; ++i) total.at[i] += sums[i].value(format);
  totals[pack] = total;
}

}  // namespace encoding_ops::kernels::deformable
