#include "kernels/syncbn/backward_pass.h"
#include "kernels/syncbn/forward_pass.h"
#include "kernels/syncbn/gpu/launch.cuh"
#include "kernels/syncbn/gpu/residual_pass.cuh"

namespace encoding_ops::kernels::syncbn {
namespace {

// See Exchange::remember_mismatches_in().
__device__ uint64_t failed_groups[64];

template <typename Params>
Params with_mismatch_table(const CudaContext& context, Params params) {
  if (!params.layer.exchange.has_group()) return params;
  select_device(context);
  void* table = nullptr;
  check_cuda(context, cudaGetSymbolAddress(&table, failed_groups), "load a kernel");
  params.layer.exchange.remember_mismatches_in(static_cast<decltype(failed_groups)*>(table));
  return params;
}

}  // namespace

template <typename T>
void forward(const CudaContext& context, const ForwardParams<T>& params) {
  sweep(context, ForwardPass<T>(with_mismatch_table(context, params)));
}

template <typename T>
void backward(const CudaContext& context, const BackwardParams<T>& params) {
  const BackwardPass<T> pass(with_mismatch_table(
      context, params.residual_first ? ResidualPass<T>::remainder(params) : params));
  if (params.residual_first && pass.sums) return sweep(context, ResidualPass<T>(params), pass);
  sweep(context, pass);
}

#define INSTANTIATE(T)                                                \
  template void forward(const CudaContext&, const ForwardParams<T>&); \
  template void backward(const CudaContext&, const BackwardParams<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::syncbn
