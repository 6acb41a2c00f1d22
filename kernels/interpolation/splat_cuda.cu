// `softsplat` on the GPU; splat.h has the formulas. The kernels run in this order:
//
//   forward    maxima_kernel             kSoft only
//              totals_kernel             all modes but kSum
//              scatter_kernel            the output (gpu/scatter.cuh)
//   backward   gather_kernel             grad_input, and the dot products
//              finish_gradients_kernel   grad_flow and grad_metric, if there are totals
//
// A block owns a tile of source pixels, and a thread (a sub-warp in the vectorized gather_kernel)
// one pixel. In deterministic mode, gpu/deterministic_scatter.cuh replaces every atomic sum.
#include "kernels/interpolation/gpu/corners.cuh"
#include "kernels/interpolation/gpu/deterministic_scatter.cuh"
#include "kernels/interpolation/gpu/scatter.cuh"
#include "kernels/interpolation/splat.h"

namespace encoding_ops::kernels::interpolation {
namespace {

using namespace gpu;

// Adds each source pixel's weights to its four corners. All threads of a block call this together.
// The planes of `sums` are contiguous.
template <typename Real>
__device__ __forceinline__ void add_weights(const PixelTiles& tiles, const TileThread& thread,
                                            const Landing<Real>& landing,
                                            const Real (&weights)[2][2],
                                            const View<Real, 4>& sums) {
  TileScatter<Real, 2, 1> scatter(thread.pixel, landing.corner(),
                                  landing.is_active && thread.leads_subwarp, tiles.is_linear());
  scatter.set_weights(BilinearStencil<Real>::whole(), weights);
  const Point frame = frame_of(sums);
  scatter.add({1}, [&](Point at, const ChannelPack<Real, 1>& sum, bool from_far) {
    if (!is_in_frame(at, frame)) return;
    add_weighted(from_far, plane_of(sums, thread.image) + as_index(at.y * frame.x + at.x), 0,
                 sum.at);
  });
}

// Finds each target's largest metric, with one atomic maximum for each corner. It also zeroes the
// total masses, which saves a launch.
template <typename Real>
__global__ void __launch_bounds__(kTileThreads)
    maxima_kernel(const PixelTiles tiles, const SplatStencil<Real> stencil,
                  const View<Real, 4> totals) {
  const TileThread thread = tiles.own();
  const Motion<Real> motion = stencil.flow.load(thread.image, thread.pixel);
  const Real metric = stencil.metric(thread.image, thread.pixel);
  const auto landing = stencil.land(thread.pixel, motion, thread.has_pixel);
  const auto element = [&](int channel, Point at) {
    return plane_of(totals, thread.image, channel) + as_index(at.y * tiles.frame().x + at.x);
  };
  store_if(thread.has_pixel, element(kMassChannel, thread.pixel), Real{0});
  if (!landing.is_active) return;
  // Very many distant sources may land on one target. Reading the maximum first lets most of them
  // skip the atomic.
  const bool reads_first = is_far(thread.pixel, landing.corner(), 8 * kNearPixels);
  for_each_corner([&](int j, int i) {
    const Point at = landing.corner() + Point{j, i};
    if (landing.weight(j, i) == 0 || !is_in_frame(at, tiles.frame())) return;
    Real* const maximum = element(kMaximumChannel, at);
    if (!reads_first || !(*maximum >= metric)) atomic_max(maximum, metric);
  });
}

template <typename Real>
__global__ void __launch_bounds__(kTileThreads)
    totals_kernel(const PixelTiles tiles, const SplatStencil<Real> stencil,
                  const View<Real, 4> totals) {
  const TileThread thread = tiles.own();
  const Motion<Real> motion = stencil.flow.load(thread.image, thread.pixel);
  const Real metric = stencil.metric(thread.image, thread.pixel);
  const auto landing = stencil.land(thread.pixel, motion, thread.has_pixel);
  Real weights[2][2];
  for_each_corner([&](int j, int i) {
    weights[j][i] =
        stencil.mass(metric, stencil.target(thread.image, landing, {j, i})) * landing.weight(j, i);
  });
  add_weights(tiles, thread, landing, weights, totals);
}

// What backward knows about one source pixel and its four targets.
template <typename Real>
struct SourceSplat {
  const SplatStencil<Real>& stencil;
  const TileThread& thread;
  Landing<Real> landing;
  Real metric;
  typename SplatStencil<Real>::Target targets[2][2];

