#include "kernels/correlation/gpu/launch.cuh"
#include "kernels/correlation/gpu/visitors.cuh"
#include "kernels/correlation/local.h"

namespace encoding_ops::kernels::correlation {
namespace {

// Planes are read as they are. If a map is something else, both end up packed.
template <typename T>
int pack_if_needed(const CudaContext& context, LocalInputs<T>& inputs) {
  if (is_packed(inputs.first) && is_packed(inputs.second)) return 1;
  const bool planar = inputs.first.strides[3] == 1 && inputs.second.strides[3] == 1;
  if ((planar && !knob("PACK", 0)) || inputs.first.sizes[1] < 2 * kStepChannels<T> || pixels_of(inputs.second) == 0) {
    return sizeof(T) > 2 ? knob("MODE", 2) : 0;
  }
  pack(context, inputs.first, inputs.second);
  return 1;
}

template <typename T>
LookupSizes sizes_for(const LocalInputs<T>& inputs, const FeatureMap<T>& tiled) {
  return {tiled.sizes[0], frame_of(tiled), tiled.sizes[1], inputs.window()};
}

template <auto kKernel, typename T, typename... Arguments>
void launch_tiles(const CudaContext& context, const GpuLimits& gpu, const LookupPlan& plan,
                  const LocalInputs<T>& inputs, const Arguments&... arguments) {
  launch_blocks<kKernel>(context, gpu, plan.block, plan.blocks(inputs.first.sizes[0]), plan, inputs,
                         arguments...);
}

template <typename T>
Survey<Compute<T>> take_survey(const CudaContext& context, const LocalInputs<T>& inputs,
                               const View<const T, 4>& grad_output) {
  using Real = Compute<T>;
  const int64_t images = inputs.first.sizes[0];
  const int64_t entries = inputs.window() * inputs.window();
  const int64_t runs = ceil_div(pixels_of(inputs.first), kWarpSize);
  const Survey<Real> survey{context.scratch<Real>(images * pixels_of(inputs.first) * entries),
                            context.scratch<int2>(images * runs * kWarpSize),
                            context.scratch<int4>(images * runs), static_cast<int>(runs)};
  const TileGrid grid(runs, ceil_div(entries / kPieceChannels<Real>, kPiecesPerBlock));
  launch(context, survey_kernel<T>,
         LaunchShape{.blocks = images * grid.per_image(), .threads = kThreads}, grid, inputs,
         grad_output, survey);
  return survey;
}

}  // namespace

template <typename T>
void look_up(const CudaContext& context, const LocalInputs<T>& given, const View<T, 4>& output) {
  LocalInputs<T> inputs = given;
  const int mode = pack_if_needed(context, inputs);
  const GpuLimits gpu = gpu_limits(context);
  const LookupPlan plan = plan_lookup<T>(sizes_for(inputs, inputs.first), gpu, false);
  launch_tiles<lookup_kernel<T>>(context, gpu, plan, inputs, mode, output);
}

template <typename T>
void look_up_backward(const CudaContext& context, const LocalInputs<T>& given,
                      const LocalGradients<T>& gradients) {
  LocalInputs<T> inputs = given;
  const int mode = pack_if_needed(context, inputs);
  GpuLimits gpu = gpu_limits(context);
  if (gradients.of_coords) {
    const LookupPlan plan = plan_lookup<T>(sizes_for(inputs, inputs.first), gpu, false);
    launch_tiles<coords_gradient_kernel<T>>(context, gpu, plan, inputs, mode, gradients);
  }

  const bool wants_second = gradients.of_second && pixels_of(inputs.second) > 0;
  if (inputs.first.sizes[1] == 0 || (!gradients.of_first && !wants_second)) return;
  const auto survey = take_survey(context, inputs, gradients.of_output);
  if (gradients.of_first) {
    const LookupPlan plan = plan_lookup<T>(sizes_for(inputs, inputs.first), gpu, true);
    launch_tiles<first_gradient_kernel<T>>(
        context, gpu, plan, inputs, mode, survey.weights,
        totals_in(context, gradients.of_first, plan.part < inputs.window()));
  }
  if (wants_second) {
    constexpr auto kKernel = second_gradient_kernel<T>;
    GpuLimits left = gpu;
    left.shared_bytes_per_block = prepare_kernel<kKernel>(context, gpu).dynamic_shared_bytes;
    launch_tiles<kKernel>(context, gpu, plan_visitors<T>(sizes_for(inputs, inputs.second), left),
                          inputs, mode, survey, totals_in(context, gradients.of_second, true));
  }
}

#define INSTANTIATE(T)                                                                 \
  template void look_up(const CudaContext&, const LocalInputs<T>&, const View<T, 4>&); \
  template void look_up_backward(const CudaContext&, const LocalInputs<T>&,            \
                                 const LocalGradients<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
