// Adds each pixel's channels to its stencil's window, in any order.
#pragma once

#include "kernels/core/gpu/float_accumulator.cuh"
#include "kernels/interpolation/gpu/stencils.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// For TileScatter::add(): the pack of `sums` that starts at `channel`.
template <typename Stencil, typename Real, bool kVectors>
__device__ __forceinline__ auto pack_sink(const PackMap<Real, kVectors>& sums,
                                          const PixelTiles& tiles, const TileThread& thread,
                                          int channel) {
  return [&sums, &tiles, &thread, channel](Point at, const ChannelPack<Real>& sum, bool from_far) {
    if (!Stencil::kClamps && !is_in_frame(at, tiles.frame())) return;
    if (Stencil::kClamps) at = nearest_in_frame(at, tiles.frame());
    sums.add(sums.address(thread.image, channel, at), thread.end_channel - channel, sum, from_far);
  };
}

template <typename Stencil, typename T, bool kVectors>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks<T, Stencil::kSide == 2 ? 6 : 4>)
    scatter_kernel(const PixelTiles tiles, const Stencil stencil,
                   const PackMap<const T, kVectors> values,
                   const PackMap<Compute<T>, kVectors> sums) {
  using Real = Compute<T>;
  constexpr int kSide = Stencil::kSide;
  constexpr int kLanes = kPackSize<T>;
  const TileThread thread = tiles.own();
  const auto first_of_pixel = [&] {
    return values.address(thread.image, thread.first_channel, thread.pixel);
  };
  // All loads start before anything waits for one.
  const Motion<Real> motion = stencil.flow.load(thread.image, thread.pixel);
  const T* from = first_of_pixel();
  ChannelPack<T> next = values.load(from, thread.end_channel - thread.first_channel);
  Panel panel = panel_at(stencil, {0, 0});
  Real first_weights[kSide][kSide] = {};
  stencil.read(thread.image, thread.pixel, panel, first_weights);

  const auto landing = stencil.land(thread.pixel, motion, thread.has_pixel);
  stencil.weigh(thread.image, landing, panel, first_weights);
  TileScatter<Real, kSide> scatter(thread.pixel, origin_of(stencil, landing), landing.takes_part);
  scatter.set_weights(panel, first_weights);

  for (bool copies = Stencil::kCopies && thread.has_pixel && !landing.takes_part;; copies = false) {
#pragma unroll 1
    for (int channel = thread.first_channel; channel < thread.end_channel; channel += kLanes) {
      const ChannelPack<Real> pack = next.widened();
      if (const int left = thread.end_channel - channel - kLanes; left > 0)
        next = values.load(from = values.after_packs(from, 1), left);
      const auto sink = pack_sink<Stencil>(sums, tiles, thread, channel);
      scatter.add(pack, sink);
      if (copies) sink(thread.pixel, pack, /*from_far=*/false);
    }
    if (!advance(stencil, panel)) break;
    next = values.load(from = first_of_pixel(), thread.end_channel - thread.first_channel);
    Real weights[kSide][kSide] = {};
    stencil.read(thread.image, thread.pixel, panel, weights);
    stencil.weigh(thread.image, landing, panel, weights);
    __syncthreads();
    scatter.set_weights(panel, weights);
  }
}

template <bool kVectors, typename Stencil, typename T>
void scatter(const CudaContext& context, const Stencil& stencil, const View<const T, 4>& values,
             const View<T, 4>& result) {
  const auto tiles = PixelTiles::for_occupancy(context, values);
  sum_into(context, result, [&](const View<Compute<T>, 4>& sums) {
    launch(context, scatter_kernel<Stencil, T, kVectors>, tiles.shape(), tiles, stencil, values,
           sums);
  });
}

}  // namespace encoding_ops::kernels::interpolation::gpu