  __device__ __forceinline__ SourceSplat(const SplatStencil<Real>& stencil,
                                         const TileThread& thread)
      : stencil(stencil), thread(thread) {
    const Motion<Real> motion = stencil.flow.load(thread.image, thread.pixel);
    metric = stencil.metric(thread.image, thread.pixel);
    landing = stencil.land(thread.pixel, motion, thread.has_pixel);
    for_each_corner(
        [&](int j, int i) { targets[j][i] = stencil.target(thread.image, landing, {j, i}); });
  }

  [[nodiscard]] __device__ bool is_valid(int j, int i) const { return targets[j][i].divisor != 0; }

  // weight * mass / total at one corner.
  [[nodiscard]] __device__ __forceinline__ Real normalize(int j, int i, Real weight) const {
    return stencil.normalize(stencil.mass(metric, targets[j][i]) * weight, targets[j][i]);
  }

  // At each corner q, `dots` has grad_output(q) . (input(p) - output(q)). In kSum it lacks the
  // output's term.
  __device__ __forceinline__ void write_gradients(const Real (&dots)[2][2],
                                                  const SplatGradients<Real>& gradients) const {
    Real grad_weights[2][2];  // of the bilinear weights
    Real grad_metric[1] = {};
    for_each_corner([&](int j, int i) {
      const Real ratio = normalize(j, i, 1);
      const bool saturates = stencil.mode == SplatMode::kSoft && ratio > kMaxRatio<Real>;
      grad_weights[j][i] = is_valid(j, i) ? dots[j][i] * (saturates ? kMaxRatio<Real> : ratio) : 0;
      const Real grad_mass = stencil.mode == SplatMode::kLinear
                                 ? stencil.normalize(dots[j][i], targets[j][i])
                                 : grad_weights[j][i];
      grad_metric[0] += landing.weight(j, i) * grad_mass;
    });
    Real flow_gradient[2];
    landing.compute_flow_gradient(grad_weights, flow_gradient);
    if (!thread.leads_subwarp) return;
    store_pixel(gradients.of_flow, thread.image, thread.pixel, flow_gradient);
    store_pixel(gradients.of_metric, thread.image, thread.pixel, grad_metric);
  }
};

// The dot products that gather_kernel leaves for finish_gradients_kernel. Both maps are contiguous,
// and either may be absent.
template <typename Real>
struct SavedDots {
  View<Real, 4> per_corner;   // (B, 4, H, W): grad_output(q) . input(p), at source p
  View<Real, 4> output_dots;  // (B, 1, H, W): grad_output(q) . output(q), at target q

  [[nodiscard]] __device__ __forceinline__ Real& at_corner(int image, Point pixel, int j,
                                                           int i) const {
    const unsigned place = pixel.y * frame_of(per_corner).x + pixel.x;
    return (plane_of(per_corner, image) + place)[(2 * j + i) * per_corner.strides[1]];
  }
};

// Multiplies each weight by its corner's dot product, so that sum_weights() gives
// `output_dots`.
template <typename Real>
struct DotStencil : SplatStencil<Real> {
  SavedDots<Real> dots;

  // These two take a panel of one tap, and pass its dot product in weights[1][1].
  __device__ __forceinline__ void load_weights(int image, Point pixel, Panel tap,
                                               Real (&weights)[2][2]) const {
    weights[0][0] = this->metric(image, pixel);
    weights[1][1] = dots.at_corner(image, pixel, tap.first.y, tap.first.x);
  }

