// A thread's access to the channels of one pixel, a *pack* at a time, with any strides.
#pragma once

#include "kernels/core/any_view.h"
#include "kernels/core/atomic_sum.cuh"
#include "kernels/core/frame.h"
#include "kernels/core/memory_access.cuh"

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

// Each access takes the address of its first channel, and the number of channels left from there.
template <typename T>
class PackMap {
  using Element = std::remove_const_t<T>;
  using Real = Compute<T>;

 public:
  using Stored = ChannelPack<Element>;
  static constexpr int kLanes = kPackLanes<T>;

  PackMap() = default;
  // NOLINTNEXTLINE(misc-explicit-constructor): it only looks at the strides
  PackMap(const View<T, 4>& view) : view_(view) {
    const auto is_whole = [](int64_t count) { return count % kLanes == 0; };
    has_vectors_ = view.strides[1] == 1 && is_aligned(view.data, sizeof(Stored)) &&
                   is_whole(view.sizes[1]) && is_whole(view.strides[0]) &&
                   is_whole(view.strides[2]) && is_whole(view.strides[3]);
  }

  ENCODING_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(view_); }
  [[nodiscard]] __device__ Point frame() const { return frame_of(view_); }
  [[nodiscard]] __device__ int64_t pack_stride() const { return kLanes * view_.strides[1]; }

  [[nodiscard]] __device__ __forceinline__ T* address(int64_t image, int channel, Point at) const {
    return &view_(image, channel, at.y, at.x);
  }

  // Lanes past the last channel are zero.
  [[nodiscard]] __device__ __forceinline__ Stored load(const T* from, int left) const {
    Stored result{};
    if (has_vectors_) {
      if (left > 0) result = *reinterpret_cast<const Stored*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        result.at[i] = load_or_zero(i < left, from + i * view_.strides[1]);
    }
    return result;
  }

  __device__ __forceinline__ void store(T* to, int left, const ChannelPack<Real>& pack) const {
    Stored values;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values.at[i] = narrow<T>(pack.at[i]);
    if (has_vectors_) {
      if (left > 0) *reinterpret_cast<Stored*>(to) = values;
    } else {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) store_if(i < left, to + i * view_.strides[1], values.at[i]);
    }
  }

  __device__ __forceinline__ void add(T* to, int left, const ChannelPack<Real>& pack) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (std::is_same_v<T, float>) {
      if (has_vectors_) {
        atomicAdd(reinterpret_cast<float4*>(to), {pack.at[0], pack.at[1], pack.at[2], pack.at[3]});
        return;
      }
    }
#endif
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      add_atomically_if(i < left, to + i * view_.strides[1], pack.at[i]);
  }

 private:
  View<T, 4> view_;
  bool has_vectors_ = false;
};

// The first channels of a pixel. An absent map leaves `values` as they are.
template <typename Real, int kCount>
__device__ __forceinline__ void load_pixel(const AnyMap<const Real>& map, int64_t image, Point at,
                                           Real (&values)[kCount]) {
  const auto load = [&](const auto* from) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = widen(from[i * map.stride(1)]);
  };
  map.with_pointer(load, image, 0, at.y, at.x);
}

// An absent map takes nothing.
template <typename Real, int kCount>
__device__ __forceinline__ void store_pixel(const AnyMap<Real>& map, int64_t image, Point at,
                                            const Real (&values)[kCount]) {
  const auto store = [&]<typename T>(T* to) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i * map.stride(1)] = narrow<T>(values[i]);
  };
  map.with_pointer(store, image, 0, at.y, at.x);
}

}  // namespace encoding_ops::kernels
