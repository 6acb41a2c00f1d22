// The buffer that a scatter adds to atomically. A 16-bit result would round at every addition, so
// it is accumulated in float32 scratch memory and rounded once.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/integer.h"
#include "kernels/core/view.h"

namespace encoding_ops::kernels {
namespace detail {

inline constexpr int kNarrowThreads = 256;

// A thread rounds four sums. The wide accesses are aligned because `sums` is scratch memory and
// `result` a newly allocated tensor.
template <typename T>
__global__ void narrow_kernel(const float* sums, T* result, int64_t count) {
  const int64_t first = 4 * (int64_t{blockIdx.x} * kNarrowThreads + threadIdx.x);
  if (first + 4 <= count) {
    const auto four = *reinterpret_cast<const float4*>(sums + first);
    *reinterpret_cast<uint2*>(result + first) = {narrow_pair<T>(four.x, four.y),
                                                 narrow_pair<T>(four.z, four.w)};
  } else {
    for (int64_t i = first; i < count; ++i) result[i] = narrow<T>(sums[i]);
  }
}

}  // namespace detail

// Views `memory` as a dense map with the sizes and layout (NHWC or NCHW) of `like`.
template <typename Sum, typename T>
View<Sum, 4> dense_like(Sum* memory, const View<T, 4>& like) {
  const auto [images, channels, height, width] = like.sizes;
  const int64_t pixel_stride = like.strides[1] == 1 ? channels : 1;
  return {memory,
          {images, channels, height, width},
          {channels * height * width, like.strides[1] == 1 ? 1 : height * width,
           width * pixel_stride, pixel_stride}};
}

// The same, zeroed.
template <typename Sum, typename T>
View<Sum, 4> zero_sums(const CudaContext& context, Sum* memory, const View<T, 4>& like) {
  const View<Sum, 4> sums = dense_like(memory, like);
  zeroed(context, memory, sums.sizes[0] * sums.strides[0]);
  return sums;
}

// Calls add_to(a zeroed map of the compute type), and leaves its sums in `result`, which must be a
// newly allocated, dense tensor.
template <typename T, typename AddTo>
void sum_into(const CudaContext& context, const View<T, 4>& result, const AddTo& add_to) {
  if constexpr (sizeof(T) == 2) {
    const int64_t count = result.sizes[0] * result.sizes[1] * result.sizes[2] * result.sizes[3];
    float* const sums = context.scratch<float>(count);
    add_to(zero_sums(context, sums, result));
    launch(context, detail::narrow_kernel<T>,
           LaunchShape{.blocks = ceil_div(count, 4 * detail::kNarrowThreads),
                       .threads = detail::kNarrowThreads},
           sums, result.data, count);
  } else {
    add_to(zero_sums(context, result.data, result));
  }
}

}  // namespace encoding_ops::kernels
