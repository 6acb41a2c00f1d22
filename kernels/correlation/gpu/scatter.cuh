// The ways to sum resample2d's input gradient. A block's threads call add() for a batch of
// channels, and then all call finish_batch().
#pragma once

#include "kernels/core/atomic_sum.cuh"
#include "kernels/correlation/gpu/sampling.cuh"

namespace encoding_ops::kernels::correlation {

inline constexpr int kBatchChannels = 3;

template <typename Sum>
__device__ Sum* sum_at(const View<Sum, 4>& sums, int64_t image, int64_t channel, Point at) {
  return &sums(image, channel, 0, at.y * frame_of(sums).x + at.x);
}

template <typename Real>
struct GlobalScatter {
  View<Real, 4> sums;

  struct OfBlock {
    const GlobalScatter& scatter;
    int64_t image;

    __device__ void add(int64_t channel, int /*in_batch*/, Point at, Real value) const {
      add_atomically(sum_at(scatter.sums, image, channel, at), value);
    }
    __device__ void finish_batch(int64_t /*first_channel*/) const {}
  };

  __device__ OfBlock start(int64_t image, Point /*centre*/) const { return {*this, image}; }
};

// The L2 cache adds about one sector per cycle and slice, and a warp's taps touch many. So a block
// first sums in shared memory, in a window around where its centre goes. For aligned planes.
struct WindowedScatter {
  static constexpr int kWidth = 64;
  static constexpr int kHeight = 48;
  static constexpr int kQuads = kHeight * kWidth / 4;

  View<float, 4> sums;

  struct OfBlock {
    const WindowedScatter& scatter;
    int64_t image;
    Point corner;
    float4* window;

    __device__ void add(int64_t channel, int in_batch, Point at, float value) const {
      const Point within = at - corner;
      if (unsigned(within.y) < kHeight && unsigned(within.x) < kWidth) {
        float* const plane = &window[in_batch * kQuads].x;
        atomicAdd(plane + within.y * kWidth + within.x, value);
      } else {
        add_atomically(sum_at(scatter.sums, image, channel, at), value);
      }
    }

    __device__ void finish_batch(int64_t first_channel) const {
      __syncthreads();
      for (int quad = threadIdx.x; quad < kQuads; quad += blockDim.x) {
        const Point at = corner + Point{quad * 4 / kWidth, quad * 4 % kWidth};
#pragma unroll
        for (int i = 0; i < kBatchChannels; ++i) {
          const float4 four = window[i * kQuads + quad];
          // Nothing was added beyond the frame or the last channel.
          if (four.x == 0 && four.y == 0 && four.z == 0 && four.w == 0) continue;
          add_atomically(sum_at(scatter.sums, image, first_channel + i, at), four);
          window[i * kQuads + quad] = {};
        }
      }
      __syncthreads();
    }
  };

  __device__ OfBlock start(int64_t image, Point centre) const {
    __shared__ float4 window[kBatchChannels * kQuads];
    for (int i = threadIdx.x; i < kBatchChannels * kQuads; i += blockDim.x) window[i] = {};
    __syncthreads();
    return {*this, image, {centre.y - kHeight / 2, (centre.x - kWidth / 2 + 2) & ~3}, window};
  }
};

// Deterministic. Each plane has its own scale, from the largest value of its incoming gradient.
template <typename Real>
struct FixedPointScatter {
  View<FixedPointSum<Real>, 4> sums;
  Largest<Real>* largest;
  int log2_terms;

  [[nodiscard]] __device__ FixedPointSum<Real>::Format format(int64_t image,
                                                              int64_t channel) const {
    return {largest[image * sums.sizes[1] + channel].exponent(), log2_terms};
  }

  struct OfBlock {
    const FixedPointScatter& scatter;
    int64_t image;

    __device__ void add(int64_t channel, int /*in_batch*/, Point at, Real value) const {
      sum_at(scatter.sums, image, channel, at)->add(value, scatter.format(image, channel));
    }
    __device__ void finish_batch(int64_t /*first_channel*/) const {}
  };

  __device__ OfBlock start(int64_t image, Point /*centre*/) const { return {*this, image}; }
};

}  // namespace encoding_ops::kernels::correlation
