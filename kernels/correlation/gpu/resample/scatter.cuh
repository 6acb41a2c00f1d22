// The ways to scatter resample2d's input gradient.
//
// Each has a start() that returns add(first channel, count, their output gradients), which all
// lanes of a warp must call together. If may_drift() says that a warp's float32 sums could drift
// (drift.h), the warp uses UnbiasedScatter instead. GlobalScatter and PrivatizedScatter add to
// FloatingSums, or in deterministic mode to FixedPointSums.
#pragma once

#include "kernels/core/gpu/channel_pack.cuh"
#include "kernels/core/gpu/unbiased_sum.cuh"
#include "kernels/correlation/gpu/resample/fixed_point_sums.cuh"
#include "kernels/correlation/gpu/resample/sampling.cuh"

namespace encoding_ops::kernels::correlation {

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

// Calls add(pixel, terms) for the bilinear taps of the lanes that take part. All lanes of a warp
// call this together, for the same channels. Global atomics cost by the 32-byte sector, and a
// pixel's left and right taps mostly share one. So a pair of lanes takes its two pixels in turn,
// each lane one column, which halves the cost when no two pixels land together.
template <typename SamplerType, typename Real, int kBatch, typename Add>
__device__ __forceinline__ void for_each_paired_tap(const SamplerType& sampler, bool takes_part,
                                                    const ChannelPack<Real, kBatch>& grads,
                                                    const Add& add) {
  const unsigned taking_part = warp_ballot(takes_part);
  if (taking_part == 0) return;
  const int column = lane_index() % 2;
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    const int owner = lane_index() - column + turn;
    const SamplerType taps = sampler.of_lane(owner);
    ChannelPack<Real, kBatch> owner_grads;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) owner_grads.at[i] = __shfl_sync(kAllLanes, grads.at[i], owner);
    if ((taking_part >> owner & 1) == 0) continue;
#pragma unroll
    for (int row = 0; row < 2; ++row)
      add(taps.pixel(2 * row + column), owner_grads.times(taps.weight(2 * row + column)));
  }
}

// Atomics whose rounding errors cancel on average (unbiased_sum.cuh).
template <Tiling kTiling>
struct UnbiasedScatter {
  View<float, 4> sums;

  template <typename SamplerType>
  __device__ auto start(const SamplingThread& thread, const SamplerType& sampler) const {
    return [&](int first, int count, const auto& grads) {
      const auto add = [&](Point at, const auto& terms) {
        add_unbiased(sum_at(sums, thread.image, first, at), thread.subwarp_size * sums.strides[1],
                     count, terms.at);
      };
      if constexpr (kTiling == Tiling::kWholeWarps) {
        for_each_paired_tap(sampler, thread.has_pixel, grads, add);
      } else if (thread.has_pixel) {
        sampler.for_each_distinct_tap([&](int tap, float weight) {
          sampler.for_each_pixel(tap, [&](Point at) { add(at, grads.times(weight)); });
        });
      }
    };
  }
};

// For the flow's gradient alone.
template <int kChannels>
struct NoScatter {
  static constexpr int kBatch = kChannels;
  static constexpr Tiling kTiling = Tiling::kWholeWarps;
  static constexpr bool kCanDrift = false;

  template <typename SamplerType>
  __device__ auto start(const SamplingThread& /*thread*/, const SamplerType& /*sampler*/) const {
    return [](int /*first*/, int /*count*/, const auto& /*grads*/) {};
  }
};

// One global atomic for each term, unless `sums` is absent.
template <typename Sums, Tiling kAssumed = Tiling::kAny>
struct GlobalScatter {
  using Real = Sums::Real;
  static constexpr int kBatch = kBatchChannels;
  static constexpr Tiling kTiling = kAssumed;
  static constexpr bool kCanDrift = std::is_same_v<Sums, FloatingSums<float>>;

  Sums sums;

  // With a kernel_size above 1, even nearby pixels add too many terms to one sum.
  template <typename SamplerType>
  __device__ bool may_drift(const SamplingThread& thread, const SamplerType& sampler) const {
    if (!sums) return false;
    return SamplerType::kSumsBoxes ||
           (can_drift(frame_of(sums)) && warp_ballot(is_far(thread.pixel, sampler.pixel(0))) != 0);
  }

