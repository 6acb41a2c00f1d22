// A thread's access to the channels of one pixel, a *pack* at a time, with any strides.
#pragma once

#include "kernels/core/any_view.h"
#include "kernels/core/frame.h"
#include "kernels/core/gpu/atomic_sum.cuh"
#include "kernels/core/gpu/memory_access.cuh"

namespace encoding_ops::kernels {

// One access to shared memory moves a pack.
template <typename T>
inline constexpr int kPackLanes = 16 / sizeof(Compute<T>);

template <typename T, int kLanes = kPackLanes<T>>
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

// An index that is not negative multiplies a 64-bit stride in half the instructions.
__device__ __forceinline__ unsigned as_index(int value) { return static_cast<unsigned>(value); }

template <typename T>
__device__ __forceinline__ T* plus_bytes(T* pointer, uint64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + bytes);
}

// Whether each of a pixel's packs is one aligned vector. An absent map does not object.
template <typename T>
bool has_vectors(const View<T, 4>& map) {
  const auto is_whole = [](int64_t count) { return count % kPackLanes<T> == 0; };
  return !map || (map.strides[1] == 1 && is_aligned(map.data, kPackLanes<T> * sizeof(T)) &&
                  is_whole(map.sizes[1]) && is_whole(map.strides[0]) && is_whole(map.strides[2]) &&
                  is_whole(map.strides[3]));
}

// Calls run.operator()<kVectors>(). Doubles are not worth a second kernel, nor is a single pack.
template <typename Run, typename T, typename... Others>
void for_layout(const Run& run, const View<T, 4>& first, const Others&... others) {
  if constexpr (sizeof(T) < 8) {
    if (first.sizes[1] > kPackLanes<T> && has_vectors(first) && (has_vectors(others) && ...))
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
  static constexpr int kLanes = kPackLanes<T>;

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

  // At least one channel is left.
  __device__ __forceinline__ void add(T* to, int left, const ChannelPack<Real>& pack) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (kVectors) {
      atomicAdd(reinterpret_cast<float4*>(to), {pack.at[0], pack.at[1], pack.at[2], pack.at[3]});
    } else
#endif
    {
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        add_atomically_if(i == 0 || i < left, plus_bytes(to, i * channel_bytes()), pack.at[i]);
    }
  }

 private:
  [[nodiscard]] __device__ uint64_t channel_bytes() const {
    return kVectors ? sizeof(T) : bytes_[1];
  }

  T* data_;
  uint64_t bytes_[4];
};

// Calls use(pointer to the element) with its stored type, unless the map is absent.
template <typename Real, typename Use>
__device__ __forceinline__ void with_element(const AnyMap<Real>& map, int image, int channel,
                                             Point at, const Use& use) {
  map.with_pointer(use, as_index(image), as_index(channel), as_index(at.y), as_index(at.x));
}

// How far a pixel is from the first one of its plane.
template <typename Real>
__device__ __forceinline__ int64_t offset_in_plane(const AnyMap<Real>& map, Point at) {
  return as_index(at.y) * map.stride(2) + as_index(at.x) * map.stride(3);
}

// The first channels of a pixel. An absent map leaves `values` as they are.
template <typename Real, int kCount>
__device__ __forceinline__ void load_pixel(const AnyMap<const Real>& map, int image, Point at,
                                           Real (&values)[kCount]) {
  with_element(map, image, 0, at, [&](const auto* from) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = widen(from[i * map.stride(1)]);
  });
}

// An absent map takes nothing.
template <typename Real, int kCount>
__device__ __forceinline__ void store_pixel(const AnyMap<Real>& map, int image, Point at,
                                            const Real (&values)[kCount]) {
  with_element(map, image, 0, at, [&]<typename T>(T* to) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i * map.stride(1)] = narrow<T>(values[i]);
  });
}

// Of a contiguous map.
template <typename T>
__device__ __forceinline__ T* plane_of(const View<T, 4>& map, int image, int channel = 0) {
  return map.data + as_index(image) * map.strides[0] + as_index(channel) * map.strides[1];
}

}  // namespace encoding_ops::kernels
