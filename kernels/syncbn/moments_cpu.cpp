#include "kernels/syncbn/cpu/sweep.h"
#include "kernels/syncbn/moments.h"

namespace encoding_ops::kernels::syncbn {

template <typename T>
void moments(const CpuContext& context, const MomentsParams<T>& params) {
  sweep(context, MomentsPass<T>(params));
}

template <typename T>
void moments_backward(const CpuContext& context, const MomentsBackwardParams<T>& params) {
  sweep(context, MomentsBackwardPass<T>(params));
}

#define INSTANTIATE(T)                                               \
  template void moments(const CpuContext&, const MomentsParams<T>&); \
  template void moments_backward(const CpuContext&, const MomentsBackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::syncbn
