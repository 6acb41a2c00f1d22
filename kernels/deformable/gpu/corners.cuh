// Reads and adds to a sample's corners, a few adjacent channels for each lane.
#pragma once

#include <utility>

#include "kernels/core/gpu/channel_pack.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/deformable/sample.h"

namespace encoding_ops::kernels::deformable {

template <typename Value>
using PerCorner = ChannelPack<Value, kCorners>;

// A lane adds this many channels at once: the widest atomic.
inline constexpr int kSumChannels = 4;
template <typename T>
using SumPack = ChannelPack<T, kSumChannels>;

template <typename Real>
__device__ __forceinline__ PerCorner<int> pixels_of(const Sample<Real>& sample,
                                                    const Level& level) {
  return {{sample.pixel(0, level), sample.pixel(1, level), sample.pixel(2, level),
           sample.pixel(3, level)}};
}

template <typename Real>
__device__ __forceinline__ PerCorner<Real> weights_of(const Sample<Real>& sample) {
  return {{sample.weight(0), sample.weight(1), sample.weight(2), sample.weight(3)}};
}

// The same channels of every pixel.
template <typename T>
struct Plane {
  T* first;
  uint32_t pitch_bytes;

  __device__ static Plane of(const View<T, 4>& map, int64_t image, int head, int channel) {
    return {map.data + image * map.strides[0] + as_index(head) * map.strides[2] + channel,
            static_cast<uint32_t>(map.strides[1] * sizeof(T))};
  }

  [[nodiscard]] __device__ __forceinline__ T* at(unsigned pixel) const {
    // In C++, this would move under each load's condition and take more instructions there.
    T* address;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(pixel), "r"(pitch_bytes), "l"(first));
    __builtin_assume(__isGlobal(address));
    return address;
  }
};

// kCount channels of each of kSize corners. A pixel of -1 reads as zeros.
template <typename T, int kCount = kVectorChannels<T>, int kSize = kCorners>
class Corners {
  using Real = Compute<T>;
  using Bits = std::conditional_t<kCount * sizeof(T) == 16, uint4, uint2>;

 public:
  using Values = ChannelPack<Real, kCount>;

  __device__ __forceinline__ void load(const Plane<const T>& plane,
                                       const ChannelPack<int, kSize>& pixels) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const auto* const from = reinterpret_cast<const Bits*>(plane.at(pixels.at[i]));
      bits_[i] = pixels.at[i] >= 0 ? __ldg(from) : Bits{};
    }
  }

  __device__ __forceinline__ void add_to(Values& sum,
                                         const ChannelPack<Real, kSize>& weights) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) sum.add(weights.at[i], widened(bits_[i]));
  }

  [[nodiscard]] __device__ __forceinline__ ChannelPack<Real, kSize> dots(
      const Values& other) const {
    ChannelPack<Real, kSize> result;
#pragma unroll
    for (int i = 0; i < kSize; ++i) result.at[i] = other.add_dot(0, widened(bits_[i]));
    return result;
  }

  [[nodiscard]] __device__ __forceinline__ Bits bits(int corner) const { return bits_[corner]; }

  __device__ __forceinline__ static Values widened(Bits bits) {
    Values values;
    if constexpr (sizeof(T) == 2) {
      uint32_t pairs[kCount / 2];
      memcpy(pairs, &bits, sizeof(bits));
#pragma unroll
      for (int i = 0; i < kCount; ++i) values.at[i] = widen_from_pair<T>(pairs[i / 2], i % 2);
    } else {
      memcpy(&values, &bits, sizeof(bits));
    }
    return values;
  }

  __device__ __forceinline__ static uint4 narrowed(const Values& values) {
    return ThreadVector<T>::generate([&](int i) { return values.at[i]; }).pack();
  }

 private:
  Bits bits_[kSize];
};

// Sums each corner's value over a sub-warp, and returns that of corner `lane % 4`. The first two
// steps halve the values that a lane carries, which saves two thirds of the shuffles.
template <typename Real>
__device__ __forceinline__ Real sum_corners(const Real (&values)[kCorners], int lanes) {
  const auto exchange = [](int bit, Real even, Real odd) {
    const bool is_odd = (threadIdx.x & bit) != 0;
    return (is_odd ? odd : even) + __shfl_xor_sync(kAllLanes, is_odd ? even : odd, bit);
  };
  const Real upper = exchange(1, values[0], values[1]);
  const Real lower = exchange(1, values[2], values[3]);
  Real sum = exchange(2, upper, lower);
#pragma unroll
  for (int bit = kCorners; bit < kWarpSize; bit *= 2) {
    if (bit < lanes) sum += __shfl_xor_sync(kAllLanes, sum, bit);
  }
  return sum;
}

// Sums a pack over the sub-warps of `lanes` lanes that make up `total` adjacent ones.
template <typename Real, int kCount>
__device__ __forceinline__ void sum_over_subwarps(ChannelPack<Real, kCount>& pack, int lanes,
                                                  int total) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    sum_lanes(lanes, total, pack.at[kIndex]...);
  }(std::make_index_sequence<kCount>{});
}

// `may_drift` says that the sums may get more terms than plain addition allows (drift.h).
template <typename Real>
__device__ __forceinline__ void add_atomically(Real* sums, const SumPack<Real>& terms,
                                               bool may_drift) {
  constexpr bool kIsFloat = std::is_same_v<Real, float>;
  if (kIsFloat && may_drift) return add_unbiased<kIsFloat>(sums, 1, kSumChannels, terms.at);
#if __CUDA_ARCH__ >= 900
  if constexpr (kIsFloat) {
    atomicAdd(reinterpret_cast<float4*>(sums),
              {terms.at[0], terms.at[1], terms.at[2], terms.at[3]});
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < kSumChannels; ++i) atomic_add(sums + i, terms.at[i]);
  }
}

}  // namespace encoding_ops::kernels::deformable