  template <typename SamplerType>
  __device__ auto start(const SamplingThread& thread, const SamplerType& sampler) const {
    return [&](int first, int count, const ChannelPack<Real, kBatch>& grads) {
      if (!sums || !thread.has_pixel) return;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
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
// memory, and then flushes it with one atomic for each pixel and channel. Taps that fall outside
// the buffer are added directly. The buffer's sums have a fixed order, so they suit the
// deterministic mode too.
template <typename Sums, int kChannels>
struct PrivatizedScatter {
  using Real = Sums::Real;
  static constexpr int kBatch = kChannels;
  static constexpr Tiling kTiling = Tiling::kWholeWarps;
  static constexpr bool kCanDrift = std::is_same_v<Sums, FloatingSums<float>>;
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
    __shared__ ChannelPack<Real, kBatch> buffers[kWarps][kHeight * kWidth];
    ChannelPack<Real, kBatch>* const buffer = buffers[warp_index()];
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

    return
        [=, this, &thread, &sampler](int first, int count, const ChannelPack<Real, kBatch>& grads) {
#pragma unroll 1
          for (int now = 0; now < turns; ++now) {
#pragma unroll
            for (int tap = 0; tap < SamplerType::kTaps; ++tap) {
              __syncwarp();
              if (!in_buffer || now != turn) continue;
              const Point at = sampler.pixel(tap) - corner;
              ChannelPack<Real, kBatch> sum = buffer[at.y * kWidth + at.x];
#pragma unroll
              for (int i = 0; i < kBatch; ++i) sum.at[i] += grads.at[i] * sampler.weight(tap);
              buffer[at.y * kWidth + at.x] = sum;
            }
          }
          __syncwarp();
          typename Sums::Format formats[kBatch];
#pragma unroll
          for (int i = 0; i < kBatch; ++i)
            formats[i] = sums.format(thread.image, i < count ? first + i : first);
          const auto add = [&](auto* first_sum, const ChannelPack<Real, kBatch>& terms) {
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
              // Cells beyond the frame are still zero, so this test also keeps the atomic in
              // bounds.
              if (i < count && terms.at[i] != 0)
                Sums::add(first_sum + i * sums.strides[1], terms.at[i], formats[i]);
            }
          };
          if (kBatch == kBatchChannels && sums.strides[1] == 1 && sums.sizes[1] >= kBatch) {
            flush_by_channel(buffer, cells, corner, thread.image, first, count);
          } else {
            auto* to = sum_at(sums, thread.image, first,
                              corner + Point{lane_index() / kWidth, lane_index() % kWidth});
#pragma unroll 1
            for (int cell = lane_index(); cell < cells; cell += kWarpSize) {
              const ChannelPack<Real, kBatch> sum = buffer[cell];
              buffer[cell] = {};
              add(to, sum);
              to += kWarpSize / kWidth * sums.strides[2];
            }
          }
          for_each_paired_tap(sampler, thread.has_pixel && !in_buffer, grads,
                              [&](Point at, const ChannelPack<Real, kBatch>& terms) {
                                add(sum_at(sums, thread.image, first, at), terms);
                              });
        };
  }

 private:
  // In NHWC, adjacent lanes take the channels of one cell, which share a sector.
  __device__ __forceinline__ void flush_by_channel(ChannelPack<Real, kBatch>* buffer, int cells,
                                                   Point corner, int64_t image, int first,
                                                   int count) const {
    const int i = lane_index() % kBatch;
    if (i >= count) return;
    const auto format = sums.format(image, first + i);
    auto* const origin = sum_at(sums, image, first + i, corner);
#pragma unroll 2
    for (unsigned cell = lane_index() / kBatch; cell < as_index(cells);
         cell += kWarpSize / kBatch) {
      const Real sum = buffer[cell].at[i];
      buffer[cell].at[i] = 0;
      if (sum != 0)
        Sums::add(origin + cell / kWidth * sums.strides[2] + cell % kWidth * sums.strides[3], sum,
                  format);
    }
  }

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
