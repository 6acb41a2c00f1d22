// The poolers' CUDA launchers. They choose the layouts and the kernel; the kernels are in gpu/.
#include "kernels/core/gpu/transpose.cuh"
#include "kernels/detection/gpu/bin_functors.cuh"
#include "kernels/detection/gpu/forward.cuh"
#include "kernels/detection/gpu/gather.cuh"
#include "kernels/detection/gpu/grid_gradient.cuh"
#include "kernels/detection/gpu/scatter.cuh"

namespace encoding_ops::kernels::detection {
namespace {

// prepare_input() needs the number of reads. Where that depends on the rois' sizes it is estimated,
// since copying them to the host would synchronise.
constexpr int kTapsPerSample = 4;
constexpr int kTypicalSamplingRatio = 2;
constexpr int kTypicalPixelsPerBin = 8;

template <typename T>
double pixels_in_batch(const View<T, 4>& tensor) {
  return static_cast<double>(tensor.sizes[0] * tensor.sizes[2] * tensor.sizes[3]);
}

}  // namespace

template <typename T>
void roi_align(const CudaContext& context, const RoiAlign<Compute<T>>& pooler,
               const Pyramid<const T>& maps, const View<T, 4>& output) {
  const int ratio = pooler.sampling_ratio > 0 ? pooler.sampling_ratio : kTypicalSamplingRatio;
  const double reads_per_level =
      pixels_in_batch(output) * ratio * ratio * kTapsPerSample / maps.count;
  RoiAlignFunctor<T> functor{pooler, {}};
  for (int level = 0; level < maps.count; ++level) {
    const View<const T, 4>& map = maps.levels[level];
    functor.maps[level] = prepare_input(context, map, reads_per_level / pixels_in_batch(map));
  }
  launch_forward(context, functor, output);
}

template <typename T>
void roi_align_backward(const CudaContext& context, const RoiAlign<Compute<T>>& pooler,
                        const View<const T, 4>& grad_output, const Pyramid<T>& grad_maps) {
  gather<false>(context, RoiRegions(context, pooler), dense_nhwc(context, grad_output), grad_maps);
}

template <typename T>
void roi_pool(const CudaContext& context, const RoiPool& pooler, const View<const T, 4>& map,
              const View<T, 4>& output, const View<int32_t, 4>& argmax) {
  const double reads = pixels_in_batch(output) * kTypicalPixelsPerBin;
  const RoiPoolFunctor<T> functor{pooler,
                                  prepare_input(context, map, reads / pixels_in_batch(map))};
  launch_forward(context, functor, output, argmax.data);
}

template <typename T>
void roi_pool_backward(const CudaContext& context, const RoiPool& pooler,
                       const View<const T, 4>& grad_output, const View<const int32_t, 4>& argmax,
                       const View<T, 4>& grad_map) {
  if constexpr (std::is_same_v<Compute<T>, float>) {
    const ScatterJob<T> job{pooler.rois, grad_output, argmax, grad_map};
    if (!context.deterministic && job.is_supported()) return scatter(context, job);
  }
  const int64_t argmax_pitch =
      round_up(argmax.sizes[1], std::max(kVectorChannels<T>, kVectorChannels<int32_t>));
  gather<true>(context, RoiRegions(context, pooler), dense_nhwc(context, grad_output),
               Pyramid<T>{{grad_map}}, dense_nhwc(context, argmax, argmax_pitch));
}

template <typename T>
void roi_crop(const CudaContext& context, const RoiCrop<Compute<T>>& pooler,
              const View<const T, 4>& map, const View<T, 4>& output) {
  const double reads = pixels_in_batch(output) * kTapsPerSample;
  const RoiCropFunctor<T> functor{pooler,
                                  prepare_input(context, map, reads / pixels_in_batch(map))};
  launch_forward(context, functor, output);
}

template <typename T>
void roi_crop_backward(const CudaContext& context, const RoiCrop<Compute<T>>& pooler,
                       const View<const T, 4>& map, const CropGradients<T>& gradients) {
  const View<const T, 4> grad_output = dense_nhwc(context, gradients.of_output);
  if (gradients.of_map) {
    gather<false>(context, GridRegions<Compute<T>>{pooler}, grad_output,
                  Pyramid<T>{{gradients.of_map}});
  }
  if (gradients.of_grid) {
    const double reads = pixels_in_batch(grad_output) * kTapsPerSample;
    grid_gradient(context, pooler, prepare_input(context, map, reads / pixels_in_batch(map)),
                  grad_output, gradients.of_grid);
  }
}

#define INSTANTIATE(T) ENCODING_INSTANTIATE_POOLING(CudaContext, T)
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace encoding_ops::kernels::detection
