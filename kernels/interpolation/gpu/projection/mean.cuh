// `flow_projection` and `depth_flow_projection`. Each source pixel p adds to the four corners q of
// its landing, clamped to the frame and without bilinear weights:
//
//   total(q) = sum_p w(p)        output(q) = -sum_p w(p) * flow(p) / total(q)
//
// The four terms are equal, so a source adds only to its first corner, in `cell_sums`. A 2 x 2 box
// filter over those then gives the sums above, with a quarter of the atomics.
#pragma once

#include "kernels/core/gpu/float_accumulator.cuh"
#include "kernels/interpolation/gpu/ordered_gather.cuh"
#include "kernels/interpolation/gpu/projection/fill.cuh"
#include "kernels/interpolation/gpu/projection/source_pixels.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// The planes of `cell_sums` are -w * u, -w * v and w.
inline constexpr int kSumPlanes = 3;

template <typename Real>
__device__ __forceinline__ Real term_of(const Motion<Real>& motion, Real weight, int plane) {
  return plane < 2 ? -weight * motion.uv[plane] : weight;
}

// A thread adds its four source pixels atomically to `cell_sums`, which starts at zero.
template <typename Real>
__global__ void __launch_bounds__(kProjectionThreads)
    accumulate_kernel(const ProjectionTiles tiles, const SourceMaps<Real> sources,
                      const View<Real, 4> cell_sums) {
  const ProjectionThread thread(tiles);
  for_each_source(thread, sources, [&](int n, const SourcePixel<Real>& source) {
    if (!source.landing.is_active) return;
    const Point target = source.landing.corner();
    Real terms[kSumPlanes];
#pragma unroll
    for (int c = 0; c < kSumPlanes; ++c)
      terms[c] = term_of(source.landing.motion, source.weight, c);
    add_weighted(is_far(thread.pixel(n), target), thread.plane(cell_sums) + thread.offset(target),
                 cell_sums.strides[1], terms);
  });
}

// The same sums, as the terms of ordered_gather().
template <typename Scalar>
struct CellTerms {
  using Real = Scalar;
  static constexpr int kChannels = kSumPlanes;

  SourceMaps<Real> stencil;
  View<Real, 4> cell_sums;

  __device__ __forceinline__ void add(Real (&sums)[kChannels], const TileThread& target,
                                      Point source) const {
    const Motion<Real> motion = stencil.flow.load(target.image, source);
    Real weight[1] = {1};
    load_pixel(stencil.weights, target.image, source, weight);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c] += term_of(motion, weight[0], c);
  }

  __device__ __forceinline__ void finish(Real (&sums)[kChannels], const TileThread& target) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      cell_sums(target.image, c, target.pixel.y, target.pixel.x) = sums[c];
  }
};

// Applies the box filter and divides. A thread owns four target pixels of a column, which share
// five rows of horizontal sums. `donors` is absent unless holes are to be filled.
template <typename Real>
__global__ void __launch_bounds__(kProjectionThreads)
    normalize_kernel(const ProjectionTiles tiles, const View<const Real, 4> cell_sums,
                     const AnyMap<Real> output, const View<Real, 4> totals,
                     const DonorSegments donors) {
  const ProjectionThread thread(tiles);
  const Point first = thread.pixel(0);
  // In the last column, the clamp puts a source's right corners on its left ones, so the cell
  // counts twice. The same holds for the last row.
  const Real column_count = first.x == thread.frame.x - 1 ? 2 : 1;
  Real rows[kSumPlanes][kRowsPerThread + 1];  // the first is the halo row above
#pragma unroll
  for (int c = 0; c < kSumPlanes; ++c) {
#pragma unroll
    for (int n = 0; n <= kRowsPerThread; ++n) {
      const int y = first.y + n - 1;
      const bool exists = y >= 0 && y < thread.frame.y;
      const Real* const at = thread.plane(cell_sums, c) + thread.offset({exists ? y : 0, first.x});
      rows[c][n] =
          load_or_zero(exists && first.x > 0, at - 1) + column_count * load_or_zero(exists, at);
    }
  }

  Real means[kRowsPerThread][2];
  bool is_donor[kRowsPerThread];
  for_each_row([&](int n) {
    const Real row_count = thread.pixel(n).y == thread.frame.y - 1 ? 2 : 1;
    const auto sum = [&](int c) { return rows[c][n] + row_count * rows[c][n + 1]; };
    const Real total = sum(2);
    is_donor[n] = thread.has_pixel(n) && !is_hole(total);
#pragma unroll
    for (int c = 0; c < 2; ++c) means[n][c] = is_donor[n] ? sum(c) / total : 0;
    store_if(thread.has_pixel(n), thread.plane(totals) + thread.offset(thread.pixel(n)), total);
  });
  thread.store(output, means);
  if (donors) record_donors(thread, is_donor, donors);
}

