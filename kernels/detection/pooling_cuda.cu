// The poolers' CUDA launchers. They choose the layouts and the kernel; the kernels are in gpu/.
#include "kernels/core/gpu/transpose.cuh"
#include "kernels/detection/gpu/bin_functors.cuh"
#include "kernels/detection/gpu/forward.cuh"
#include "kernels/detection/gpu/gather.cuh"
#include "kernels/detection/gpu/grid_gradient.cuh"
#include "kernels/detection/gpu/scatter.cuh"
#include "kernels/detection/gpu/shared_scatter.cuh"
#include "kernels/detection/gpu/sparse_gather.cuh"
#include "kernels/detection/gpu/subwarp_forward.cuh"

namespace encoding_ops::kernels::detection {
namespace {

// prepare_input() needs the number of reads. Where that depends on the rois' sizes it is estimated,
// since copying them to the host would synchronise.
constexpr int kTapsPerSample = 4;
constexpr int kTypicalSamplingRatio = 2;
constexpr int kTypicalPixelsPerBin = 8;

template <typename T>
int64_t count_pixels(const View<T, 4>& tensor) {
  return tensor.sizes[0] * tensor.sizes[2] * tensor.sizes[3];
}

template <typename T>
double pixels_in_batch(const View<T, 4>& tensor) {
  return static_cast<double>(count_pixels(tensor));
}

// `max_samples` is 0 if a bin reads all its pixels.
template <typename T>
unsigned subwarp_lanes(const View<const T, 4>& map, const View<T, 4>& output, double reads,
                       int64_t max_samples = 0) {
  const int64_t max_pixels =
      ceil_div(map.sizes[2], output.sizes[2]) * ceil_div(map.sizes[3], output.sizes[3]);
  return lanes_per_value(
      ForwardSizes{.channels = output.sizes[1],
                   .values = count_pixels(output) * output.sizes[1],
                   .max_points = max_samples > 0 ? max_samples : max_pixels,
                   .vectorized = will_be_vectorized(map, reads / pixels_in_batch(map))});
}

template <typename Real>
int taps_per_bin(const RoiAlign<Real>& pooler) {
  const int ratio = pooler.sampling_ratio > 0 ? pooler.sampling_ratio : kTypicalSamplingRatio;
  return ratio * ratio * kTapsPerSample;
}

template <typename T>
bool should_scatter(const View<const T, 4>& grad_output, const Pyramid<T>& grad_maps, int regions,
                    int terms_per_bin) {
  int64_t pixels = 0;
  for (int level = 0; level < grad_maps.count; ++level) {
    pixels += count_pixels(grad_maps.levels[level]);
  }
  return prefers_scatter(BackwardSizes{.channels = grad_output.sizes[1],
                                       .element_bytes = sizeof(T),
                                       .pixels = pixels,
                                       .bins = count_pixels(grad_output),
                                       .regions = regions,
                                       .terms_per_bin = terms_per_bin});
}

}  // namespace

template <typename T>
void roi_align(const CudaContext& context, const RoiAlign<Compute<T>>& pooler,
               const Pyramid<const T>& maps, const View<T, 4>& output) {
  const double reads_per_level = pixels_in_batch(output) * taps_per_bin(pooler) / maps.count;
  // The largest rois go to the coarsest level.
  if (const unsigned lanes = subwarp_lanes(maps.levels[maps.count - 1], output, reads_per_level,
                                           pooler.sampling_ratio * pooler.sampling_ratio)) {
    return subwarp_forward(context, SubwarpMean<T>{pooler, maps}, lanes, output);
  }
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
  const RoiRegions<RoiAlign<Compute<T>>> regions{pooler};
  if (should_scatter(grad_output, grad_maps, regions.count, taps_per_bin(pooler))) {
    return scatter(context, RoiAlignTerms<Compute<T>>{pooler}, grad_output, grad_maps);
  }
  gather<false>(context, regions, dense_nhwc(context, grad_output), grad_maps);
}

template <typename T>
void roi_pool(const CudaContext& context, const RoiPool& pooler, const View<const T, 4>& map,
              const View<T, 4>& output, const View<int32_t, 4>& argmax) {
  const double reads = pixels_in_batch(output) * kTypicalPixelsPerBin;
  if (const unsigned lanes = subwarp_lanes(map, output, reads)) {
    return subwarp_forward(context, SubwarpMax<T>{pooler, map}, lanes, output, argmax.data);
  }
  const RoiPoolFunctor<T> functor{pooler,
                                  prepare_input(context, map, reads / pixels_in_batch(map))};
  launch_forward(context, functor, output, argmax.data);
}

template <typename T>
void roi_pool_backward(const CudaContext& context, const RoiPool& pooler,
                       const View<const T, 4>& grad_output, const View<const int32_t, 4>& argmax,
                       const View<T, 4>& grad_map) {
  if constexpr (std::is_same_v<Compute<T>, float>) {
    const SharedScatterJob<T> job{pooler.rois, grad_output, argmax, grad_map};
    if (!context.deterministic && job.is_supported() && job.has_enough_blocks()) {
      return shared_scatter(context, job);
    }
  }
  if (is_sparse(pooler.rois.sizes[0], count_pixels(grad_output), count_pixels(grad_map),
                grad_map.sizes[1])) {
    return sparse_gather(context, SparseGatherJob<T>{pooler, grad_output, argmax, grad_map});
  }
  const RoiRegions<RoiPool> regions{pooler};
  const Pyramid<T> grad_maps{{grad_map}};
  if (should_scatter(grad_output, grad_maps, regions.count, 1)) {
    return scatter(context, RoiPoolTerms{pooler, argmax}, grad_output, grad_maps);
  }
  const int64_t argmax_pitch =
      round_up(argmax.sizes[1], std::max(kVectorChannels<T>, kVectorChannels<int32_t>));
  gather<true>(context, regions, dense_nhwc(context, grad_output), grad_maps,
               dense_nhwc(context, argmax, argmax_pitch));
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
  const GridRegions<Compute<T>> regions{pooler};
  const Pyramid<T> grad_maps{{gradients.of_map}};
  const View<const T, 4>& given = gradients.of_output;
  const bool scatters = should_scatter(given, grad_maps, regions.count, kTapsPerSample);
  const View<const T, 4> grad_output = scatters ? given : dense_nhwc(context, given);
  if (gradients.of_map && scatters) {
    scatter(context, RoiCropTerms<Compute<T>>{pooler}, grad_output, grad_maps);
  } else if (gradients.of_map) {
    gather<false>(context, regions, grad_output, grad_maps);
  }
  if (gradients.of_grid) {
    const double reads = pixels_in_batch(grad_output) * kTapsPerSample;
    grid_gradient(context, pooler, prepare_input(context, map, reads / pixels_in_batch(map)),
                  input_in_place(grad_output, !scatters || is_vectorized_nhwc(given)),
                  gradients.of_grid);
  }
}

#define INSTANTIATE(T) ENCODING_INSTANTIATE_POOLING(CudaContext, T)
ENCODING_FOR_EACH_DTYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace encoding_ops::kernels::detection
