// Addressing, loading and storing single pixels and planes of (B, C, H, W) maps.
#pragma once

#include "kernels/core/any_view.h"
#include "kernels/core/context.h"
#include "kernels/core/frame.h"

namespace encoding_ops::kernels {

template <typename Real>
ENCODING_HOST_DEVICE Point frame_of(const AnyMap<Real>& map) {
  return {static_cast<int>(map.size(2)), static_cast<int>(map.size(3))};
}

// Views `memory` as a dense NCHW map.
template <typename T>
View<T, 4> dense_map(T* memory, int64_t images, int64_t channels, Point frame) {
  const int64_t pixels = int64_t{frame.y} * frame.x;
  return {memory, {images, channels, frame.y, frame.x}, {channels * pixels, pixels, frame.x, 1}};
}

// An uninitialised one in scratch memory.
template <typename T>
View<T, 4> scratch_map(const CudaContext& context, int64_t images, int64_t channels, Point frame) {
  return dense_map(context.scratch<T>(images * channels * frame.y * frame.x), images, channels,
                   frame);
}

// For a non-negative index. Unsigned, it multiplies a 64-bit stride in half the instructions.
__device__ __forceinline__ unsigned as_index(int value) { return static_cast<unsigned>(value); }

// Calls use(pointer to the element) with its stored type, unless the map is absent.
template <typename Real, typename Use>
__device__ __forceinline__ void with_element(const AnyMap<Real>& map, int image, int channel,
                                             Point at, const Use& use) {
  map.with_pointer(use, as_index(image), as_index(channel), as_index(at.y), as_index(at.x));
}

// In elements, from the first pixel of the plane.
template <typename Real>
__device__ __forceinline__ int64_t offset_in_plane(const AnyMap<Real>& map, Point at) {
  return as_index(at.y) * map.stride(2) + as_index(at.x) * map.stride(3);
}

// Loads a pixel's first kCount channels. An absent map leaves `values` unchanged.
template <typename Real, int kCount>
__device__ __forceinline__ void load_pixel(const AnyMap<const Real>& map, int image, Point at,
                                           Real (&values)[kCount]) {
  with_element(map, image, 0, at, [&](const auto* from) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = widen(from[i * map.stride(1)]);
  });
}

// Stores a pixel's first kCount channels, unless the map is absent.
template <typename Real, int kCount>
__device__ __forceinline__ void store_pixel(const AnyMap<Real>& map, int image, Point at,
                                            const Real (&values)[kCount]) {
  with_element(map, image, 0, at, [&]<typename T>(T* to) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i * map.stride(1)] = narrow<T>(values[i]);
  });
}

template <typename T, int kCount>
__device__ __forceinline__ void store_pixel(const MixedView<T, 4>& map, int64_t image, Point at,
                                            const Compute<T> (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) map.set(values[i], image, i, at.y, at.x);
}

// The start of one plane of a dense NCHW map.
template <typename T>
__device__ __forceinline__ T* plane_of(const View<T, 4>& map, int image, int channel = 0) {
  return map.data + as_index(image) * map.strides[0] + as_index(channel) * map.strides[1];
}

}  // namespace encoding_ops::kernels
