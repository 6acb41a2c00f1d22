// A thread owns one vector of the result, or one element if the channels are not whole vectors.
// Overlapping windows share their loads through L1.
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/vectors.h"
#include "kernels/syncbn/max_pool.h"

namespace encoding_ops::kernels::syncbn {
namespace {

constexpr int kThreads = 256;

template <int kLanes, typename T>
__global__ void max_pool_kernel(const MaxPoolParams<T> params, const Places places) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < places.count()) pool<kLanes>(params, places[index]);
}

template <int kLanes, typename T>
__global__ void max_pool_backward_kernel(const MaxPoolBackwardParams<T> params, const Places places,
                                         const IntDivisor by_stride) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < places.count()) gather<kLanes>(params, by_stride, places[index]);
}

LaunchShape shape_for(const Places& places) {
  return {.blocks = ceil_div(places.count(), kThreads), .threads = kThreads};
}

}  // namespace

template <typename T>
void max_pool(const CudaContext& context, const MaxPoolParams<T>& params) {
  constexpr int kLanes = kVectorChannels<T>;
  const bool vectorized = is_vectorized_nhwc(params.input);
  const Places places(params.output, vectorized ? kLanes : 1);
  launch(context, vectorized ? max_pool_kernel<kLanes, T> : max_pool_kernel<1, T>,
         shape_for(places), params, places);
}

template <typename T>
void max_pool_backward(const CudaContext& context, const MaxPoolBackwardParams<T>& params) {
  constexpr int kLanes = kVectorChannels<T>;
  const bool vectorized =
      is_vectorized_nhwc(params.grad_output) && has_vectors(params.argmax, 1, kLanes);
  const Places places(params.grad_input, vectorized ? kLanes : 1);
  launch(context, vectorized ? max_pool_backward_kernel<kLanes, T> : max_pool_backward_kernel<1, T>,
         shape_for(places), params, places, IntDivisor(params.window.stride));
}

#define INSTANTIATE(T)                                                 \
  template void max_pool(const CudaContext&, const MaxPoolParams<T>&); \
  template void max_pool_backward(const CudaContext&, const MaxPoolBackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::syncbn
