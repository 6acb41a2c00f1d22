// The ways to sum resample2d's input gradient. start() gives a function add(first channel, count,
// their incoming gradients), which all lanes of a warp call together. A warp for which may_drift()
// (drift.h) takes an UnbiasedScatter instead.
#pragma once

#include "kernels/core/gpu/fixed_point_sum.cuh"
#include "kernels/core/gpu/unbiased_sum.cuh"
#include "kernels/correlation/gpu/resample/sampling.cuh"

namespace encoding_ops::kernels::correlation {

inline constexpr int kBatchChannels = 4;

template <typename Real>
struct alignas(16) Batch {
  Real at[kBatchChannels];
};

template <typename Sum>
__device__ Sum* sum_at(const View<Sum, 4>& sums, int64_t image, int64_t channel, Point at) {
  return &sums(image, channel, 0, at.y * frame_of(sums).x + at.x);
}

// Calls add(channel, pixel, term) with each of a thread's terms.
template <typename Sample, typename Real, typename Add>
__device__ __forceinline__ void for_each_term(const SamplingThread& thread, const Sample& sampler,
                                              int first, int count, const Batch<Real>& grads,
                                              const Add& add) {
  if (!thread.has_pixel) return;
#pragma unroll
  for (int i = 0; i < kBatchChannels; ++i) {
    if (i >= count) break;
#pragma unroll
    for (int tap = 0; tap < Sample::kTaps; ++tap) {
      sampler.for_each_pixel(tap, [&](Point at) {
        add(first + i * thread.team, at, grads.at[i] * sampler.weight(tap));
      });
    }
  }
}

template <typename Real>
struct UnbiasedScatter {
  View<Real, 4> sums;

  template <typename Sample>
  __device__ auto start(const SamplingThread& thread, const Sample& sampler) const {
    return [&](int first, int count, const Batch<Real>& grads) {
      if (!thread.has_pixel || count == 0) return;
#pragma unroll
      for (int tap = 0; tap < Sample::kTaps; ++tap) {
        Batch<Real> terms;
#pragma unroll
        for (int i = 0; i < kBatchChannels; ++i) terms.at[i] = grads.at[i] * sampler.weight(tap);
        sampler.for_each_pixel(tap, [&](Point at) {
          add_unbiased(sum_at(sums, thread.image, first, at), thread.team * sums.strides[1], count,
                       terms.at);
        });
      }
    };
  }
};

template <typename Real>
struct GlobalScatter {
  View<Real, 4> sums;

  // With a larger kernel, even near pixels bring too many terms.
  template <typename Sample>
  __device__ static bool may_drift(const SamplingThread& thread, const Sample& sampler) {
    return Sample::kSumsBoxes || warp_ballot(is_far(thread.pixel, sampler.pixel(0))) != 0;
  }

  template <typename Sample>
  __device__ auto start(const SamplingThread& thread, const Sample& sampler) const {
    return [&](int first, int count, const Batch<Real>& grads) {
      for_each_term(thread, sampler, first, count, grads, [&](int channel, Point at, Real term) {
        atomic_add(sum_at(sums, thread.image, channel, at), term);
      });
    };
  }
};

// An atomic sum in global memory costs by the 32-byte sector, and a warp's four taps touch the same
// ones. So the warp first sums them in a window of shared memory. For bilinear sampling, and teams
// of one.
template <typename Real>
struct WindowedScatter {
  static constexpr int kHeight = 10;
  static constexpr int kWidth = 16;

  View<Real, 4> sums;

  // A window brings one term to a place for the whole warp, and pixels that crowd together mostly
  // fit it. So more of them may count as near.
  template <typename Sample>
  __device__ static bool may_drift(const SamplingThread& thread, const Sample& sampler) {
    const bool in_window = fits(sampler.pixel(3) - corner_of(sampler));
    return warp_ballot(is_far(thread.pixel, sampler.pixel(0), (in_window ? 4 : 2) * kNearPixels)) !=
           0;
  }

