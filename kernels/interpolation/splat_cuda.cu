// The totals come first, and each tap's weight is divided by the total at its place. Every mode is
// then a plain scatter, and the input's gradient a plain gather.
//
// The other gradients need the output's dot products with the incoming gradient. The output is a
// weighted sum of pixels, so those are the same sum of the pixels' dot products.
#include "kernels/interpolation/gpu/corners.cuh"
#include "kernels/interpolation/gpu/ordered_scatter.cuh"
#include "kernels/interpolation/gpu/scatter.cuh"
#include "kernels/interpolation/splat.h"

namespace encoding_ops::kernels::interpolation {
namespace {

using namespace gpu;

// Adds the weights of each pixel of a tile to its corners. The planes of `sums` are contiguous.
template <typename Real>
__device__ __forceinline__ void add_weights(const TileThread& thread, const Landing<Real>& landing,
                                            const Real (&weights)[2][2],
                                            const View<Real, 4>& sums) {
  TileScatter<Real, 2, 1> scatter(thread.pixel, landing.corner(),
                                  landing.takes_part && thread.leads_subwarp);
  scatter.set_weights(Bilinear<Real>::whole(), weights);
  const Point frame = frame_of(sums);
  scatter.add({1}, [&](Point at, const ChannelPack<Real, 1>& sum, bool from_far) {
    if (!is_in_frame(at, frame)) return;
    add_weighted(from_far, plane_of(sums, thread.image) + as_index(at.y * frame.x + at.x), 0,
                 sum.at);
  });
}

// It also clears the total masses, which spares a launch.
template <typename Real>
__global__ void __launch_bounds__(kTileThreads)
    maxima_kernel(const PixelTiles tiles, const Splatting<Real> stencil,
                  const View<Real, 4> totals) {
  const TileThread thread = tiles.own();
  const Motion<Real> motion = stencil.flow.load(thread.image, thread.pixel);
  const Real metric = stencil.metric(thread.image, thread.pixel);
  const auto landing = stencil.land(thread.pixel, motion, thread.has_pixel);
  const auto element = [&](int channel, Point at) {
    return plane_of(totals, thread.image, channel) + as_index(at.y * tiles.frame().x + at.x);
  };
  store_if(thread.has_pixel, element(kMassChannel, thread.pixel), Real{0});
  if (!landing.takes_part) return;
  // Pixels from far away may be very many, and most of them then need no atomic operation.
  const bool looks_first = is_far(thread.pixel, landing.corner(), 8 * kNearPixels);
  for_each_corner([&](int j, int i) {
    const Point at = landing.corner() + Point{j, i};
    if (landing.weight(j, i) == 0 || !is_in_frame(at, tiles.frame())) return;
    Real* const maximum = element(kMaximumChannel, at);
    if (!looks_first || !(*maximum >= metric)) atomic_max(maximum, metric);
  });
}

template <typename Real>
__global__ void __launch_bounds__(kTileThreads)
    totals_kernel(const PixelTiles tiles, const Splatting<Real> stencil,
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
  add_weights(thread, landing, weights, totals);
}

// One pixel's part in backward.
template <typename Real>
struct Splat {
  const Splatting<Real>& stencil;
  const TileThread& thread;
  Landing<Real> landing;
  Real metric;
  typename Splatting<Real>::Target targets[2][2];

  __device__ __forceinline__ Splat(const Splatting<Real>& stencil, const TileThread& thread)
      : stencil(stencil), thread(thread) {
    const Motion<Real> motion = stencil.flow.load(thread.image, thread.pixel);
    metric = stencil.metric(thread.image, thread.pixel);
    landing = stencil.land(thread.pixel, motion, thread.has_pixel);
    for_each_corner(
        [&](int j, int i) { targets[j][i] = stencil.target(thread.image, landing, {j, i}); });
  }

  [[nodiscard]] __device__ bool counts(int j, int i) const { return targets[j][i].divisor != 0; }

  // A corner's share of its place, at some bilinear weight.
  [[nodiscard]] __device__ __forceinline__ Real share(int j, int i, Real weight) const {
    return stencil.share(stencil.mass(metric, targets[j][i]) * weight, targets[j][i]);
  }