  __device__ __forceinline__ void finish_weights(int image, const Landing<Real>& landing, Panel tap,
                                                 Real (&weights)[2][2]) const {
    const Real dot = weights[1][1];
    SplatStencil<Real>::finish_weights(image, landing, tap, weights);
    weights[0][0] *= dot;
  }
};

// One pass over grad_output at a source's corners gives both
//
//   grad_input[c](p) = sum_q weight(p, q) * grad_output[c](q)
//   dots(p, q)       = sum_c input[c](p) * grad_output[c](q)
//
// In kSum, the flow's gradient follows at once. The other modes save the dot products, because they
// need a sum over all of a target's sources first. `input` is absent if only grad_input is wanted.
template <typename T, bool kVectorized>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks<T, 4>)
    gather_kernel(const PixelTiles tiles, const SplatStencil<Compute<T>> stencil,
                  const PackMap<const T, kVectorized> input,
                  const PackMap<const T, kVectorized> grad_output,
                  const PackMap<T, kVectorized> grad_input,
                  const SplatGradients<Compute<T>> gradients, const SavedDots<Compute<T>> saved) {
  using Real = Compute<T>;
  constexpr int kStep = kSubwarpSize<kVectorized> * kPackSize<T>;
  const TileThread thread = tiles.own<kSubwarpSize<kVectorized>, kPackSize<T>>();
  const SourceSplat<Real> splat(stencil, thread);
  CornerIterator corners(grad_output, thread, splat.landing.corner(), tiles.frame());
  const T* from = input.address(thread.image, thread.first_channel, thread.pixel);
  T* to = grad_input.address(thread.image, thread.first_channel, thread.pixel);
  Real weights[2][2];
  for_each_corner(
      [&](int j, int i) { weights[j][i] = splat.normalize(j, i, splat.landing.weight(j, i)); });

  Real dots[2][2] = {};
#pragma unroll 1
  for (int remaining = thread.end_channel - thread.first_channel; remaining > 0;
       remaining -= kStep) {
    const ChannelPack<T> values = input.load(from, remaining, static_cast<bool>(input));
    const auto taps = corners.load(remaining, [&](int j, int i) { return splat.is_valid(j, i); });
    ChannelPack<Real> sum{};
    for_each_corner([&](int j, int i) {
      sum.add(weights[j][i], taps.at(j, i));
      dots[j][i] = values.widened().add_dot(dots[j][i], taps.at(j, i));
    });
    grad_input.store(to, remaining, sum, grad_input && thread.has_pixel);
    from = input.after_packs(from, kSubwarpSize<kVectorized>);
    to = grad_input.after_packs(to, kSubwarpSize<kVectorized>);
    corners.advance();
  }
  if (!input) return;
  for_each_corner(
      [&](int j, int i) { dots[j][i] = sum_lanes<1, kSubwarpSize<kVectorized>>(dots[j][i]); });
  if (!saved.per_corner) return splat.write_gradients(dots, gradients);

  for_each_corner([&](int j, int i) {
    const Real dot = splat.is_valid(j, i) ? dots[j][i] : 0;
    weights[j][i] *= dot;
    store_if(thread.leads_subwarp, &saved.at_corner(thread.image, thread.pixel, j, i), dot);
  });
  if (saved.output_dots) add_weights(tiles, thread, splat.landing, weights, saved.output_dots);
}

template <typename Real>
__global__ void __launch_bounds__(kTileThreads)
    finish_gradients_kernel(const PixelTiles tiles, const SplatStencil<Real> stencil,
                            const SavedDots<Real> saved, const SplatGradients<Real> gradients) {
  const TileThread thread = tiles.own();
  Real dots[2][2];
  for_each_corner(
      [&](int j, int i) { dots[j][i] = saved.at_corner(thread.image, thread.pixel, j, i); });
  const SourceSplat<Real> splat(stencil, thread);
  for_each_corner([&](int j, int i) {
    const Point at = nearest_in_frame(splat.landing.corner() + Point{j, i}, tiles.frame());
    dots[j][i] -=
        plane_of(saved.output_dots, thread.image)[as_index(at.y * tiles.frame().x + at.x)];
  });
  splat.write_gradients(dots, gradients);
}

template <typename Real>
SplatStencil<Real> make_stencil(const SplatInputs<Real>& inputs,
                                const View<const Real, 4>& totals) {
  return {{FlowField<Real>::starting_at(-1, inputs.flow)},
          inputs.metric,
          inputs.mode,
          one_channel(totals, kMassChannel),
          one_channel(totals, kMaximumChannel)};
}

template <typename T, typename Real>
void gather(const CudaContext& context, const SplatStencil<Real>& normalized,
            const View<const T, 4>& input, const SplatGradients<Real>& gradients,
            const SavedDots<Real>& saved) {
  const bool needs_dots = gradients.of_flow || gradients.of_metric;
  const auto grad_output = gradients.of_output.template as<const T>();
  const auto grad_input = gradients.of_input.template as<T>();
  const auto run = [&]<bool kVectorized>() {
    const auto tiles = needs_dots
                           ? PixelTiles::with_all_channels(input, kSubwarpSize<kVectorized>)
                           : PixelTiles::for_occupancy(context, input, kSubwarpSize<kVectorized>);
    launch(context, gather_kernel<T, kVectorized>, tiles.shape(), tiles, normalized,
           needs_dots ? input : View<const T, 4>{}, grad_output, grad_input, gradients, saved);
  };
  for_layout(run, input, grad_output, grad_input);
}

}  // namespace

