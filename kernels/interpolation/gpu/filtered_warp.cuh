// The kernels of `filter_interpolation` that read the input. Its gradient is a plain scatter.
#pragma once

#include "kernels/interpolation/gpu/stencils.cuh"
#include "kernels/interpolation/gpu/team_window.cuh"
#include "kernels/interpolation/gpu/window.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

template <typename Stencil, typename T, bool kVectors>
inline constexpr int kFilterBlocks = kTileBlocks < T,
                     Stencil::kIsOnePanel && !kVectors ? 4 : 3 > ;

template <typename T, bool kVectors>
using FilterReader = std::conditional_t<kVectors, TeamWindowReader<T>, WindowReader<T>>;

template <typename T, bool kVectors>
__device__ __forceinline__ void copy_pixel(const TileThread& thread,
                                           const PackMap<const T, kVectors>& input,
                                           const PackMap<T, kVectors>& output) {
  constexpr int kPacks = 4;
  constexpr int kStep = kTeam<kVectors> * kPackSize<T>;
#pragma unroll 1
  for (int first = thread.first_channel; first < thread.end_channel; first += kPacks * kStep) {
    const T* const from = input.address(thread.image, first, thread.pixel);
    T* const to = output.address(thread.image, first, thread.pixel);
    const int left = thread.end_channel - first;
    ChannelPack<T> packs[kPacks];
#pragma unroll
    for (int n = 0; n < kPacks; ++n)
      packs[n] = input.load(input.after_packs(from, n * kTeam<kVectors>), left - n * kStep);
#pragma unroll
    for (int n = 0; n < kPacks; ++n)
      output.store(output.after_packs(to, n * kTeam<kVectors>), left - n * kStep,
                   packs[n].widened());
  }
}

template <typename Stencil, typename T, bool kVectors>
__global__ void __launch_bounds__(kTileThreads, kFilterBlocks<Stencil, T, kVectors>)
    filter_kernel(const PixelTiles tiles, const Stencil stencil,
                  const PackMap<const T, kVectors> input, const PackMap<T, kVectors> output) {
  using Real = Compute<T>;
  using Pack = ChannelPack<Real>;
  constexpr int kSide = Stencil::kSide;
  const TileThread thread = tiles.own<kTeam<kVectors>, kPackSize<T>>();
  const Motion<Real> motion = stencil.flow.load(thread.image, thread.pixel);
  const int side = stencil.side();
  const bool is_one_panel = side <= kSide;
  Real weights[kSide][kSide] = {};
  if (is_one_panel) stencil.read(thread.image, thread.pixel, panel_at(stencil, {0, 0}), weights);
  const auto landing = stencil.land(thread.pixel, motion, thread.has_pixel);
  FilterReader<T, kVectors> reader(input, thread.image, tiles.frame(), origin_of(stencil, landing),
                                   landing.takes_part);

  // The weights of one panel serve all channels. With several, each pack goes through them all.
  T* to = output.address(thread.image, thread.first_channel, thread.pixel);
#pragma unroll 1
  for (int first = thread.first_channel; first < thread.end_channel; first += kPackSize<T>) {
    const int end =
        is_one_panel ? thread.end_channel : min(first + kPackSize<T>, thread.end_channel);
    Pack sum{};
    for_each_panel(stencil, [&](Panel panel) {
      const bool is_last = panel.first.y + kSide >= side && panel.first.x + kSide >= side;
      if (!is_one_panel) stencil.read(thread.image, thread.pixel, panel, weights);
      stencil.weigh(thread.image, landing, panel, weights);
      reader.sweep(panel, first, end, [&](int channel, const auto& for_each_tap) {
        for_each_tap([&](int j, int i, const Pack& tap) { sum.add(weights[j][i], tap); });
        if (!is_last) return;
        output.store(to, end - channel, sum, landing.takes_part);
        to = output.after_packs(to, kTeam<kVectors>);
        sum = {};
      });
    });
    if (is_one_panel) break;
  }
  if (thread.has_pixel && !landing.takes_part) copy_pixel(thread, input, output);
}

// Both gradients follow from each tap's dot product with the incoming gradient.
template <typename Stencil, typename T, bool kVectors>
__global__ void __launch_bounds__(kTileThreads, kFilterBlocks<Stencil, T, kVectors>)
    filter_backward_kernel(const PixelTiles tiles, const Stencil stencil,
                           const PackMap<const T, kVectors> input,
                           const PackMap<const T, kVectors> of_output,
                           const AnyMap<Compute<T>> of_flow, const AnyMap<Compute<T>> of_filter) {
  using Real = Compute<T>;
  using Pack = ChannelPack<Real>;
  constexpr int kSide = Stencil::kSide;
  const TileThread thread = tiles.own<kTeam<kVectors>, kPackSize<T>>();
  const int first = kVectors ? thread.first_channel : 0;
  const int channels = thread.end_channel;
  const auto landing =
      stencil.land(thread.pixel, stencil.flow.load(thread.image, thread.pixel), thread.has_pixel);
  FilterReader<T, kVectors> reader(input, thread.image, tiles.frame(), origin_of(stencil, landing),
                                   landing.takes_part);

  Real quadrants[2][2] = {};
  for_each_panel(stencil, [&](Panel panel) {
    Real dots[kSide][kSide] = {};
    const T* from = of_output.address(thread.image, first, thread.pixel);
    ChannelPack<T> next = of_output.load(from, channels - first);
    reader.sweep(panel, first, channels, [&](int channel, const auto& for_each_tap) {
      const Pack pack = next.widened();
      if (const int left = channels - channel - kTeam<kVectors> * kPackSize<T>; left > 0)
        next = of_output.load(from = of_output.after_packs(from, kTeam<kVectors>), left);
      for_each_tap(
          [&](int j, int i, const Pack& tap) { dots[j][i] = pack.add_dot(dots[j][i], tap); });
    });
    for_each_in_square<kSide>(
        [&](int j, int i) { dots[j][i] = sum_lanes<1, kTeam<kVectors>>(dots[j][i]); });

    if (of_flow) {
      Real taps[kSide][kSide] = {};
      stencil.read(thread.image, thread.pixel, panel, taps);
      for_each_in_square<kSide>([&](int j, int i) {
        // Or the sums would leave their registers.
        for_each_corner([&](int down, int across) {
          if (stencil.half(panel.first.y + j) == down && stencil.half(panel.first.x + i) == across)
            quadrants[down][across] += taps[j][i] * dots[j][i];
        });
      });
    }
    if (!thread.leads_subwarp) return;
    stencil.weigh(thread.image, landing, panel, dots);
    stencil.for_each_tap(of_filter, thread.image, thread.pixel, panel,
                         [&]<typename Tap>(int j, int i, bool exists, Tap* tap) {
                           store_if(exists, tap, narrow<Tap>(dots[j][i]));
                         });
  });

  Real slopes[2];
  landing.find_slopes(quadrants, slopes);
  if (thread.leads_subwarp) store_pixel(of_flow, thread.image, thread.pixel, slopes);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
