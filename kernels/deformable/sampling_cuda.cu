// The CUDA launchers of sampling.h. The kernels are in gpu/.
#include "kernels/deformable/gpu/query_kernels.cuh"
#include "kernels/deformable/gpu/sinks.cuh"
#include "kernels/deformable/gpu/sorted_scatter.cuh"
#include "kernels/deformable/gpu/span_scatter.cuh"
#include "kernels/deformable/sampling.h"

namespace encoding_ops::kernels::deformable {
namespace {

int64_t samples_per_head(const SampleSizes& sizes) {
  return int64_t{sizes.queries} * sizes.levels * sizes.points;
}

template <typename T, typename Samples>
void scatter_in_fixed_point(const CudaContext& context, const Samples& samples,
                            const ScatterJob<T>& job, const View<Compute<T>, 4>& totals) {
  using Real = Compute<T>;
  const auto [images, pixels, heads, channels] = totals.sizes;
  const int64_t per_image = pixels * heads * channels;
  const int64_t count = images * per_image;
  auto* const bounds =
      zeroed(context, context.scratch<TermBounds<Real>>(images * heads), images * heads);
  const QueryJob<T> queries(samples.sizes, {nullptr, {images, pixels, heads, channels}});
  launch(context, term_bounds_kernel<T, Samples>, queries.shape(), samples, queries,
         reinterpret_cast<const uint4*>(job.grad_rows), bounds);

  const FixedPointSink<Real> sink{
      .sums = {zeroed(context, context.scratch<FixedPointSum<Real>>(count), count),
               {images, pixels, heads, channels},
               {per_image, heads * channels, channels, 1}},
      .bounds = bounds,
      .log2_terms = static_cast<int>(std::bit_width<uint64_t>(samples_per_head(samples.sizes)))};
  launch(context, scatter_kernel<T, Samples, FixedPointSink<Real>>, job.shape(), samples, job,
         sink);
  const int64_t blocks = ceil_div(count / kSumChannels, kFinishThreads);
  launch(context, add_fixed_point_kernel<Real>,
         LaunchShape{.blocks = blocks, .threads = kFinishThreads}, sink,
         reinterpret_cast<SumPack<Real>*>(totals.data), Divisor(per_image / kSumChannels),
         Divisor(channels / kSumChannels));
}

}  // namespace

template <typename T, typename Samples>
void gather(const CudaContext& context, const Samples& samples, const View<const T, 4>& map,
            T* rows) {
  const QueryJob<T> job(samples.sizes, map);
  launch(context, gather_kernel<T, Samples>, job.shape(), samples, job,
         reinterpret_cast<uint4*>(rows));
}

template <typename T, typename Samples>
void sample_gradients(const CudaContext& context, const Samples& samples,
                      const View<const T, 4>& map, const T* grad_rows) {
  const QueryJob<T> job(samples.sizes, map);
  auto kernel = sample_gradients_kernel<T, Samples, false>;
  if constexpr (sizeof(T) == 2) {
    constexpr auto kByMma = sample_gradients_kernel<T, Samples, true>;
    if (job.vectors == kMinQueryLanes && !context.portable &&
        prepare_kernel<kByMma>(context, gpu_limits(context)).capability >= 80) {
      kernel = kByMma;
    }
  }
  launch(context, kernel, job.shape(), samples, job, reinterpret_cast<const uint4*>(grad_rows));
}

template <typename T, typename Samples>
void scatter(const CudaContext& context, const Samples& samples, const T* grad_rows,
             const View<Compute<T>, 4>& sums) {
  using Real = Compute<T>;
  const ScatterJob<T> job(samples.sizes, grad_rows, sums.sizes[3]);
  if (context.deterministic) return scatter_in_fixed_point(context, samples, job, sums);
  const int64_t ranges =
      samples_per_head(samples.sizes) / (kSamplesPerThread<Real> << job.log2_lanes);
  launch(context, scatter_kernel<T, Samples, AtomicSink<Real>>, job.shape(), samples, job,
         AtomicSink<Real>{.sums = sums, .may_drift = ranges > kPlainTerms / 8});
}

template <typename T>
void scatter_few(const CudaContext& context, const AttentionSamples<float>& samples,
                 const T* grad_rows, const View<T, 4>& grad_map) {
  const SpanJob<T> job(samples.sizes, grad_rows, grad_map);
  launch(context, span_scatter_kernel<T>, job.shape(samples.sizes.levels), samples, job);
}

ENCODING_INSTANTIATE_SAMPLING(CudaContext)
template void scatter_few(const CudaContext&, const AttentionSamples<float>&, const Half*,
                          const View<Half, 4>&);
template void scatter_few(const CudaContext&, const AttentionSamples<float>&, const BFloat16*,
                          const View<BFloat16, 4>&);

}  // namespace encoding_ops::kernels::deformable
