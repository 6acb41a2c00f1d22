#include "kernels/core/gpu/launch.cuh"
#include "kernels/encoding/gpu/direct/kernel.cuh"

namespace encoding_ops::kernels::encoding {

template <typename T>
void run_direct(const CudaContext& context, const GpuLimits& gpu, const DirectPlan& plan,
                const Params<T>& p) {
  // A split is long enough to pay for its partial sums, and short enough that they round little.
  constexpr int kLeastPasses = 16;
  constexpr int kMostPasses = 128;
  constexpr int kWarpsPerMultiprocessor = 64;
  const int step = plan.positions_per_pass();
  const int64_t per_image =
      std::max(ceil_div(p.sizes.positions, int64_t{kMostPasses} * step),
               int64_t{kWarpsPerMultiprocessor} * gpu.multiprocessors / p.sizes.images);
  const Splits<Compute<T>> splits(context, p, p.sizes.images * per_image, kLeastPasses * step);
  Compute<T>* const carried =
      p.grad_x && p.sizes.codewords > kWarpSize
          ? context.scratch<Compute<T>>(p.sizes.images * p.sizes.positions * p.sizes.features)
          : nullptr;

  const auto kernel = with_task(p.task, [&]<Task kTask>() {
    return plan.lane_features == kNarrowLane ? direct_kernel<T, kTask, kNarrowLane>
                                             : direct_kernel<T, kTask, kWideLane>;
  });
  launch(context, kernel,
         LaunchShape{.blocks = ceil_div(splits.count, kDirectThreads / kWarpSize),
                     .threads = kDirectThreads},
         p, plan, splits, carried);
  if (!p.encoded || splits.per_image > 1) reduce_splits(context, p, splits);
}

#define INSTANTIATE(T)                                                              \
  template void run_direct(const CudaContext&, const GpuLimits&, const DirectPlan&, \
                           const Params<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::encoding
