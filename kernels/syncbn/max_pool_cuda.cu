// A thread owns one vector of the result, or one element if the channels are not whole vectors.
// Overlapping windows share their loads through L1.
#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/vectors.h"
#include "kernels/syncbn/max_pool.h"

namespace encoding_ops::kernels::syncbn {
namespace {

constexpr int kThreads = 256;

template <int kLanes, typename Operation>
__global__ void max_pool_kernel(const Operation operation, const IntDivisor by_image_blocks) {
  const auto [image, block] = by_image_blocks.divide(blockIdx.x);
  const int offset = (block * kThreads + static_cast<int>(threadIdx.x)) * kLanes;
  if (offset < operation.image_elements()) operation.template compute<kLanes>(image, offset);
}

template <typename T, typename Operation>
void run(const CudaContext& context, const Operation& operation, const PoolGeometry& geometry,
         bool aligned) {
  constexpr int kLanes = kVectorChannels<T>;
  const bool vectorized = aligned && geometry.channels % kLanes == 0;
  const int64_t image_blocks =
      ceil_div(operation.image_elements(), vectorized ? kThreads * kLanes : kThreads);
  launch(context, vectorized ? max_pool_kernel<kLanes, Operation> : max_pool_kernel<1, Operation>,
         LaunchShape{.blocks = geometry.images * image_blocks, .threads = kThreads}, operation,
         IntDivisor(image_blocks));
}

}  // namespace

template <typename T>
void max_pool(const CudaContext& context, const MaxPoolParams<T>& params) {
  run<T>(context, MaxPooling<T>(params), params.geometry, is_aligned(params.input));
}

template <typename T>
void max_pool_backward(const CudaContext& context, const MaxPoolBackwardParams<T>& params) {
  run<T>(context, MaxPoolingGradient<T>(params), params.geometry,
         is_aligned(params.grad_output) && is_aligned(params.argmax, kVectorChannels<T>));
}

#define INSTANTIATE(T)                                                 \
  template void max_pool(const CudaContext&, const MaxPoolParams<T>&); \
  template void max_pool_backward(const CudaContext&, const MaxPoolBackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::syncbn
