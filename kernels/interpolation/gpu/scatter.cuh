// The atomic scatter, which is `softsplat`'s forward and `filter_interpolation`'s input gradient:
//
//   sums[c](t) += weight(p, t) * values[c](p), for each tap t of each source pixel p
//
// A block owns a tile of 8 x 32 source pixels and a chunk of the channels, and a thread owns one
// pixel. Instead of one atomic for each tap, TileScatter sums the tile's terms through shared
// memory and issues one for each target pixel. Its sort is done once and serves every panel and
// pack. Each pack is prefetched into registers while the one before it is scattered.
//
// The order of the atomics varies from run to run; deterministic_scatter.cuh has a fixed order.
#pragma once

#include "kernels/core/gpu/float_accumulator.cuh"
#include "kernels/interpolation/gpu/stencils.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// The sink for TileScatter::add(). It adds to the pack of `sums` that starts at `channel`.
template <typename Stencil, bool kInPairs = false, typename Real, bool kVectorized>
__device__ __forceinline__ auto pack_sink(const PackMap<Real, kVectorized>& sums,
                                          const PixelTiles& tiles, const TileThread& thread,
                                          int channel) {
  return [&sums, &tiles, &thread, channel](Point at, const auto& sum, bool from_far) {
    if (!Stencil::kClampsToFrame && !is_in_frame(at, tiles.frame())) return;
    if (Stencil::kClampsToFrame) at = nearest_in_frame(at, tiles.frame());
    Real* const to = sums.address(thread.image, channel, at);
    const auto pack = sum.template resized<kPackSize<Real>>();
    if constexpr (kInPairs) {
      sums.add_in_pairs(to, thread.end_channel - channel, pack, from_far);
    } else {
      sums.add(to, thread.end_channel - channel, pack, from_far);
    }
  };
}

template <typename Stencil, typename T, bool kVectorized>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks<T, Stencil::kSide == 2 ? 6 : 4>)
    scatter_kernel(const PixelTiles tiles, const Stencil stencil,
                   const PackMap<const T, kVectorized> values,
                   const PackMap<Compute<T>, kVectorized> sums) {
  using Real = Compute<T>;
  constexpr int kSide = Stencil::kSide;
  constexpr int kVecSize = kPackSize<T>;
  const TileThread thread = tiles.own();
  const auto first_pack = [&] {
    return values.address(thread.image, thread.first_channel, thread.pixel);
  };
  // Prologue: issue the loads of the flow, the first pack and the weights before using any.
  const Motion<Real> motion = stencil.flow.load(thread.image, thread.pixel);
  const T* from = first_pack();
  ChannelPack<T> next = values.load(from, thread.end_channel - thread.first_channel);
  Panel panel = panel_at(stencil, {0, 0});
  Real first_weights[kSide][kSide] = {};
  stencil.load_weights(thread.image, thread.pixel, panel, first_weights);

  const auto landing = stencil.land(thread.pixel, motion, thread.has_pixel);
  stencil.finish_weights(thread.image, landing, panel, first_weights);
  TileScatter<Real, kSide> scatter(thread.pixel, window_origin(stencil, landing), landing.is_active,
                                   tiles.is_linear());
  scatter.set_weights(panel, first_weights);

  // One trip for each panel. An inactive pixel adds itself during the first only.
  for (bool copies_pixel = Stencil::kCopiesInactive && thread.has_pixel && !landing.is_active;;
       copies_pixel = false) {
#pragma unroll 1
    for (int channel = thread.first_channel; channel < thread.end_channel; channel += kVecSize) {
      const ChannelPack<Real> pack = next.widened();
      if (const int remaining = thread.end_channel - channel - kVecSize; remaining > 0)
        next = values.load(from = values.after_packs(from, 1), remaining);
      const auto sink = pack_sink<Stencil>(sums, tiles, thread, channel);
      scatter.add(pack, sink);
      if (copies_pixel) sink(thread.pixel, pack, /*from_far=*/false);
    }
    if (!advance(stencil, panel)) break;
    next = values.load(from = first_pack(), thread.end_channel - thread.first_channel);
    Real weights[kSide][kSide] = {};
    stencil.load_weights(thread.image, thread.pixel, panel, weights);
    stencil.finish_weights(thread.image, landing, panel, weights);
    __syncthreads();
    scatter.set_weights(panel, weights);
  }
}

// `result` need not be zeroed. A 16-bit one is summed in float and rounded once.
template <bool kVectorized, typename Stencil, typename T>
void scatter(const CudaContext& context, const Stencil& stencil, const View<const T, 4>& values,
             const View<T, 4>& result) {
  const auto tiles = PixelTiles::for_occupancy(context, values);
  sum_into(context, result, [&](const View<Compute<T>, 4>& sums) {
    launch(context, scatter_kernel<Stencil, T, kVectorized>, tiles.shape(), tiles, stencil, values,
           sums);
  });
}

}  // namespace encoding_ops::kernels::interpolation::gpu
