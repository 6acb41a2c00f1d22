#include "kernels/syncbn/backward_pass.h"
#include "kernels/syncbn/forward_pass.h"
#include "kernels/syncbn/gpu/sweep.cuh"

namespace encoding_ops::kernels::syncbn {

template <typename T>
void forward(const CudaContext& context, const ForwardParams<T>& params) {
  sweep(context, ForwardPass<T>(params));
}

template <typename T>
void backward(const CudaContext& context, const BackwardParams<T>& params) {
  sweep(context, BackwardPass<T>(params));
}

#define INSTANTIATE(T)                                                \
  template void forward(const CudaContext&, const ForwardParams<T>&); \
  template void backward(const CudaContext&, const BackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::syncbn
