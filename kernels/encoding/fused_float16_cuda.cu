// A file for each dtype, so that they compile in parallel.
#include "kernels/encoding/gpu/fused/launch.cuh"

namespace encoding_ops::kernels::encoding {

template bool run_fused(const CudaContext&, const GpuLimits&, const Params<Half>&);

}  // namespace encoding_ops::kernels::encoding
