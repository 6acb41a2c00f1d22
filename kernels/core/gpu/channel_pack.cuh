// A thread's access to the channels of one pixel, with any strides. It takes a *pack* at a time: as
// many channels as fill a piece once they are widened.
#pragma once

#include "kernels/core/gpu/maps.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/unbiased_sum.cuh"
#include "kernels/core/gpu/vectors.h"

namespace encoding_ops::kernels {

// One access to shared memory moves a pack.
template <typename T>
inline constexpr int kPackSize = kVectorChannels<Compute<T>>;

template <typename T, int kLanes = kPackSize<T>>
struct alignas(kLanes * sizeof(T)) ChannelPack {
  using Real = Compute<T>;

  T at[kLanes];

  // This waits for a load, so it comes after all the loads that should be in flight together.
  [[nodiscard]] __device__ __forceinline__ ChannelPack<Real, kLanes> widened() const {
    ChannelPack<Real, kLanes> result;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) result.at[i] = widen(at[i]);
    return result;
  }

  __device__ __forceinline__ void add(Real weight, const ChannelPack& other) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) at[i] += weight * other.at[i];
  }

  [[nodiscard]] __device__ __forceinline__ Real add_dot(Real sum, const ChannelPack& other) const {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) sum += at[i] * other.at[i];
    return sum;
  }
};

template <typename T>
__device__ __forceinline__ T* plus_bytes(T* pointer, uint64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + bytes);
}

// Calls run.operator()<kVectors>(): whether each pack is one aligned vector in all maps that are
// present. Doubles are not worth a second kernel, nor is a single pack.
template <typename Run, typename T, typename... Others>
void for_layout(const Run& run, const View<T, 4>& first, const Others&... others) {
  if constexpr (sizeof(T) < 8) {
    const auto allows = [](const auto& map) { return !map || has_vectors(map, 1, kPackSize<T>); };
    if (first.sizes[1] > kPackSize<T> && allows(first) && (allows(others) && ...))
      return run.template operator()<true>();
  }
  run.template operator()<false>();
}

// Each access takes the address of its first channel, and the number of channels left from there.
template <typename T, bool kVectors>
class PackMap {
  using Real = Compute<T>;

 public:
  using Stored = ChannelPack<std::remove_const_t<T>>;
  static constexpr int kLanes = kPackSize<T>;

  // NOLINTNEXTLINE(misc-explicit-constructor): it only changes the unit of the strides
  PackMap(const View<T, 4>& view) : data_(view.data) {
    for (int dim = 0; dim < 4; ++dim) bytes_[dim] = view.strides[dim] * sizeof(T);
  }

  __device__ explicit operator bool() const { return data_ != nullptr; }

  [[nodiscard]] __device__ __forceinline__ T* address(int image, int channel, Point at) const {
    return plus_bytes(data_, as_index(image) * bytes_[0] + as_index(channel) * channel_bytes() +
                                 as_index(at.y) * bytes_[2] + as_index(at.x) * bytes_[3]);
  }
  [[nodiscard]] __device__ T* after_packs(T* from, int count) const {
    return plus_bytes(from, count * kLanes * channel_bytes());
  }
  [[nodiscard]] __device__ T* below_if(bool moves, T* from) const {
    return moves ? plus_bytes(from, bytes_[2]) : from;
  }
  [[nodiscard]] __device__ T* beside_if(bool moves, T* from) const {
    return moves ? plus_bytes(from, bytes_[3]) : from;
  }

  // Lanes past the last channel are zero.
  [[nodiscard]] __device__ __forceinline__ Stored load(const T* from, int left,
                                                       bool wanted = true) const {
    Stored result{};
    if constexpr (kVectors) {
      if (wanted && left > 0) result = *reinterpret_cast<const Stored*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        result.at[i] = load_or_zero(wanted && i < left, plus_bytes(from, i * channel_bytes()));
    }
    return result;
  }

  __device__ __forceinline__ void store(T* to, int left, const ChannelPack<Real>& pack,
                                        bool wanted = true) const {
    Stored values;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values.at[i] = narrow<T>(pack.at[i]);
    if constexpr (kVectors) {
      if (wanted && left > 0) *reinterpret_cast<Stored*>(to) = values;
    } else {
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        store_if(wanted && i < left, plus_bytes(to, i * channel_bytes()), values.at[i]);
    }
  }

  // At least one channel is left. drift.h explains `from_far`.
  __device__ __forceinline__ void add(T* to, int left, const ChannelPack<Real>& pack,
                                      bool from_far) const {
    if (from_far) return add_unbiased<kVectors>(to, channel_bytes() / sizeof(T), left, pack.at);
#if __CUDA_ARCH__ >= 900
    if constexpr (kVectors) {
      atomicAdd(reinterpret_cast<float4*>(to), {pack.at[0], pack.at[1], pack.at[2], pack.at[3]});
    } else
#endif
    {
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        atomic_add_if(i == 0 || i < left, plus_bytes(to, i * channel_bytes()), pack.at[i]);
    }
  }

 private:
  [[nodiscard]] __device__ uint64_t channel_bytes() const {
    return kVectors ? sizeof(T) : bytes_[1];
  }

  T* data_;
  uint64_t bytes_[4];
};

}  // namespace encoding_ops::kernels
