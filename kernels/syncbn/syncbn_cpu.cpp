#include "kernels/syncbn/backward_pass.h"
#include "kernels/syncbn/cpu/sweep.h"
#include "kernels/syncbn/forward_pass.h"

namespace encoding_ops::kernels::syncbn {

template <typename T>
void forward(const CpuContext& context, const ForwardParams<T>& params) {
  sweep(context, ForwardPass<T>(params));
}

template <typename T>
void backward(const CpuContext& context, const BackwardParams<T>& params) {
  sweep(context, BackwardPass<T>(params));
}

#define INSTANTIATE(T)                                               \
  template void forward(const CpuContext&, const ForwardParams<T>&); \
  template void backward(const CpuContext&, const BackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::syncbn
