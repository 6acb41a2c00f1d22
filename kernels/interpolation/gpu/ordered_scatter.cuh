// The scatter of scatter.cuh, with the same bits on every run.
#pragma once

#include "kernels/interpolation/gpu/sources.cuh"
#include "kernels/interpolation/gpu/stencils.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// The places whose taps go to `target`. The clamp sends it all those beyond the border.
template <typename Stencil>
__device__ __forceinline__ Rectangle catchment(const Stencil& stencil, Point target, Point frame) {
  const int beyond = Stencil::kClamps ? stencil.side() : 0;
  return {
      target - Point{target.y == 0 ? beyond : 0, target.x == 0 ? beyond : 0},
      target + Point{target.y == frame.y - 1 ? beyond : 0, target.x == frame.x - 1 ? beyond : 0}};
}

template <typename Stencil>
__device__ __forceinline__ auto weight_between(const Stencil& stencil, int image, Point source,
                                               Rectangle places) {
  using Real = typename Stencil::Real;
  const auto landing = stencil.land(source, stencil.flow.load(image, source), true);
  const Point first = places.first - origin_of(stencil, landing);
  const Point last = places.last - origin_of(stencil, landing);
  Real sum = 0;
#pragma unroll 1
  for (int j = max(first.y, 0); j <= min(last.y, stencil.side() - 1); ++j) {
#pragma unroll 1
    for (int i = max(first.x, 0); i <= min(last.x, stencil.side() - 1); ++i) {
      Real weights[Stencil::kSide][Stencil::kSide] = {};
      const Panel tap{{j, i}, {1, 1}};
      stencil.read(image, source, tap, weights);
      stencil.weigh(image, landing, tap, weights);
      sum += weights[0][0];
    }
  }
  return sum;
}

inline constexpr int kOrderedPacks = 4;

// Absent values are ones.
template <typename Stencil, typename T>
__global__ void __launch_bounds__(kTileThreads)
    ordered_scatter_kernel(const PixelTiles tiles, const Stencil stencil, const Sources sources,
                           const PackMap<const T, false> values, const PackMap<T, false> result) {
  using Real = Compute<T>;
  constexpr int kLanes = kPackSize<T>;
  using Sums = Real[kOrderedPacks * kLanes];
  const TileThread thread = tiles.own();
  const int image = sources.first_image + thread.image;
  const int channels = thread.end_channel - thread.first_channel;
  const auto add_pixel = [&](Sums& to, Real weight, Point pixel) {
    if (!values) {
      to[0] += weight;
      return;
    }
    const T* const from = values.address(image, thread.first_channel, pixel);
    ChannelPack<T> packs[kOrderedPacks];
#pragma unroll
    for (int n = 0; n < kOrderedPacks; ++n)
      packs[n] = values.load(values.after_packs(from, n), channels - n * kLanes);
#pragma unroll
    for (int i = 0; i < kOrderedPacks * kLanes; ++i)
      to[i] += weight * widen(packs[i / kLanes].at[i % kLanes]);
  };

  Sums sums = {};
  const Rectangle places = catchment(stencil, thread.pixel, tiles.frame());
  const int trail = stencil.side() - 1 - stencil.lead();
  const Rectangle corners{places.first - Point{trail, trail},
                          places.last + Point{stencil.lead(), stencil.lead()}};
  sources.gather(thread.image, thread.pixel, thread.has_pixel, corners, sums,
                 [&](Sums& to, Point target, Point source) {
                   const Rectangle reached = catchment(stencil, target, tiles.frame());
                   add_pixel(to, weight_between(stencil, image, source, reached), source);
                 });
  if (!thread.has_pixel) return;
  if (Stencil::kCopies &&
      !stencil.land(thread.pixel, stencil.flow.load(image, thread.pixel), true).takes_part)
    add_pixel(sums, 1, thread.pixel);

  T* const to = result.address(image, thread.first_channel, thread.pixel);
#pragma unroll
  for (int n = 0; n < kOrderedPacks; ++n) {
    ChannelPack<Real> pack;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) pack.at[i] = sums[n * kLanes + i];
    result.store(result.after_packs(to, n), channels - n * kLanes, pack);
  }
}

template <typename Stencil, typename T>
void scatter_in_order(const CudaContext& context, const Stencil& stencil, const Sources& sources,
                      const View<const T, 4>& values, const View<T, 4>& result) {
  const PixelTiles tiles(sources.images, sources.frame, result.sizes[1],
                         kOrderedPacks * kPackSize<T>);
  launch(context, ordered_scatter_kernel<Stencil, T>, tiles.shape(), tiles, stencil, sources,
         values, result);
}

template <typename Stencil, typename T>
void scatter_in_order(const CudaContext& context, const Stencil& stencil,
                      const View<const T, 4>& values, const View<T, 4>& result) {
  with_sources(context, stencil, result.sizes[0], frame_of(result), [&](const Sources& sources) {
    scatter_in_order(context, stencil, sources, values, result);
  });
}

}  // namespace encoding_ops::kernels::interpolation::gpu
