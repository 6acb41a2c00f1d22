#include "kernels/syncbn/gpu/elementwise.cuh"
#include "kernels/syncbn/gpu/launch.cuh"
#include "kernels/syncbn/moments.h"

namespace encoding_ops::kernels::syncbn {

template <typename T>
void moments(const CudaContext& context, const MomentsParams<T>& params) {
  sweep(context, MomentsPass<T>(params));
}

template <typename T>
void moments_backward(const CudaContext& context, const MomentsBackwardParams<T>& params) {
  const MomentsBackwardPass<T> pass(params);
  if (!try_map_elementwise(context, pass)) sweep(context, pass);
}

#define INSTANTIATE(T)                                                \
  template void moments(const CudaContext&, const MomentsParams<T>&); \
  template void moments_backward(const CudaContext&, const MomentsBackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::syncbn
