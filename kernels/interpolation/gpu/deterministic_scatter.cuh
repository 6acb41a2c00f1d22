// The scatter of scatter.cuh as a gather, which gives the same bits on every run.
//
// A block owns a tile of 8 x 32 target pixels and four packs of channels, and a thread owns one
// pixel. It looks up in the inverse index the sources whose windows cover that pixel, recomputes
// their weights, and sums their terms in registers. Each result is written once, with no atomics.
#pragma once

#include "kernels/interpolation/gpu/inverse_index.cuh"
#include "kernels/interpolation/gpu/stencils.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// The tap positions that go to `target`. With clamping, a pixel on the border also gets those
// beyond it.
template <typename Stencil>
__device__ __forceinline__ Rectangle clamp_preimage(const Stencil& stencil, Point target,
                                                    Point frame) {
  const int beyond = Stencil::kClampsToFrame ? stencil.side() : 0;
  return {
      target - Point{target.y == 0 ? beyond : 0, target.x == 0 ? beyond : 0},
      target + Point{target.y == frame.y - 1 ? beyond : 0, target.x == frame.x - 1 ? beyond : 0}};
}

// The total weight of the taps of `source` that lie in `preimage`.
template <typename Stencil>
__device__ __forceinline__ auto weight_between(const Stencil& stencil, int image, Point source,
                                               Rectangle preimage) {
  using Real = typename Stencil::Real;
  const auto landing = stencil.land(source, stencil.flow.load(image, source), true);
  const Point first = preimage.first - window_origin(stencil, landing);
  const Point last = preimage.last - window_origin(stencil, landing);
  Real sum = 0;
#pragma unroll 1
  for (int j = max(first.y, 0); j <= min(last.y, stencil.side() - 1); ++j) {
#pragma unroll 1
    for (int i = max(first.x, 0); i <= min(last.x, stencil.side() - 1); ++i) {
      Real weights[Stencil::kSide][Stencil::kSide] = {};
      const Panel tap{{j, i}, {1, 1}};
      stencil.load_weights(image, source, tap, weights);
      stencil.finish_weights(image, landing, tap, weights);
      sum += weights[0][0];
    }
  }
  return sum;
}

inline constexpr int kPacksPerThread = 4;

// If `values` is absent, it counts as one channel of ones, which sums the weights.
template <typename Stencil, typename T>
__global__ void __launch_bounds__(kTileThreads)
    deterministic_scatter_kernel(const PixelTiles tiles, const Stencil stencil,
                                 const InverseIndex index, const PackMap<const T, false> values,
                                 const PackMap<T, false> result) {
  using Real = Compute<T>;
  constexpr int kVecSize = kPackSize<T>;
  using Sums = Real[kPacksPerThread * kVecSize];
  const TileThread thread = tiles.own();
  const int image = index.first_image + thread.image;
  const int channels = thread.end_channel - thread.first_channel;
  const auto add_pixel = [&](Sums& to, Real weight, Point pixel) {
    if (!values) {
      to[0] += weight;
      return;
    }
    const T* const from = values.address(image, thread.first_channel, pixel);
    ChannelPack<T> packs[kPacksPerThread];
#pragma unroll
    for (int n = 0; n < kPacksPerThread; ++n)
      packs[n] = values.load(values.after_packs(from, n), channels - n * kVecSize);
#pragma unroll
    for (int i = 0; i < kPacksPerThread * kVecSize; ++i)
      to[i] += weight * widen(packs[i / kVecSize].at[i % kVecSize]);
  };

  Sums sums = {};
  const Rectangle preimage = clamp_preimage(stencil, thread.pixel, tiles.frame());
  // A window reaches the preimage if its landing's first corner is in `cells`.
  const int halo_after = stencil.side() - 1 - stencil.halo_before();
  const Rectangle cells{preimage.first - Point{halo_after, halo_after},
                        preimage.last + Point{stencil.halo_before(), stencil.halo_before()}};
  index.gather(thread.image, thread.pixel, thread.has_pixel, cells, sums,
               [&](Sums& to, Point target, Point source) {
                 const Rectangle reached = clamp_preimage(stencil, target, tiles.frame());
                 add_pixel(to, weight_between(stencil, image, source, reached), source);
               });
  if (!thread.has_pixel) return;
  if (Stencil::kCopiesInactive &&
      !stencil.land(thread.pixel, stencil.flow.load(image, thread.pixel), true).is_active)
    add_pixel(sums, 1, thread.pixel);

  T* const to = result.address(image, thread.first_channel, thread.pixel);
#pragma unroll
  for (int n = 0; n < kPacksPerThread; ++n) {
    ChannelPack<Real> pack;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) pack.at[i] = sums[n * kVecSize + i];
    result.store(result.after_packs(to, n), channels - n * kVecSize, pack);
  }
}

template <typename Stencil, typename T>
void deterministic_scatter(const CudaContext& context, const Stencil& stencil,
                           const InverseIndex& index, const View<const T, 4>& values,
                           const View<T, 4>& result) {
  const PixelTiles tiles(index.images, index.frame, result.sizes[1],
                         kPacksPerThread * kPackSize<T>);
  launch(context, deterministic_scatter_kernel<Stencil, T>, tiles.shape(), tiles, stencil, index,
         values, result);
}

template <typename Stencil, typename T>
void deterministic_scatter(const CudaContext& context, const Stencil& stencil,
                           const View<const T, 4>& values, const View<T, 4>& result) {
  with_inverse_index(context, stencil, result.sizes[0], frame_of(result),
                     [&](const InverseIndex& index) {
                       deterministic_scatter(context, stencil, index, values, result);
                     });
}

}  // namespace encoding_ops::kernels::interpolation::gpu
