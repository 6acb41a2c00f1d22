// The kernels of `flow_warp`.
#pragma once

#include "kernels/interpolation/gpu/corners.cuh"
#include "kernels/interpolation/gpu/scatter.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

template <typename T, bool kVectors>
__global__ void __launch_bounds__(kTileThreads)
    warp_kernel(const PixelTiles tiles, const Flow<Compute<T>> flow,
                const PackMap<const T, kVectors> input, const PackMap<T, kVectors> output) {
  constexpr int kStep = kTeam<kVectors> * kPackSize<T>;
  const TileThread thread = tiles.own<kTeam<kVectors>, kPackSize<T>>();
  if (!thread.has_pixel) return;
  const auto landing = flow.land(thread.image, thread.pixel, true);
  Corners corners(input, thread, landing.corner(), tiles.frame());
  T* to = output.address(thread.image, thread.first_channel, thread.pixel);
#pragma unroll 1
  for (int left = thread.end_channel - thread.first_channel; left > 0; left -= kStep) {
    const auto taps = corners.load(left, [&](int, int) { return landing.takes_part; });
    ChannelPack<Compute<T>> sum{};
    for_each_corner([&](int j, int i) { sum.add(landing.weight(j, i), taps.at(j, i)); });
    output.store(to, left, sum);
    to = output.after_packs(to, kTeam<kVectors>);
    corners.advance();
  }
}

// `sums`, the input's gradient, and `of_flow` may each be absent.
template <typename T, bool kVectors>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks<T, 4>)
    warp_backward_kernel(const PixelTiles tiles, const Flow<Compute<T>> flow,
                         const PackMap<const T, kVectors> input,
                         const PackMap<const T, kVectors> of_output,
                         const PackMap<Compute<T>, kVectors> sums,
                         const AnyMap<Compute<T>> of_flow) {
  using Real = Compute<T>;
  using Pack = ChannelPack<Real>;
  constexpr int kStep = kTeam<kVectors> * kPackSize<T>;
  const TileThread thread = tiles.own<kTeam<kVectors>, kPackSize<T>>();
  const T* from = of_output.address(thread.image, thread.first_channel, thread.pixel);
  ChannelPack<T> incoming = of_output.load(from, thread.end_channel - thread.first_channel);
  const auto landing = flow.land(thread.image, thread.pixel, thread.has_pixel);
  Corners corners(input, thread, landing.corner(), tiles.frame());
  const auto has_slopes = [&](int, int) { return static_cast<bool>(of_flow); };
  auto taps = corners.load(thread.end_channel - thread.first_channel, has_slopes);

  Real dots[2][2] = {};
  // Calls use(first channel, pack) with the incoming gradient.
  const auto sweep = [&](const auto& use) {
#pragma unroll 1
    for (int channel = thread.first_channel;;) {
      const Pack pack = incoming.widened();
      for_each_corner([&](int j, int i) { dots[j][i] = pack.add_dot(dots[j][i], taps.at(j, i)); });
      if (channel < thread.end_channel) use(channel, pack);
      channel += kStep;
      if (channel >= thread.end_channel) break;
      from = of_output.after_packs(from, kTeam<kVectors>);
      corners.advance();
      incoming = of_output.load(from, thread.end_channel - channel);
      taps = corners.load(thread.end_channel - channel, has_slopes);
    }
  };
  if constexpr (kVectors) {
    // A team adds to whole sectors, so there is less to gain from summing a tile first.
    Corners targets(sums, thread, landing.corner(), tiles.frame());
    const bool from_far = is_far(thread.pixel, landing.corner());
    sweep([&](int, const Pack& pack) {
      if (!sums || !landing.takes_part) return;
      for_each_corner([&](int j, int i) {
        Pack term{};
        term.add(landing.weight(j, i), pack);
        sums.add(targets.address(j, i), kPackSize<T>, term, from_far);
      });
      targets.advance();
    });
    for_each_corner([&](int j, int i) { dots[j][i] = sum_lanes<1, kTeam<kVectors>>(dots[j][i]); });
  } else if (sums) {
    TileScatter<Real, 2> scatter(thread.pixel, landing.corner(), landing.takes_part);
    Real weights[2][2];
    for_each_corner([&](int j, int i) { weights[j][i] = landing.weight(j, i); });
    scatter.set_weights(Bilinear<Real>::whole(), weights);
    sweep([&](int channel, const Pack& pack) {
      scatter.add(pack, pack_sink<Bilinear<Real>>(sums, tiles, thread, channel));
    });
  } else {
    sweep([](int, const Pack&) {});
  }

  Real slopes[2];
  landing.find_slopes(dots, slopes);
  if (thread.leads_subwarp) store_pixel(of_flow, thread.image, thread.pixel, slopes);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
