// The kernels of `flow_warp`.
#pragma once

#include "kernels/interpolation/gpu/corners.cuh"
#include "kernels/interpolation/gpu/scatter.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

template <typename T>
__global__ void __launch_bounds__(kTileThreads)
    warp_kernel(const PixelTiles tiles, const Bilinear<Compute<T>> stencil,
                const PackMap<const T> input, const PackMap<T> output) {
  const TileThread thread = tiles.own();
  if (!thread.has_pixel) return;
  const auto landing = stencil.land(thread.image, thread.pixel, true);
  CornerReader<T> corners(input, thread, landing.corner());
  T* to = output.address(thread.image, thread.first_channel, thread.pixel);
#pragma unroll 1
  for (int left = thread.end_channel - thread.first_channel; left > 0; left -= kPackLanes<T>) {
    corners.advance([&](int, int) { return landing.takes_part ? left : 0; });
    ChannelPack<Compute<T>> sum{};
    for_each_corner([&](int j, int i) { sum.add(landing.weight(j, i), corners.at(j, i)); });
    output.store(to, left, sum);
    to += output.pack_stride();
  }
}

// `sums`, the input's gradient, and `of_flow` may each be absent.
template <typename T>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks<T, 4>)
    warp_backward_kernel(const PixelTiles tiles, const Bilinear<Compute<T>> stencil,
                         const PackMap<const T> input, const PackMap<const T> of_output,
                         const PackMap<Compute<T>> sums, const AnyMap<Compute<T>> of_flow) {
  using Real = Compute<T>;
  constexpr int kLanes = kPackLanes<T>;
  const TileThread thread = tiles.own();
  const int channels = thread.end_channel;
  const T* from = of_output.address(thread.image, 0, thread.pixel);
  ChannelPack<T> next = of_output.load(from, channels);
  const auto landing = stencil.land(thread.image, thread.pixel, thread.has_pixel);
  CornerReader<T> corners(input, thread, landing.corner());
  const bool has_slopes = landing.takes_part && of_flow;
  corners.advance([&](int, int) { return has_slopes ? channels : 0; });

  Real dots[2][2] = {};
  // Calls use(first channel, pack) with the incoming gradient, while the next loads are in flight.
  const auto sweep = [&](const auto& use) {
#pragma unroll 1
    for (int channel = 0; channel < channels; channel += kLanes) {
      const ChannelPack<Real> pack = next.widened();
      for_each_corner(
          [&](int j, int i) { dots[j][i] = pack.add_dot(dots[j][i], corners.at(j, i)); });
      if (const int left = channels - channel - kLanes; left > 0) {
        next = of_output.load(from += of_output.pack_stride(), left);
        corners.advance([&](int, int) { return has_slopes ? left : 0; });
      }
      use(channel, pack);
    }
  };
  if (sums) {
    TileScatter<Real, 2> scatter(landing.corner(), landing.takes_part);
    Real weights[2][2];
    stencil.weigh(thread.image, thread.pixel, landing, stencil.whole(), weights);
    scatter.set_weights(stencil.whole(), weights);
    sweep([&](int channel, const ChannelPack<Real>& pack) {
      scatter.add(pack, pack_sink<Bilinear<Real>>(sums, thread, channel));
    });
  } else {
    sweep([](int, const ChannelPack<Real>&) {});
  }

  Real slopes[2];
  landing.find_slopes(dots, slopes);
  if (thread.has_pixel) store_pixel(of_flow, thread.image, thread.pixel, slopes);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
