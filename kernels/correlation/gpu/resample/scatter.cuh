// The ways to scatter resample2d's input gradient.
//
// Each has a start() that returns add(first channel, count, their output gradients), which all
// lanes of a warp must call together. If may_drift() says that a warp's float32 sums could drift
// (drift.h), the warp uses UnbiasedScatter instead. GlobalScatter and PrivatizedScatter add to
// FloatingSums, or in deterministic mode to FixedPointSums.
#pragma once

#include "kernels/core/gpu/fixed_point_sum.cuh"
#include "kernels/core/gpu/unbiased_sum.cuh"
#include "kernels/correlation/gpu/resample/sampling.cuh"

namespace encoding_ops::kernels::correlation {

inline constexpr int kBatchChannels = 4;

template <typename Real>
struct alignas(16) ChannelBatch {
  Real at[kBatchChannels];
};

template <typename Sum>
__device__ Sum* sum_at(const View<Sum, 4>& sums, int64_t image, int64_t channel, Point at) {
  return &sums(image, channel, 0, at.y * frame_of(sums).x + at.x);
}

template <typename Scalar>
struct FloatingSums : View<Scalar, 4> {
  using Real = Scalar;
  struct Format {};

  [[nodiscard]] __device__ static Format format(int64_t /*image*/, int /*channel*/) { return {}; }
  __device__ static void add(Real* sum, Real term, Format /*format*/) { atomic_add(sum, term); }
};

// Integer atomics are associative. Each plane has its own scale, set by the max magnitude of its
// output gradient.
template <typename Scalar>
struct FixedPointSums : View<FixedPointSum<Scalar>, 4> {
  using Real = Scalar;
  using Format = FixedPointSum<Real>::Format;

  MaxMagnitude<Real>* max_magnitudes;
  int log2_terms;

  [[nodiscard]] __device__ Format format(int64_t image, int channel) const {
    return {max_magnitudes[image * this->sizes[1] + channel].exponent(), log2_terms};
  }
  __device__ static void add(FixedPointSum<Real>* sum, Real term, Format format) {
    sum->add(term, format);
  }
};

// Atomics whose rounding errors cancel on average (unbiased_sum.cuh).
template <typename Real>
struct UnbiasedScatter {
  View<Real, 4> sums;

  template <typename SamplerType>
  __device__ auto start(const SamplingThread& thread, const SamplerType& sampler) const {
    return [&](int first, int count, const ChannelBatch<Real>& grads) {
      if (!thread.has_pixel || count == 0) return;
#pragma unroll
      for (int tap = 0; tap < SamplerType::kTaps; ++tap) {
        ChannelBatch<Real> terms;
#pragma unroll
        for (int i = 0; i < kBatchChannels; ++i) terms.at[i] = grads.at[i] * sampler.weight(tap);
        sampler.for_each_pixel(tap, [&](Point at) {
          add_unbiased(sum_at(sums, thread.image, first, at), thread.subwarp_size * sums.strides[1],
                       count, terms.at);
        });
      }
    };
  }
};

// One global atomic for each term.
template <typename Sums>
struct GlobalScatter {
  using Real = Sums::Real;

  Sums sums;

  // With a kernel_size above 1, even nearby pixels add too many terms to one sum.
  template <typename SamplerType>
  __device__ bool may_drift(const SamplingThread& thread, const SamplerType& sampler) const {
    return SamplerType::kSumsBoxes ||
           (can_drift(frame_of(sums)) && warp_ballot(is_far(thread.pixel, sampler.pixel(0))) != 0);
  }

  template <typename SamplerType>
  __device__ auto start(const SamplingThread& thread, const SamplerType& sampler) const {
    return [&](int first, int count, const ChannelBatch<Real>& grads) {
      if (!thread.has_pixel) return;
#pragma unroll
      for (int i = 0; i < kBatchChannels; ++i) {
        if (i >= count) break;
        const int channel = first + i * thread.subwarp_size;
        const auto format = sums.format(thread.image, channel);
#pragma unroll
        for (int tap = 0; tap < SamplerType::kTaps; ++tap) {
          sampler.for_each_pixel(tap, [&](Point at) {
            Sums::add(sum_at(sums, thread.image, channel, at), grads.at[i] * sampler.weight(tap),
                      format);
          });
        }
      }
    };
  }
};

// Global atomics cost by the 32-byte sector, and the four taps of a warp touch mostly the same
// sectors. So each warp first sums its terms in a private buffer of 10 x 16 pixels in shared
// memory, and then flushes it with one atomic for each pixel and channel. A lane whose taps fall
// outside the buffer uses GlobalScatter. This needs bilinear sampling, and whole warp tiles.
// The buffer's sums have a fixed order, so they suit the deterministic mode too.
template <typename Sums>
struct PrivatizedScatter {
  using Real = Sums::Real;
  static constexpr int kHeight = 10;
  static constexpr int kWidth = 16;

