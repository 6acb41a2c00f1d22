// The launchers of implicit_gemm.h. The kernels are in gpu/gemm/.
#include "kernels/core/gpu/transpose.cuh"
#include "kernels/deformable/gpu/gemm/forward.cuh"
#include "kernels/deformable/gpu/gemm/input_gradients.cuh"
#include "kernels/deformable/gpu/gemm/layout.cuh"
#include "kernels/deformable/gpu/gemm/weight_gradient.cuh"

namespace encoding_ops::kernels::deformable {
namespace {

// Calls body.operator()<outputs of a tile>().
template <typename Body>
void with_tile_outputs(int outputs, const Body& body) {
  outputs <= 64 ? body.template operator()<64>() : body.template operator()<128>();
}

// Enough splits to fill the GPU several times over, if each still has a few steps for its atomics.
// Tensor cores truncate their 16-bit sums, so a split is never very long.
int64_t steps_per_split(int64_t steps, int64_t tiles, const GpuLimits& gpu) {
  constexpr int64_t kBlocksPerMultiprocessor = 6;
  constexpr int64_t kMinSteps = 4;
  constexpr int64_t kMaxSteps = 128;
  const int64_t splits =
      std::max<int64_t>(kBlocksPerMultiprocessor * gpu.multiprocessors / tiles, 1);
  return std::clamp(ceil_div(steps, splits), kMinSteps, kMaxSteps);
}

template <typename T>
bool is_dense_nhwc(const View<const T, 4>& image) {
  bool holds = is_aligned(image.data);
  int64_t stride = 1;
  for (const int dim : {1, 3, 2, 0}) {
    holds &= image.sizes[dim] == 1 || image.strides[dim] == stride;
    stride *= image.sizes[dim];
  }
  return holds;
}

}  // namespace

bool has_implicit_gemm(const CudaContext& context) {
  return !context.portable &&
         prepare_kernel<forward_kernel<Half, 64>>(context, gpu_limits(context)).capability >= 80;
}

template <typename T>
void copy_to_map(const CudaContext& context, const View<const T, 4>& image, const View<T, 4>& map) {
  const auto [images, pixels, heads, channels] = map.sizes;
  const bool is_nhwc =
      heads == 1 || (map.strides[2] == channels && heads * channels == image.sizes[1]);
  const auto vectors = static_cast<int>(heads * channels / kVectorChannels<T>);
  if (is_nhwc && channels * heads > kRowMultiple) {
    return transpose_to_nhwc(context,
                             TransposeJob<T>{image, reinterpret_cast<uint4*>(map.data), vectors});
  }
  const LayoutJob<const T, T> job{image, map};
  launch(context, to_map_kernel<T>, job.shape(), job);
}

template <typename T>
void copy_to_image(const CudaContext& context, const View<const float, 4>& map,
                   const View<T, 4>& image) {
  const LayoutJob<T, const float> job{image, map};
  launch(context, to_image_kernel<T>, job.shape(), job);
}

template <typename T>
void convolve(const CudaContext& context, const ImplicitGemm<T>& gemm, const View<const T, 1>& bias,
              const View<T, 4>& output) {
  const GemmJob<T> job(gemm);
  with_tile_outputs(job.outputs, [&]<int kOutputs>() {
    const int64_t output_tiles = ceil_div(job.outputs, kOutputs);
    const int64_t blocks = output_tiles * job.groups.divisor() * ceil_div(job.pixels, kTileRows);
    launch(context, forward_kernel<T, kOutputs>,
           LaunchShape{.blocks = blocks, .threads = kGemmThreads},
           ForwardJob<T>{job, bias, output, IntDivisor(output_tiles)});
  });
}

template <typename T>
void add_weight_gradient(const CudaContext& context, const ImplicitGemm<T>& gemm,
                         const View<const T, 4>& grad_output, float* sums) {
  const GemmJob<T> job(gemm);
  with_tile_outputs(job.outputs, [&]<int kOutputs>() {
    const int64_t column_tiles = ceil_div(job.columns, kTileRows);
    const int64_t output_tiles = ceil_div(job.outputs, kOutputs);
    const int64_t tiles = column_tiles * output_tiles * job.groups.divisor();
    const int64_t split_pixels =
        kStepDepth<T> *
        steps_per_split(ceil_div(job.pixels, kStepDepth<T>), tiles, gpu_limits(context));
    launch(
        context, weight_gradient_kernel<T, kOutputs>,
        LaunchShape{.blocks = tiles * ceil_div(job.pixels, split_pixels), .threads = kGemmThreads},
        WeightGradientJob<T>{job, grad_output, sums, IntDivisor(column_tiles),
                             IntDivisor(output_tiles), static_cast<int>(split_pixels)});
  });
}

template <typename T>
void add_input_gradients(const CudaContext& context, const ImplicitGemm<T>& gemm,
                         const View<const T, 4>& grad_output, const View<float, 4>& sums) {
  const GemmJob<T> job(gemm);
  const int64_t column_tiles = ceil_div(job.columns, kGradientColumns);
  const int64_t blocks = column_tiles * job.groups.divisor() * ceil_div(job.pixels, kTileRows);
  launch(context, input_gradients_kernel<T>, LaunchShape{.blocks = blocks, .threads = kGemmThreads},
         InputGradientsJob<T>{job, grad_output,
                              is_dense_nhwc(grad_output) && job.outputs % kVectorChannels<T> == 0,
                              sums, IntDivisor(column_tiles),
                              stores_whole_samples(gemm.map.sizes[3], gemm.weight.sizes[3])});
}

#define INSTANTIATE(T)                                                                             \
  template void copy_to_map(const CudaContext&, const View<const T, 4>&, const View<T, 4>&);       \
  template void copy_to_image(const CudaContext&, const View<const float, 4>&, const View<T, 4>&); \
  template void convolve(const CudaContext&, const ImplicitGemm<T>&, const View<const T, 1>&,      \
                         const View<T, 4>&);                                                       \
  template void add_weight_gradient(const CudaContext&, const ImplicitGemm<T>&,                    \
                                    const View<const T, 4>&, float*);                              \
  template void add_input_gradients(const CudaContext&, const ImplicitGemm<T>&,                    \
                                    const View<const T, 4>&, const View<float, 4>&);
INSTANTIATE(float)
INSTANTIATE(Half)
INSTANTIATE(BFloat16)
#undef INSTANTIATE

}  // namespace encoding_ops::kernels::deformable