  template <typename Sample>
  __device__ auto start(const SamplingThread& thread, const Sample& sampler) const {
    __shared__ Batch<Real> windows[kWarps][kHeight * kWidth];
    Batch<Real>* const window = windows[warp_index()];
    const Point corner = corner_of(sampler);
    const Point last = sampler.pixel(3) - corner;
    const bool is_within = thread.has_pixel && fits(last);
    const int cells = (1 - warp_min(is_within ? -last.y : 1)) * kWidth;
    for (int cell = lane_index(); cell < cells; cell += kWarpSize) window[cell] = {};

    // Shared memory has no atomic sum of floats. Lanes whose taps may coincide take turns.
    const int turn =
        turn_among_equals(is_within ? max(last.y, 1) * kWidth + max(last.x, 1) : -1 - lane_index());
    const int turns = 1 - warp_min(-turn);

    return [=, this, &thread, &sampler](int first, int count, const Batch<Real>& grads) {
#pragma unroll 1
      for (int now = 0; now < turns; ++now) {
#pragma unroll
        for (int tap = 0; tap < Sample::kTaps; ++tap) {
          __syncwarp();
          if (!is_within || now != turn) continue;
          const Point at = sampler.pixel(tap) - corner;
          Batch<Real> sum = window[at.y * kWidth + at.x];
#pragma unroll
          for (int i = 0; i < kBatchChannels; ++i) sum.at[i] += grads.at[i] * sampler.weight(tap);
          window[at.y * kWidth + at.x] = sum;
        }
      }
      __syncwarp();
      Real* to = sum_at(sums, thread.image, first,
                        corner + Point{lane_index() / kWidth, lane_index() % kWidth});
#pragma unroll 1
      for (int cell = lane_index(); cell < cells; cell += kWarpSize) {
        const Batch<Real> sum = window[cell];
        window[cell] = {};
#pragma unroll
        for (int i = 0; i < kBatchChannels; ++i) {
          // Nothing was added beyond the frame.
          if (i < count && sum.at[i] != 0) atomic_add(to + i * sums.strides[1], sum.at[i]);
        }
        to += kWarpSize / kWidth * sums.strides[2];
      }
      if (!is_within) GlobalScatter<Real>{sums}.start(thread, sampler)(first, count, grads);
    };
  }

 private:
  template <typename Sample>
  __device__ static Point corner_of(const Sample& sampler) {
    return {warp_min(sampler.pixel(0).y), warp_min(sampler.pixel(0).x)};
  }
  __device__ static bool fits(Point last) { return last.y < kHeight && last.x < kWidth; }

  // How many lanes before this one have the same key.
  __device__ static int turn_among_equals(int key) {
#if __CUDA_ARCH__ >= 700
    return count_before_lane(__match_any_sync(kAllLanes, key));
#else
    int turn = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      turn += (__shfl_sync(kAllLanes, key, lane) == key) & (lane < lane_index());
    }
    return turn;
#endif
  }
};

// Deterministic. Each plane has its own scale, from the largest value of its incoming gradient.
template <typename Real>
struct FixedPointScatter {
  View<FixedPointSum<Real>, 4> sums;
  MaxMagnitude<Real>* largest;
  int log2_terms;

  [[nodiscard]] __device__ FixedPointSum<Real>::Format format(int64_t image,
                                                              int64_t channel) const {
    return {largest[image * sums.sizes[1] + channel].exponent(), log2_terms};
  }

  template <typename Sample>
  __device__ auto start(const SamplingThread& thread, const Sample& sampler) const {
    return [&](int first, int count, const Batch<Real>& grads) {
      for_each_term(thread, sampler, first, count, grads, [&](int channel, Point at, Real term) {
        sum_at(sums, thread.image, channel, at)->add(term, format(thread.image, channel));
      });
    };
  }
};

}  // namespace encoding_ops::kernels::correlation
