#include "kernels/encoding/gpu/fused/plan.h"
#include "kernels/encoding/gpu/general/launch.cuh"

namespace encoding_ops::kernels::encoding {

template <typename T>
void run(const CudaContext& context, const Params<T>& params) {
  const GpuLimits gpu = gpu_limits(context);
  if constexpr (!std::is_same_v<T, double>) {
    if (run_fused(context, gpu, params)) return;
  }
  params.is_nchw() ? run_general<true>(context, gpu, params)
                   : run_general<false>(context, gpu, params);
}

#define INSTANTIATE(T) template void run(const CudaContext&, const Params<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::encoding
