// Adds each pixel's channels to its stencil's window, in any order.
#pragma once

#include "kernels/core/gpu/wide_sums.cuh"
#include "kernels/interpolation/gpu/stencils.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// For TileScatter::add(): the pack of `sums` that starts at `channel`.
template <typename Stencil, typename Real>
__device__ __forceinline__ auto pack_sink(const PackMap<Real>& sums, const TileThread& thread,
                                          int channel) {
  return [&sums, &thread, channel](Point at, const ChannelPack<Real>& sum) {
    if (!Stencil::kClamps && !is_in_frame(at, sums.frame())) return;
    if (Stencil::kClamps) at = nearest_in_frame(at, sums.frame());
    sums.add(sums.address(thread.image, channel, at), thread.end_channel - channel, sum);
  };
}

template <typename Stencil, typename T>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks<T, 4>)
    scatter_kernel(const PixelTiles tiles, const Stencil stencil, const PackMap<const T> values,
                   const PackMap<Compute<T>> sums) {
  using Real = Compute<T>;
  constexpr int kSide = Stencil::kSide;
  constexpr int kLanes = kPackLanes<T>;
  const TileThread thread = tiles.own();
  const auto first_of_pixel = [&] {
    return values.address(thread.image, thread.first_channel, thread.pixel);
  };
  const T* from = first_of_pixel();
  ChannelPack<T> next = values.load(from, thread.end_channel - thread.first_channel);
  const auto landing = stencil.land(thread.image, thread.pixel, thread.has_pixel);
  // The first weights come before the barriers of sorting, so that all loads are in flight
  // together.
  Panel panel = panel_at(stencil, {0, 0});
  Real first_weights[kSide][kSide] = {};
  stencil.weigh(thread.image, thread.pixel, landing, panel, first_weights);
  TileScatter<Real, kSide> scatter(origin_of(stencil, landing), landing.takes_part);
  scatter.set_weights(panel, first_weights);

  for (bool copies = Stencil::kCopies && thread.has_pixel && !landing.takes_part;; copies = false) {
#pragma unroll 1
    for (int channel = thread.first_channel; channel < thread.end_channel; channel += kLanes) {
      const ChannelPack<Real> pack = next.widened();
      next = values.load(from += values.pack_stride(), thread.end_channel - channel - kLanes);
      const auto sink = pack_sink<Stencil>(sums, thread, channel);
      scatter.add(pack, sink);
      if (copies) sink(thread.pixel, pack);
    }
    if (!advance(stencil, panel)) break;
    next = values.load(from = first_of_pixel(), thread.end_channel - thread.first_channel);
    Real weights[kSide][kSide] = {};
    stencil.weigh(thread.image, thread.pixel, landing, panel, weights);
    __syncthreads();
    scatter.set_weights(panel, weights);
  }
}

template <typename Stencil, typename T>
void scatter(const CudaContext& context, const Stencil& stencil, const View<const T, 4>& values,
             const View<T, 4>& result) {
  const auto tiles = PixelTiles::filling_the_gpu(context, values);
  sum_into(context, result, [&](const View<Compute<T>, 4>& sums) {
    launch(context, scatter_kernel<Stencil, T>, tiles.shape(), tiles, stencil, values, sums);
  });
}

}  // namespace encoding_ops::kernels::interpolation::gpu