// A gather, in which a thread owns one source pixel. Over its corners q that are not holes:
//
//   grad_flow   = -sum_q grad_output(q) * w / total(q)
//   grad_weight = -sum_q grad_output(q) . (flow + output(q)) / total(q)
//
// `output` is absent unless grad_weight is wanted.
template <typename Real>
__global__ void __launch_bounds__(kTileThreads)
    mean_backward_kernel(const PixelTiles tiles, const SourceMaps<Real> sources,
                         const AnyMap<const Real> output, const View<const Real, 4> totals,
                         const ProjectionGradients<Real> gradients) {
  const TileThread thread = tiles.own();
  if (!thread.has_pixel) return;
  const Motion<Real> motion = sources.flow.load(thread.image, thread.pixel);
  Real weight[1] = {1};
  load_pixel(sources.weights, thread.image, thread.pixel, weight);
  const auto landing = sources.land(thread.pixel, motion, true);
  const auto target = [&](int j, int i) {
    return Point{min(landing.y.cell + j, tiles.frame().y - 1),
                 min(landing.x.cell + i, tiles.frame().x - 1)};
  };
  const auto load_corners = [&](const AnyMap<const Real>& map, auto& to) {
    with_element(map, thread.image, 0, landing.corner(), [&](const auto* first) {
      for_each_corner([&](int j, int i) {
        const Point step = target(j, i) - landing.corner();
        const auto* const at = first + (step.y ? map.stride(2) : 0) + (step.x ? map.stride(3) : 0);
#pragma unroll
        for (int c = 0; c < 2; ++c) to[j][i][c] = widen(at[c * map.stride(1)]);
      });
    });
  };

  Real total[2][2];
  Real grad[2][2][2] = {};
  Real mean[2][2][2] = {};
  for_each_corner([&](int j, int i) {
    const Point at = target(j, i);
    total[j][i] = plane_of(totals, thread.image)[as_index(at.y * tiles.frame().x + at.x)];
  });
  load_corners(output, mean);
  load_corners(gradients.of_output, grad);

  Real grad_flow[2] = {};
  Real grad_weight[1] = {};
  for_each_corner([&](int j, int i) {
    if (!landing.is_active || is_hole(total[j][i])) return;
    const Real normalized_weight = fast_divide(weight[0], total[j][i]);
    Real dot = 0;
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      grad_flow[c] -= normalized_weight * grad[j][i][c];
      dot += grad[j][i][c] * (motion.uv[c] + mean[j][i][c]);
    }
    grad_weight[0] -= fast_divide(dot, total[j][i]);
  });
  store_pixel(gradients.of_flow, thread.image, thread.pixel, grad_flow);
  store_pixel(gradients.of_inv_depth, thread.image, thread.pixel, grad_weight);
}

template <typename Real>
void launch_projection(const CudaContext& context, const SourceMaps<Real>& sources,
                       const View<Real, 4>& output, const View<Real, 4>& totals,
                       const DonorSegments& donors) {
  const int64_t images = output.sizes[0];
  const Point frame = frame_of(output);
  const ProjectionTiles tiles(images, frame);
  const auto cell_sums = scratch_map<Real>(context, images, kSumPlanes, frame);
  if (context.deterministic) {
    with_inverse_index(context, sources, [&](const InverseIndex& index) {
      ordered_gather(context, index, CellTerms<Real>{sources, cell_sums}, kSumPlanes);
    });
  } else {
    zeroed(context, cell_sums.data, images * cell_sums.strides[0]);
    launch(context, accumulate_kernel<Real>, tiles.shape(), tiles, sources, cell_sums);
  }
  launch(context, normalize_kernel<Real>, tiles.shape(), tiles, cell_sums.as_const(), output,
         totals, donors);
}

template <typename Real>
void launch_projection_backward(const CudaContext& context, const SourceMaps<Real>& sources,
                                const View<const Real, 4>& output,
                                const View<const Real, 4>& totals,
                                const ProjectionGradients<Real>& gradients) {
  const auto tiles = PixelTiles::with_all_channels(totals);
  launch(context, mean_backward_kernel<Real>, tiles.shape(), tiles, sources,
         gradients.of_inv_depth ? output : View<const Real, 4>{}, totals, gradients);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
