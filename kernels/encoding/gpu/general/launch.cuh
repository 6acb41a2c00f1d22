// Allocates for the general kernels and launches those that a task needs.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/encoding/gpu/general/kernels.cuh"
#include "kernels/encoding/gpu/general/weighing.cuh"

namespace encoding_ops::kernels::encoding {

template <typename T>
GeneralParams<T> allocate_general(const CudaContext& context, const GpuLimits& gpu,
                                  const Params<T>& p) {
  using Real = Compute<T>;
  const auto [images, positions, features, codewords] = p.sizes;
  const Steps steps = Steps::of(p);
  // Splits for each image, rounded down so that pool_kernel fills one wave of two blocks per
  // multiprocessor.
  const int64_t per_image =
      int64_t{2} * gpu.multiprocessors / (images * gemm_tiles(features, codewords));
  GeneralParams<T> g{
      p, steps, context.portable,
      Splits<Real>(context, p, images * std::max<int64_t>(per_image, 1), 4 * kStageDepth),
      Divisor(positions)};

  const auto array = [&](bool needed, int64_t size) {
    return needed ? context.scratch<Real>(size) : nullptr;
  };
  const int64_t cells = images * positions * codewords;
  g.centre = array(true, g.padded_features());
  g.deltas = array(true, codewords * features);
  g.gradient = array(steps.has_gradient, images * codewords * features);
  g.constants = array(true, images * codewords);
  g.projections = array(Steps::of(p.task).projects, cells);
  g.weights = array(steps.has_weights, cells);
  g.assignments = p.task == Task::kEncode ? g.weights : array(steps.has_gradient, cells);
  g.weight_sums = array(steps.backprojects && steps.has_weights, images * positions);
  g.weight_totals = array(steps.pools && steps.has_weights, g.splits.count * codewords);
  g.assignment_totals = array(steps.pools && steps.has_gradient, g.splits.count * codewords);
  return g;
}

template <bool kNchw, typename T>
void run_general(const CudaContext& context, const GpuLimits& gpu, const Params<T>& p) {
  const auto [images, positions, features, codewords] = p.sizes;
  const GeneralParams<T> g = allocate_general(context, gpu, p);
  const Steps& steps = g.steps;
  const auto with_threads = [&](auto kernel, int64_t threads, auto... more) {
    launch(context, kernel, {ceil_div(threads, kGeneralThreads), kGeneralThreads}, g, more...);
  };
  const auto with_tiles = [&](auto kernel, int64_t tiles) {
    launch(context, kernel, {tiles, kGemmThreads, BlockGemm<Compute<T>>::kSharedBytes}, g);
  };

  const int64_t directions = (steps.has_gradient ? images : 1) * codewords;
  with_threads(centre_kernel<T>, g.padded_features() * kLanesPerFeature);
  with_threads(directions_kernel<T>, directions * kWarpSize, directions);
  if (steps.projects) {
    with_tiles(
        steps.has_gradient ? project_kernel<T, kNchw, false> : project_kernel<T, kNchw, true>,
        images * gemm_tiles(positions, codewords));
  }
  constexpr int kSmallSubwarp = 8;
  if (codewords <= kSmallSubwarp * kRegisterEntries) {
    with_threads(weigh_kernel<T, kSmallSubwarp, true>, images * positions * kSmallSubwarp);
  } else {
    with_threads(codewords <= kWarpSize * kRegisterEntries ? weigh_kernel<T, kWarpSize, true>
                                                           : weigh_kernel<T, kWarpSize, false>,
                 images * positions * kWarpSize);
  }
  if (steps.backprojects) {
    with_tiles(backproject_kernel<T, kNchw>, images * (kNchw ? gemm_tiles(features, positions)
                                                             : gemm_tiles(positions, features)));
  }
  if (!steps.pools && !p.grad_scale) return;
  const auto totals_warps = static_cast<int>(clamp(positions / 16, 1, kMaxTotalsWarps));
  launch(context, totals_kernel<T>,
         {g.splits.count * ceil_div(codewords, kWarpSize), totals_warps * kWarpSize}, g);
  if (steps.pools)
    with_tiles(pool_kernel<T, kNchw>, g.splits.count * gemm_tiles(features, codewords));
  reduce_splits(context, p, g.splits);
}

}  // namespace encoding_ops::kernels::encoding
