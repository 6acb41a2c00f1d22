#include "kernels/encoding/gpu/direct/plan.h"
#include "kernels/encoding/gpu/fused/plan.h"
#include "kernels/encoding/gpu/general/launch.cuh"

namespace encoding_ops::kernels::encoding {

template <typename T>
void run(const CudaContext& context, const Params<T>& params) {
  const GpuLimits gpu = gpu_limits(context);
  const int mode = knob("ENC_DIRECT", 1);
  const std::optional<DirectPlan> direct = mode > 0 ? plan_direct(params.sizes) : std::nullopt;
  if constexpr (!std::is_same_v<T, double>) {
    const bool prefers_direct = direct && (mode == 2 || beats_fused_kernel(*direct, params.sizes));
    if (!prefers_direct && mode >= 0 && run_fused(context, gpu, params)) return;
  }
  if (direct) return run_direct(context, gpu, *direct, params);
  params.is_nchw() ? run_general<true>(context, gpu, params)
                   : run_general<false>(context, gpu, params);
}

#define INSTANTIATE(T) template void run(const CudaContext&, const Params<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::encoding