  Sums sums;

  // The buffer turns a warp's terms for one pixel into a single term, and pixels that converge
  // mostly fit in it. So pixels may come from farther away before drift is a risk.
  template <typename SamplerType>
  __device__ static bool may_drift(const SamplingThread& thread, const SamplerType& sampler) {
    const bool in_buffer = fits(sampler.pixel(3) - corner_of(sampler));
    return warp_ballot(is_far(thread.pixel, sampler.pixel(0), (in_buffer ? 4 : 2) * kNearPixels)) !=
           0;
  }

  template <typename SamplerType>
  __device__ auto start(const SamplingThread& thread, const SamplerType& sampler) const {
    __shared__ ChannelBatch<Real> buffers[kWarps][kHeight * kWidth];
    ChannelBatch<Real>* const buffer = buffers[warp_index()];
    const Point corner = corner_of(sampler);
    const Point last = sampler.pixel(3) - corner;
    const bool in_buffer = thread.has_pixel && fits(last);
    const int cells = (1 - warp_min(in_buffer ? -last.y : 1)) * kWidth;
    for (int cell = lane_index(); cell < cells; cell += kWarpSize) buffer[cell] = {};

    // Shared memory has no native atomic add for floats, so lanes whose taps may collide take
    // turns.
    const int turn =
        rank_among_equals(in_buffer ? max(last.y, 1) * kWidth + max(last.x, 1) : -1 - lane_index());
    const int turns = 1 - warp_min(-turn);

    return [=, this, &thread, &sampler](int first, int count, const ChannelBatch<Real>& grads) {
#pragma unroll 1
      for (int now = 0; now < turns; ++now) {
#pragma unroll
        for (int tap = 0; tap < SamplerType::kTaps; ++tap) {
          __syncwarp();
          if (!in_buffer || now != turn) continue;
          const Point at = sampler.pixel(tap) - corner;
          ChannelBatch<Real> sum = buffer[at.y * kWidth + at.x];
#pragma unroll
          for (int i = 0; i < kBatchChannels; ++i) sum.at[i] += grads.at[i] * sampler.weight(tap);
          buffer[at.y * kWidth + at.x] = sum;
        }
      }
      __syncwarp();
      typename Sums::Format formats[kBatchChannels];
#pragma unroll
      for (int i = 0; i < kBatchChannels; ++i)
        formats[i] = sums.format(thread.image, i < count ? first + i : first);
      auto* to = sum_at(sums, thread.image, first,
                        corner + Point{lane_index() / kWidth, lane_index() % kWidth});
#pragma unroll 1
      for (int cell = lane_index(); cell < cells; cell += kWarpSize) {
        const ChannelBatch<Real> sum = buffer[cell];
        buffer[cell] = {};
#pragma unroll
        for (int i = 0; i < kBatchChannels; ++i) {
          // Cells beyond the frame are still zero, so this test also keeps the atomic in bounds.
          if (i < count && sum.at[i] != 0)
            Sums::add(to + i * sums.strides[1], sum.at[i], formats[i]);
        }
        to += kWarpSize / kWidth * sums.strides[2];
      }
      if (!in_buffer) GlobalScatter<Sums>{sums}.start(thread, sampler)(first, count, grads);
    };
  }

 private:
  template <typename SamplerType>
  __device__ static Point corner_of(const SamplerType& sampler) {
    return {warp_min(sampler.pixel(0).y), warp_min(sampler.pixel(0).x)};
  }
  __device__ static bool fits(Point last) { return last.y < kHeight && last.x < kWidth; }

  // How many lanes before this one have the same key.
  __device__ static int rank_among_equals(int key) {
#if __CUDA_ARCH__ >= 700
    return count_before_lane(__match_any_sync(kAllLanes, key));
#else
    int rank = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      rank += (__shfl_sync(kAllLanes, key, lane) == key) & (lane < lane_index());
    }
    return rank;
#endif
  }
};

}  // namespace encoding_ops::kernels::correlation