  // `dots` are those of the incoming gradient at each corner with the input, less the output there.
  __device__ __forceinline__ void write_gradients(const Real (&dots)[2][2],
                                                  const SplatGradients<Real>& gradients) const {
    Real of_weights[2][2];  // the bilinear ones
    Real of_metric[1] = {};
    for_each_corner([&](int j, int i) {
      const Real ratio = share(j, i, 1);
      const bool saturates = stencil.mode == SplatMode::kSoft && ratio > kLargestRatio<Real>;
      of_weights[j][i] = counts(j, i) ? dots[j][i] * (saturates ? kLargestRatio<Real> : ratio) : 0;
      const Real of_mass = stencil.mode == SplatMode::kLinear
                               ? stencil.share(dots[j][i], targets[j][i])
                               : of_weights[j][i];
      of_metric[0] += landing.weight(j, i) * of_mass;
    });
    Real slopes[2];
    landing.find_slopes(of_weights, slopes);
    if (!thread.leads_subwarp) return;
    store_pixel(gradients.of_flow, thread.image, thread.pixel, slopes);
    store_pixel(gradients.of_metric, thread.image, thread.pixel, of_metric);
  }
};

// Both are contiguous, and either may be absent.
template <typename Real>
struct Dots {
  View<Real, 4> of_corners;  // (B, 4, H, W)
  View<Real, 4> of_output;   // (B, 1, H, W)

  [[nodiscard]] __device__ __forceinline__ Real& of_corner(int image, Point pixel, int j,
                                                           int i) const {
    const unsigned place = pixel.y * frame_of(of_corners).x + pixel.x;
    return (plane_of(of_corners, image) + place)[(2 * j + i) * of_corners.strides[1]];
  }
};

// The stencil that sums the output's dot products.
template <typename Real>
struct DotSplatting : Splatting<Real> {
  Dots<Real> dots;

  // For one tap.
  __device__ __forceinline__ void read(int image, Point pixel, Panel tap,
                                       Real (&weights)[2][2]) const {
    weights[0][0] = this->metric(image, pixel);
    weights[1][1] = dots.of_corner(image, pixel, tap.first.y, tap.first.x);
  }

  __device__ __forceinline__ void weigh(int image, const Landing<Real>& landing, Panel tap,
                                        Real (&weights)[2][2]) const {
    const Real dot = weights[1][1];
    Splatting<Real>::weigh(image, landing, tap, weights);
    weights[0][0] *= dot;
  }
};

// The input is absent if only its own gradient is wanted.
template <typename T, bool kVectors>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks<T, 4>)
    gather_kernel(const PixelTiles tiles, const Splatting<Compute<T>> stencil,
                  const PackMap<const T, kVectors> input,
                  const PackMap<const T, kVectors> of_output, const PackMap<T, kVectors> of_input,
                  const SplatGradients<Compute<T>> gradients, const Dots<Compute<T>> kept) {
  using Real = Compute<T>;
  constexpr int kStep = kTeam<kVectors> * kPackSize<T>;
  const TileThread thread = tiles.own<kTeam<kVectors>, kPackSize<T>>();
  const Splat<Real> splat(stencil, thread);
  Corners corners(of_output, thread, splat.landing.corner(), tiles.frame());
  const T* from = input.address(thread.image, thread.first_channel, thread.pixel);
  T* to = of_input.address(thread.image, thread.first_channel, thread.pixel);
  Real weights[2][2];
  for_each_corner(
      [&](int j, int i) { weights[j][i] = splat.share(j, i, splat.landing.weight(j, i)); });

  Real dots[2][2] = {};
#pragma unroll 1
  for (int left = thread.end_channel - thread.first_channel; left > 0; left -= kStep) {
    const ChannelPack<T> own = input.load(from, left, static_cast<bool>(input));
    const auto taps = corners.load(left, [&](int j, int i) { return splat.counts(j, i); });
    ChannelPack<Real> sum{};
    for_each_corner([&](int j, int i) {
      sum.add(weights[j][i], taps.at(j, i));
      dots[j][i] = own.widened().add_dot(dots[j][i], taps.at(j, i));
    });
    of_input.store(to, left, sum, of_input && thread.has_pixel);
    from = input.after_packs(from, kTeam<kVectors>);
    to = of_input.after_packs(to, kTeam<kVectors>);
    corners.advance();
  }
  if (!input) return;
  for_each_corner([&](int j, int i) { dots[j][i] = sum_lanes<1, kTeam<kVectors>>(dots[j][i]); });
  if (!kept.of_corners) return splat.write_gradients(dots, gradients);

  for_each_corner([&](int j, int i) {
    const Real dot = splat.counts(j, i) ? dots[j][i] : 0;
    weights[j][i] *= dot;
    store_if(thread.leads_subwarp, &kept.of_corner(thread.image, thread.pixel, j, i), dot);
  });
  if (kept.of_output) add_weights(thread, splat.landing, weights, kept.of_output);
}

template <typename Real>
__global__ void __launch_bounds__(kTileThreads)
    gradients_kernel(const PixelTiles tiles, const Splatting<Real> stencil, const Dots<Real> kept,
                     const SplatGradients<Real> gradients) {
  const TileThread thread = tiles.own();
  Real dots[2][2];
  for_each_corner(
      [&](int j, int i) { dots[j][i] = kept.of_corner(thread.image, thread.pixel, j, i); });
  const Splat<Real> splat(stencil, thread);
  for_each_corner([&](int j, int i) {
    const Point at = nearest_in_frame(splat.landing.corner() + Point{j, i}, tiles.frame());
    dots[j][i] -= plane_of(kept.of_output, thread.image)[as_index(at.y * tiles.frame().x + at.x)];
  });
  splat.write_gradients(dots, gradients);
}

template <typename Real>
Splatting<Real> splatting(const SplatInputs<Real>& inputs, const View<const Real, 4>& totals) {
  return {{Flow<Real>::from(-1, inputs.flow)},
          inputs.metric,
          inputs.mode,
          one_channel(totals, kMassChannel),
          one_channel(totals, kMaximumChannel)};
}

template <typename T, typename Real>
void gather(const CudaContext& context, const Splatting<Real>& shares,
            const View<const T, 4>& input, const SplatGradients<Real>& gradients,
            const Dots<Real>& kept) {
  const bool needs_dots = gradients.of_flow || gradients.of_metric;
  const auto of_output = gradients.of_output.template as<const T>();
  const auto of_input = gradients.of_input.template as<T>();
  const auto run = [&]<bool kVectors>() {
    const auto tiles = needs_dots ? PixelTiles::with_all_channels(input, kTeam<kVectors>)
                                  : PixelTiles::for_occupancy(context, input, kTeam<kVectors>);
    launch(context, gather_kernel<T, kVectors>, tiles.shape(), tiles, shares,
           needs_dots ? input : View<const T, 4>{}, of_output, of_input, gradients, kept);
  };
  for_layout(run, input, of_output, of_input);
}

}  // namespace

