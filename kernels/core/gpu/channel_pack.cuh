// Reads and writes a pixel's channels in place, with any strides. A thread takes one *pack* at a
// time: the channels that fill a 16-byte vector once widened (four floats or two doubles).
#pragma once

#include "kernels/core/gpu/maps.cuh"
#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/unbiased_sum.cuh"
#include "kernels/core/gpu/vectors.h"

namespace encoding_ops::kernels {

// Sized for the compute type, so that a widened pack is one access to shared memory.
template <typename T>
inline constexpr int kPackSize = kVectorChannels<Compute<T>>;

template <typename T, int kVecSize = kPackSize<T>>
struct alignas(std::min<size_t>(kVecSize * sizeof(T), kVectorBytes)) ChannelPack {
  using Real = Compute<T>;

  T at[kVecSize];

  // This stalls until the pack's load arrives, so issue all independent loads before calling it.
  [[nodiscard]] __device__ __forceinline__ ChannelPack<Real, kVecSize> widened() const {
    ChannelPack<Real, kVecSize> result;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) result.at[i] = widen(at[i]);
    return result;
  }

  // Cut short, or padded with zeros.
  template <int kNewSize>
  [[nodiscard]] __device__ __forceinline__ ChannelPack<T, kNewSize> resized() const {
    ChannelPack<T, kNewSize> result{};
#pragma unroll
    for (int i = 0; i < kNewSize && i < kVecSize; ++i) result.at[i] = at[i];
    return result;
  }

  [[nodiscard]] __device__ __forceinline__ ChannelPack times(Real weight) const {
    ChannelPack result;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) result.at[i] = at[i] * weight;
    return result;
  }

  // this += weight * other
  __device__ __forceinline__ void add(Real weight, const ChannelPack& other) {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) at[i] += weight * other.at[i];
  }

  // Returns sum + dot(this, other).
  [[nodiscard]] __device__ __forceinline__ Real add_dot(Real sum, const ChannelPack& other) const {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) sum += at[i] * other.at[i];
    return sum;
  }
};

template <typename T>
__device__ __forceinline__ T* plus_bytes(T* pointer, uint64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + bytes);
}

// Calls body.operator()<kVectorized>(), with true if a pack is one aligned access in every map that
// is present. Doubles, and maps with a single pack per pixel, always get false: they are not worth
// a second kernel.
template <typename Body, typename T, typename... Others>
void for_layout(const Body& body, const View<T, 4>& first, const Others&... others) {
  if constexpr (sizeof(T) < 8) {
    const auto is_vectorized = [](const auto& map) {
      return !map || has_vectors(map, 1, kPackSize<T>);
    };
    if (first.sizes[1] > kPackSize<T> && is_vectorized(first) && (is_vectorized(others) && ...))
      return body.template operator()<true>();
  }
  body.template operator()<false>();
}

// A (B, C, H, W) map that is accessed a pack at a time: with one instruction if kVectorized, and
// otherwise with a predicated one per channel. Each access takes the address of the pack's first
// channel, and the number of channels `remaining` from there.
template <typename T, bool kVectorized>
class PackMap {
  using Real = Compute<T>;

 public:
  using Stored = ChannelPack<std::remove_const_t<T>>;
  static constexpr int kVecSize = kPackSize<T>;

  // For PixelTiles::own_interleaved(), a pack's channels are `interleave` apart.
  // NOLINTNEXTLINE(misc-explicit-constructor): it only changes the unit of the strides
  PackMap(const View<T, 4>& view, int interleave = 1)
      : data_(view.data), element_bytes_(interleave * view.strides[1] * sizeof(T)) {
    for (int dim = 0; dim < 4; ++dim) byte_strides_[dim] = view.strides[dim] * sizeof(T);
  }

  __device__ explicit operator bool() const { return data_ != nullptr; }

