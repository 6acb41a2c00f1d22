// Launches local_correlation's kernels, which are in gpu/local/lookup.cuh and gradients.cuh.
#include "kernels/correlation/gpu/local/gradients.cuh"
#include "kernels/correlation/gpu/local/lookup.cuh"
#include "kernels/correlation/gpu/nhwc_image.cuh"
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
                        DotsJob<T>{plan, inputs, is_compact_nhwc(first)}, results);
}

// Computes the bounding boxes for culling, and decides on split-K.
template <typename T>
void prepare_second_gradient(const CudaContext& context, const GpuLimits& gpu,
                             MapGradientsJob<T>& job) {
  using Real = Compute<T>;
  const auto [images, channels, height, width] = job.inputs.second.sizes;
  const int64_t query_tiles = job.bounds.tiles.per_image();
  job.bounds.boxes = context.scratch<Box>(images * query_tiles);
  launch(context, tile_bounds_kernel<T>,
         LaunchShape{.blocks = ceil_div(images * query_tiles, kWarps), .threads = kThreads},
         job.inputs, job.bounds);

  // The number of splits is bounded so that the partial sums take no more memory than the output.
  const int64_t per_image = channels * height * width;
  const int64_t output_bytes =
      job.gradients.of_output.sizes[1] * pixels_of(job.inputs.first) * sizeof(T);
  job.second_plan =
      GradientPlan<T>::with_split_k(gpu, images, frame_of(job.inputs.second), channels, query_tiles,
                                    output_bytes / (per_image * sizeof(Real)));
  const int splits = job.second_plan.splits;
  if (splits == 1) {
    if (job.bounds.chunks() == 1) return;
    const LaunchShape shape{.blocks = images * job.bounds.chunks(), .threads = kWarpSize};
    job.bounds.chunk_boxes = context.scratch<Box>(shape.blocks);
    launch(context, chunk_bounds_kernel, shape, job.bounds);
    return;
  }
  job.partial_sums = {context.scratch<Real>(splits * images * per_image),
                      {splits * images, channels, height, width},
                      {per_image, height * width, width, 1}};
}

template <typename T>
void launch_map_gradients(const CudaContext& context, const GpuLimits& gpu,
                          const LocalInputs<T>& inputs, const LocalGradients<T>& gradients) {
  const int64_t images = inputs.first.sizes[0];
  const auto plan = GradientPlan<T>::of(gpu, frame_of(inputs.first), inputs.first.sizes[1]);
  MapGradientsJob<T> job{inputs, gradients, plan, plan, 0, {plan.tiles}, {}};
  if (gradients.of_second) prepare_second_gradient(context, gpu, job);
  const int64_t second_blocks = gradients.of_second ? job.second_plan.blocks(images) : 0;
  job.second_blocks = static_cast<unsigned>(second_blocks);
  launch_tiles<map_gradients_kernel<T>>(
      context, gpu, second_blocks + (gradients.of_first ? plan.blocks(images) : 0),
      plan.shared_bytes(), job);
  if (!job.partial_sums) return;
  const int64_t elements = images * job.partial_sums.strides[0];
  launch(context, reduce_splits_kernel<T>,
         LaunchShape{.blocks = ceil_div(elements, kThreads), .threads = kThreads},
         job.partial_sums.data, job.second_plan.splits, elements, gradients.of_second.data);
}

}  // namespace

template <typename T>
void look_up(const CudaContext& context, const LocalInputs<T>& given, const View<T, 4>& output) {
  LocalInputs<T> inputs = given;
  ensure_compact_nhwc(context, &inputs.second);
  launch_dots<lookup_kernel<T>>(context, gpu_limits(context), inputs, output);
}

template <typename T>
void look_up_backward(const CudaContext& context, const LocalInputs<T>& given,
                      const LocalGradients<T>& gradients) {
  LocalInputs<T> inputs = given;
  const GpuLimits gpu = gpu_limits(context);
  const bool reads_second = gradients.of_coords || gradients.of_first;
  ensure_compact_nhwc(context, gradients.of_second ? &inputs.first : nullptr,
                      reads_second ? &inputs.second : nullptr);
  if (gradients.of_coords) launch_dots<coords_gradient_kernel<T>>(context, gpu, inputs, gradients);
  if (gradients.of_first || gradients.of_second)
    launch_map_gradients(context, gpu, inputs, gradients);
}

#define INSTANTIATE(T)                                                                 \
  template void look_up(const CudaContext&, const LocalInputs<T>&, const View<T, 4>&); \
  template void look_up_backward(const CudaContext&, const LocalInputs<T>&,            \
                                 const LocalGradients<T>&);
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)

}  // namespace encoding_ops::kernels::correlation
