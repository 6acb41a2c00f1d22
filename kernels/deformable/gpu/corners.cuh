// Reads and adds to a sample's corners, a few adjacent channels for each lane.
#pragma once

#include "kernels/core/gpu/channel_pack.cuh"
#include "kernels/core/gpu/thread_vector.cuh"
#include "kernels/deformable/gpu/load_if_inside.cuh"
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
    // The compiler would take the address apart again, into three instructions.
    T* address;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(pixel), "r"(pitch_bytes), "l"(first));
    __builtin_assume(__isGlobal(address));
    return address;
  }
};

// kCount channels of each corner. One outside the frame is neither loaded nor used. Predicating
// both takes fewer instructions than filling it with zeros.
template <typename T, int kCount = kVectorChannels<T>>
class Corners {
  using Real = Compute<T>;
  using Bits = std::conditional_t<kCount * sizeof(T) == 16, uint4, uint2>;

 public:
  using Values = ChannelPack<Real, kCount>;

  __device__ __forceinline__ void load(const Plane<const T>& plane, const PerCorner<int>& pixels) {
    pixels_ = pixels;
#pragma unroll
    for (int i = 0; i < kCorners; ++i) load_if_inside(bits_[i], plane.at(pixels.at[i]), pixels.at[i]);
  }

  __device__ __forceinline__ void add_to(Values& sum, const PerCorner<Real>& weights) const {
#pragma unroll
    for (int i = 0; i < kCorners; ++i) {
      const Values values = widened(bits_[i]);
      if (pixels_.at[i] >= 0) sum.add(weights.at[i], values);
    }
  }

  [[nodiscard]] __device__ __forceinline__ PerCorner<Real> dots(const Values& other) const {
    PerCorner<Real> result;
#pragma unroll
    for (int i = 0; i < kCorners; ++i) {
      const Real dot = other.add_dot(0, widened(bits_[i]));
      result.at[i] = pixels_.at[i] >= 0 ? dot : 0;
    }
    return result;
  }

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
  PerCorner<int> pixels_;
  Bits bits_[kCorners];
};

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
