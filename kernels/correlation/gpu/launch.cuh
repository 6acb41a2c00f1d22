// Launches a kernel whose blocks follow a BlockPlan.
#pragma once

#include "kernels/core/launch.cuh"
#include "kernels/correlation/gpu/tiling.h"

namespace encoding_ops::kernels::correlation {

template <auto kKernel, typename... Arguments>
void launch_blocks(const CudaContext& context, const GpuLimits& gpu, const BlockPlan& plan,
                   int64_t blocks, const Arguments&... arguments) {
  prepare_kernel<kKernel>(context, gpu);
  launch(context, kKernel,
         LaunchShape{.blocks = blocks,
                     .threads = kThreads,
                     .shared_bytes = static_cast<size_t>(plan.shared.bytes)},
         arguments...);
}

}  // namespace encoding_ops::kernels::correlation