template <typename Real>
void splat(const CudaContext& context, const SplatInputs<Real>& inputs, const AnyMap<Real>& output,
           const View<Real, 4>& totals) {
  const Splatting<Real> shares = splatting(inputs, totals.as_const());
  Splatting<Real> masses = shares;
  masses.totals = {};
  const View<Real, 4> total_masses = one_channel(totals, kMassChannel);
  const auto tiles = PixelTiles(inputs.flow.size(0), frame_of(inputs.flow), 1, 1);
  const int64_t totals_size = totals.sizes[0] * totals.sizes[1] * pixels_of(totals);
  if (shares.maxima) {
    filled(context, totals.data, totals_size, 0xff);
    launch(context, maxima_kernel<Real>, tiles.shape(), tiles, masses, totals);
  } else if (totals && !context.deterministic) {
    zeroed(context, totals.data, totals_size);
  }
  inputs.input.with_view([&]<typename T>(const View<const T, 4>& input) {
    const View<T, 4> result = output.template as<T>();
    if (context.deterministic) {
      with_sources(context, masses, input.sizes[0], frame_of(input), [&](const Sources& sources) {
        if (totals) scatter_in_order(context, masses, sources, {}, total_masses);
        scatter_in_order(context, shares, sources, input, result);
      });
      return;
    }
    if (totals) launch(context, totals_kernel<Real>, tiles.shape(), tiles, masses, total_masses);
    for_layout([&]<bool kVectors>() { scatter<kVectors>(context, shares, input, result); }, input,
               result);
  });
}

template <typename Real>
void splat_backward(const CudaContext& context, const SplatInputs<Real>& inputs,
                    const View<const Real, 4>& totals, const SplatGradients<Real>& gradients) {
  const Splatting<Real> shares = splatting(inputs, totals);
  const auto gather_into = [&](const Dots<Real>& kept) {
    inputs.input.with_view(
        [&](const auto& input) { gather(context, shares, input, gradients, kept); });
  };
  if (!totals || !(gradients.of_flow || gradients.of_metric)) return gather_into({});

  const int64_t images = totals.sizes[0];
  const Point frame = frame_of(totals);
  const Dots<Real> kept{scratch_map<Real>(context, images, 4, frame),
                        scratch_map<Real>(context, images, 1, frame)};
  if (context.deterministic) {
    gather_into({kept.of_corners, {}});
    with_sources(context, shares, images, frame, [&](const Sources& sources) {
      scatter_in_order(context, DotSplatting<Real>{shares, kept}, sources, {}, kept.of_output);
    });
  } else {
    gather_into({kept.of_corners, zero_sums(context, kept.of_output.data, kept.of_output)});
  }
  const auto tiles = PixelTiles::with_all_channels(totals);
  launch(context, gradients_kernel<Real>, tiles.shape(), tiles, shares, kept, gradients);
}

#define INSTANTIATE(Real)                                                                \
  template void splat(const CudaContext&, const SplatInputs<Real>&, const AnyMap<Real>&, \
                      const View<Real, 4>&);                                             \
  template void splat_backward(const CudaContext&, const SplatInputs<Real>&,             \
                               const View<const Real, 4>&, const SplatGradients<Real>&);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace encoding_ops::kernels::interpolation