  [[nodiscard]] __device__ __forceinline__ T* address(int image, int channel, Point at) const {
    return plus_bytes(data_, as_index(image) * byte_strides_[0] +
                                 as_index(channel) * (kVectorized ? sizeof(T) : byte_strides_[1]) +
                                 as_index(at.y) * byte_strides_[2] +
                                 as_index(at.x) * byte_strides_[3]);
  }
  [[nodiscard]] __device__ T* after_packs(T* from, int count) const {
    return plus_bytes(from, count * kVecSize * channel_bytes());
  }
  // These two step to the next row and the next column, if `moves`.
  [[nodiscard]] __device__ T* below_if(bool moves, T* from) const {
    return moves ? plus_bytes(from, byte_strides_[2]) : from;
  }
  [[nodiscard]] __device__ T* beside_if(bool moves, T* from) const {
    return moves ? plus_bytes(from, byte_strides_[3]) : from;
  }

  // Elements past the last channel are zero.
  [[nodiscard]] __device__ __forceinline__ Stored load(const T* from, int remaining,
                                                       bool predicate = true) const {
    Stored result{};
    if constexpr (kVectorized) {
      if (predicate && remaining > 0) result = *reinterpret_cast<const Stored*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i)
        result.at[i] =
            load_or_zero(predicate && i < remaining, plus_bytes(from, i * channel_bytes()));
    }
    return result;
  }

  __device__ __forceinline__ void store(T* to, int remaining, const ChannelPack<Real>& pack,
                                        bool predicate = true) const {
    Stored values;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) values.at[i] = narrow<T>(pack.at[i]);
    if constexpr (kVectorized) {
      if (predicate && remaining > 0) *reinterpret_cast<Stored*>(to) = values;
    } else {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i)
        store_if(predicate && i < remaining, plus_bytes(to, i * channel_bytes()), values.at[i]);
    }
  }

  // Adds atomically; `remaining` is at least 1. Terms `from_far` may be numerous enough to make the
  // sum drift (drift.h), so they take the slower, unbiased addition.
  __device__ __forceinline__ void add(T* to, int remaining, const ChannelPack<Real>& pack,
                                      bool from_far) const {
    if (from_far)
      return add_unbiased<kVectorized>(to, channel_bytes() / sizeof(T), remaining, pack.at);
#if __CUDA_ARCH__ >= 900
    if constexpr (kVectorized) {
      atomicAdd(reinterpret_cast<float4*>(to), {pack.at[0], pack.at[1], pack.at[2], pack.at[3]});
    } else
#endif
    {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i)
        atomic_add_if(i == 0 || i < remaining, plus_bytes(to, i * channel_bytes()), pack.at[i]);
    }
  }

  // The same, for a map that may be NHWC without whole vectors. There each of a pack's atomics
  // would pay for the same sector, so two aligned channels share one where the GPU allows.
  __device__ __forceinline__ void add_in_pairs(T* to, int remaining, const ChannelPack<Real>& pack,
                                               bool from_far) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (std::is_same_v<T, float>) {
      if (channel_bytes() == sizeof(T) && remaining >= kVecSize && !from_far) {
        const auto add_two = [&](int i) {
          atomicAdd(reinterpret_cast<float2*>(to + i), {pack.at[i], pack.at[i + 1]});
        };
        if (is_aligned(to, sizeof(float2))) {
          add_two(0);
          add_two(2);
        } else {
          atomic_add(to, pack.at[0]);
          add_two(1);
          atomic_add(to + 3, pack.at[3]);
        }
        return;
      }
    }
#endif
    add(to, remaining, pack, from_far);
  }

 private:
  // From one of a pack's channels to the next.
  [[nodiscard]] __device__ uint64_t channel_bytes() const {
    return kVectorized ? sizeof(T) : element_bytes_;
  }

  T* data_;
  uint64_t element_bytes_;
  uint64_t byte_strides_[4];
};

}  // namespace encoding_ops::kernels