template <typename Real>
void splat(const CudaContext& context, const SplatInputs<Real>& inputs, const AnyMap<Real>& output,
           const View<Real, 4>& totals) {
  const SplatStencil<Real> normalized = make_stencil(inputs, totals.as_const());
  SplatStencil<Real> unnormalized = normalized;
  unnormalized.totals = {};
  const View<Real, 4> total_masses = one_channel(totals, kMassChannel);
  const auto tiles = PixelTiles(inputs.flow.size(0), frame_of(inputs.flow), 1, 1);
  const int64_t totals_size = totals.sizes[0] * totals.sizes[1] * pixels_of(totals);
  if (normalized.maxima) {
    filled(context, totals.data, totals_size, 0xff);
    launch(context, maxima_kernel<Real>, tiles.shape(), tiles, unnormalized, totals);
  } else if (totals && !context.deterministic) {
    zeroed(context, totals.data, totals_size);
  }
  inputs.input.with_view([&]<typename T>(const View<const T, 4>& input) {
    const View<T, 4> result = output.template as<T>();
    if (context.deterministic) {
      with_inverse_index(context, unnormalized, [&](const InverseIndex& index) {
        if (totals) sum_weights(context, unnormalized, index, total_masses);
        deterministic_scatter(context, normalized, index, input, result);
      });
      return;
    }
    if (totals)
      launch(context, totals_kernel<Real>, tiles.shape(), tiles, unnormalized, total_masses);
    for_layout(
        [&]<bool kVectorized>() { scatter<kVectorized>(context, normalized, input, result); },
        input, result);
  });
}

template <typename Real>
void splat_backward(const CudaContext& context, const SplatInputs<Real>& inputs,
                    const View<const Real, 4>& totals, const SplatGradients<Real>& gradients) {
  const SplatStencil<Real> normalized = make_stencil(inputs, totals);
  const auto gather_into = [&](const SavedDots<Real>& saved) {
    inputs.input.with_view(
        [&](const auto& input) { gather(context, normalized, input, gradients, saved); });
  };
  if (!totals || !(gradients.of_flow || gradients.of_metric)) return gather_into({});

  const int64_t images = totals.sizes[0];
  const Point frame = frame_of(totals);
  const SavedDots<Real> saved{scratch_map<Real>(context, images, 4, frame),
                              scratch_map<Real>(context, images, 1, frame)};
  if (context.deterministic) {
    gather_into({saved.per_corner, {}});
    with_inverse_index(context, normalized, [&](const InverseIndex& index) {
      sum_weights(context, DotStencil<Real>{normalized, saved}, index, saved.output_dots);
    });
  } else {
    gather_into({saved.per_corner, zero_sums(context, saved.output_dots.data, saved.output_dots)});
  }
  const auto tiles = PixelTiles::with_all_channels(totals);
  launch(context, finish_gradients_kernel<Real>, tiles.shape(), tiles, normalized, saved,
         gradients);
}

#define INSTANTIATE(Real)                                                                \
  template void splat(const CudaContext&, const SplatInputs<Real>&, const AnyMap<Real>&, \
                      const View<Real, 4>&);                                             \
  template void splat_backward(const CudaContext&, const SplatInputs<Real>&,             \
                               const View<const Real, 4>&, const SplatGradients<Real>&);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace encoding_ops::kernels::interpolation
