#include "kernels/correlation/gpu/local/gradients.cuh"
#include "kernels/correlation/gpu/local/lookup.cuh"
#include "kernels/correlation/gpu/pack.cuh"
#include "kernels/correlation/local.h"

namespace encoding_ops::kernels::correlation {
namespace {

template <auto kKernel, typename... Arguments>
void launch_tiles(const CudaContext& context, const GpuLimits& gpu, int64_t blocks,
                  size_t shared_bytes, const Arguments&... arguments) {
  prepare_kernel<kKernel>(context, gpu);
  launch(context, kKernel,
         LaunchShape{.blocks = blocks, .threads = kThreads, .shared_bytes = shared_bytes},
         arguments...);
}

template <auto kKernel, typename T, typename Results>
void launch_dots(const CudaContext& context, const GpuLimits& gpu, const LocalInputs<T>& inputs,
                 const Results& results) {
  const FeatureMap<T>& first = inputs.first;
  const auto plan =
      DotsPlan<T>::of(gpu, first.sizes[0], frame_of(first), first.sizes[1], inputs.window());
  launch_tiles<kKernel>(context, gpu, first.sizes[0] * plan.tiles.per_image(), plan.shared_bytes(),
                        DotsJob<T>{plan, inputs, is_packed(first)}, results);
}

template <typename T>
void sum_first_gradient(const CudaContext& context, const GpuLimits& gpu,
                        const LocalInputs<T>& inputs, const LocalGradients<T>& gradients) {
  const View<T, 4>& result = gradients.of_first;
  const auto plan = SumsPlan<T>::of(gpu, result.sizes[0], frame_of(result), result.sizes[1]);
  launch_tiles<first_gradient_kernel<T>>(context, gpu, plan.blocks(result.sizes[0]),
                                         plan.shared_bytes(),
                                         SumsJob<T>{plan, inputs, gradients.of_output}, result);
}

template <typename T>
void sum_second_gradient(const CudaContext& context, const GpuLimits& gpu,
                         const LocalInputs<T>& inputs, const LocalGradients<T>& gradients) {
  using Real = Compute<T>;
  const View<T, 4>& result = gradients.of_second;
  const auto [images, channels, height, width] = result.sizes;
  const TileGrid visiting = tiles_of(frame_of(inputs.first));
  const Survey survey{visiting, context.scratch<Box>(images * visiting.per_image())};
  launch(context, survey_kernel<T>,
         LaunchShape{.blocks = ceil_div(images * visiting.per_image(), kWarps), .threads = kThreads},
         inputs, survey);

  // The partial sums take no more memory than the output.
  const int64_t per_image = channels * height * width;
  const int64_t output_bytes = gradients.of_output.sizes[1] * pixels_of(inputs.first) * sizeof(T);
  const auto plan =
      SumsPlan<T>::of_visited(gpu, images, frame_of(result), channels, visiting.per_image(),
                              output_bytes / (per_image * sizeof(Real)));
  const View<Real, 4> partial_sums{
      plan.shares > 1 ? context.scratch<Real>(plan.shares * images * per_image) : nullptr,
      {plan.shares * images, channels, height, width},
      {per_image, height * width, width, 1}};
  launch_tiles<second_gradient_kernel<T>>(context, gpu, plan.blocks(images), plan.shared_bytes(),
                                          SumsJob<T>{plan, inputs, gradients.of_output}, survey,
                                          result, partial_sums);
  if (!partial_sums) return;
  launch(context, add_shares_kernel<T>,
         LaunchShape{.blocks = ceil_div(images * per_image, kThreads), .threads = kThreads},
         partial_sums.data, plan.shares, images * per_image, result.data);
}

}  // namespace

template <typename T>
void look_up(const CudaContext& context, const LocalInputs<T>& given, const View<T, 4>& output) {
  LocalInputs<T> inputs = given;
  pack(context, &inputs.second);
  launch_dots<lookup_kernel<T>>(context, gpu_limits(context), inputs, output);
}

template <typename T>
void look_up_backward(const CudaContext& context, const LocalInputs<T>& given,
                      const LocalGradients<T>& gradients) {
  LocalInputs<T> inputs = given;
  const GpuLimits gpu = gpu_limits(context);
  // Each map is packed just before its use, while the cache still holds it.
  if (gradients.of_coords || gradients.of_first) pack(context, &inputs.second);
  if (gradients.of_coords) launch_dots<coords_gradient_kernel<T>>(context, gpu, inputs, gradients);
  if (inputs.first.sizes[1] == 0) return;
  if (gradients.of_first) sum_first_gradient(context, gpu, inputs, gradients);
  if (gradients.of_second && pixels_of(inputs.second) > 0) {
    pack(context, &inputs.first);
    sum_second_gradient(context, gpu, inputs, gradients);
  }
}

#define INSTANTIATE(T)                                                                 \
  template void look_up(const CudaContext&, const LocalInputs<T>&, const View<T, 4>&); \
  template void look_up_backward(const CudaContext&, const LocalInputs<T>&,            \
                                 const LocalGradients<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
