// The kernels of `filter_interpolation` that read the input. Its gradient is a plain scatter.
#pragma once

#include "kernels/interpolation/gpu/stencils.cuh"
#include "kernels/interpolation/gpu/window.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

template <typename T>
__device__ __forceinline__ void copy_pixel(const TileThread& thread, const PackMap<const T>& input,
                                           const PackMap<T>& output) {
  constexpr int kPacks = 4;
  constexpr int kLanes = kPackLanes<T>;
#pragma unroll 1
  for (int first = thread.first_channel; first < thread.end_channel; first += kPacks * kLanes) {
    const T* const from = input.address(thread.image, first, thread.pixel);
    T* const to = output.address(thread.image, first, thread.pixel);
    const int left = thread.end_channel - first;
    ChannelPack<T> packs[kPacks];
#pragma unroll
    for (int n = 0; n < kPacks; ++n)
      packs[n] = input.load(from + n * input.pack_stride(), left - n * kLanes);
#pragma unroll
    for (int n = 0; n < kPacks; ++n)
      output.store(to + n * output.pack_stride(), left - n * kLanes, packs[n].widened());
  }
}

template <typename T>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks<T, 3>)
    filter_kernel(const PixelTiles tiles, const Filtered<Compute<T>> stencil,
                  const PackMap<const T> input, const PackMap<T> output) {
  using Real = Compute<T>;
  using Pack = ChannelPack<Real>;
  constexpr int kSide = Filtered<Real>::kSide;
  const TileThread thread = tiles.own();
  const auto landing = stencil.land(thread.image, thread.pixel, thread.has_pixel);
  WindowReader<T> reader(input, thread.image, origin_of(stencil, landing), landing.takes_part);

  // The weights of one panel serve all channels. With several, each pack goes through them all.
  const int side = stencil.side();
  const int at_once = side <= kSide ? thread.end_channel : kPackLanes<T>;
  T* to = output.address(thread.image, thread.first_channel, thread.pixel);
#pragma unroll 1
  for (int first = thread.first_channel; first < thread.end_channel; first += at_once) {
    const int end = min(first + at_once, thread.end_channel);
    Pack sum{};
    for_each_panel(stencil, [&](Panel panel) {
      const bool is_last = panel.first.y + kSide >= side && panel.first.x + kSide >= side;
      Real weights[kSide][kSide] = {};
      stencil.weigh(thread.image, thread.pixel, landing, panel, weights);
      reader.sweep(panel, first, end, [&](int channel, const auto& for_each_tap) {
        for_each_tap([&](int j, int i, const Pack& tap) { sum.add(weights[j][i], tap); });
        if (!is_last) return;
        output.store(to, landing.takes_part ? end - channel : 0, sum);
        to += output.pack_stride();
        sum = {};
      });
    });
  }
  if (thread.has_pixel && !landing.takes_part) copy_pixel(thread, input, output);
}

// Both gradients follow from each tap's dot product with the incoming gradient.
template <typename T>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks<T, 3>)
    filter_backward_kernel(const PixelTiles tiles, const Filtered<Compute<T>> stencil,
                           const PackMap<const T> input, const PackMap<const T> of_output,
                           const AnyMap<Compute<T>> of_flow, const AnyMap<Compute<T>> of_filter) {
  using Real = Compute<T>;
  using Pack = ChannelPack<Real>;
  constexpr int kSide = Filtered<Real>::kSide;
  const TileThread thread = tiles.own();
  const int channels = thread.end_channel;
  const auto landing = stencil.land(thread.image, thread.pixel, thread.has_pixel);
  WindowReader<T> reader(input, thread.image, origin_of(stencil, landing), landing.takes_part);

  Real quadrants[2][2] = {};
  for_each_panel(stencil, [&](Panel panel) {
    Real dots[kSide][kSide] = {};
    const T* from = of_output.address(thread.image, 0, thread.pixel);
    ChannelPack<T> next = of_output.load(from, channels);
    reader.sweep(panel, 0, channels, [&](int channel, const auto& for_each_tap) {
      const Pack pack = next.widened();
      next = of_output.load(from += of_output.pack_stride(), channels - channel - kPackLanes<T>);
      for_each_tap(
          [&](int j, int i, const Pack& tap) { dots[j][i] = pack.add_dot(dots[j][i], tap); });
    });

    if (of_flow) {
      Real taps[kSide][kSide] = {};
      stencil.load_filter(thread.image, thread.pixel, panel, taps);
#pragma unroll
      for (int j = 0; j < kSide; ++j) {
        Real halves[2] = {};
#pragma unroll
        for (int i = 0; i < kSide; ++i) {
          const Real term = taps[j][i] * dots[j][i];
          stencil.half(panel.first.x + i) == 0 ? halves[0] += term : halves[1] += term;
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          stencil.half(panel.first.y + j) == 0 ? quadrants[0][i] += halves[i]
                                               : quadrants[1][i] += halves[i];
        }
      }
    }
    const auto store = [&]<typename Tap>(int j, int i, bool exists, Tap* tap) {
      const Real weight = stencil.corner_weight(landing, panel.first + Point{j, i});
      store_if(exists && thread.has_pixel, tap, narrow<Tap>(weight * dots[j][i]));
    };
    stencil.for_each_tap(of_filter, thread.image, thread.pixel, panel, store);
  });

  Real slopes[2];
  landing.find_slopes(quadrants, slopes);
  if (thread.has_pixel) store_pixel(of_flow, thread.image, thread.pixel, slopes);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
