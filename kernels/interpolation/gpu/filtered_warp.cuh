// The kernels of `filter_interpolation` that read the input: forward, and the gradients of the flow
// and the filter. The input's gradient is a plain scatter (scatter.cuh).
//
//   any strides   a block owns 8 x 32 pixels and a thread one pixel; see shared_window.cuh
//   NHWC, K = 4   a block owns 2 x 32 pixels and a sub-warp one pixel; see subwarp_window.cuh
#pragma once

#include "kernels/interpolation/gpu/shared_window.cuh"
#include "kernels/interpolation/gpu/stencils.cuh"
#include "kernels/interpolation/gpu/subwarp_window.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// The blocks per multiprocessor to ask of __launch_bounds__.
template <typename Stencil, typename T, bool kVectorized>
inline constexpr int kFilterBlocks = kTileBlocks<T, (Stencil::kIsOnePanel && !kVectorized ? 4 : 3)>;

template <typename T, bool kVectorized>
using FilterReader = std::conditional_t<kVectorized, SubwarpWindowReader<T>, SharedWindowReader<T>>;

// The output of an inactive pixel, with four loads in flight.
template <typename T, bool kVectorized>
__device__ __forceinline__ void copy_pixel(const TileThread& thread,
                                           const PackMap<const T, kVectorized>& input,
                                           const PackMap<T, kVectorized>& output) {
  constexpr int kPacks = 4;
  constexpr int kStep = kSubwarpSize<kVectorized> * kPackSize<T>;
#pragma unroll 1
  for (int first = thread.first_channel; first < thread.end_channel; first += kPacks * kStep) {
    const T* const from = input.address(thread.image, first, thread.pixel);
    T* const to = output.address(thread.image, first, thread.pixel);
    const int remaining = thread.end_channel - first;
    ChannelPack<T> packs[kPacks];
#pragma unroll
    for (int n = 0; n < kPacks; ++n)
      packs[n] =
          input.load(input.after_packs(from, n * kSubwarpSize<kVectorized>), remaining - n * kStep);
#pragma unroll
    for (int n = 0; n < kPacks; ++n)
      output.store(output.after_packs(to, n * kSubwarpSize<kVectorized>), remaining - n * kStep,
                   packs[n].widened());
  }
}

// output[c](p) = sum over taps t of weight(p, t) * input[c](t), for the block's chunk of channels.
template <typename Stencil, typename T, bool kVectorized>
__global__ void __launch_bounds__(kTileThreads, kFilterBlocks<Stencil, T, kVectorized>)
    filter_kernel(const PixelTiles tiles, const Stencil stencil,
                  const PackMap<const T, kVectorized> input, const PackMap<T, kVectorized> output) {
  using Real = Compute<T>;
  using Pack = ChannelPack<Real>;
  constexpr int kSide = Stencil::kSide;
  const TileThread thread = tiles.own<kSubwarpSize<kVectorized>, kPackSize<T>>();
  const Motion<Real> motion = stencil.flow.load(thread.image, thread.pixel);
  const int side = stencil.side();
  const bool is_one_panel = side <= kSide;
  Real weights[kSide][kSide] = {};
  if (is_one_panel)
    stencil.load_weights(thread.image, thread.pixel, panel_at(stencil, {0, 0}), weights);
  const auto landing = stencil.land(thread.pixel, motion, thread.has_pixel);
  FilterReader<T, kVectorized> reader(input, thread.image, tiles, window_origin(stencil, landing),
                                      landing.is_active);

  // If the window is one panel, its weights stay in registers and the reader covers all channels in
  // one trip of this loop. Otherwise each trip takes one pack through all the panels.
  T* to = output.address(thread.image, thread.first_channel, thread.pixel);
#pragma unroll 1
  for (int first = thread.first_channel; first < thread.end_channel; first += kPackSize<T>) {
    const int end =
        is_one_panel ? thread.end_channel : min(first + kPackSize<T>, thread.end_channel);
    Pack sum{};
    for_each_panel(stencil, [&](Panel panel) {
      const bool is_last = panel.first.y + kSide >= side && panel.first.x + kSide >= side;
      if (!is_one_panel) stencil.load_weights(thread.image, thread.pixel, panel, weights);
      stencil.finish_weights(thread.image, landing, panel, weights);
      reader.for_each_pack(panel, first, end, [&](int channel, const auto& for_each_tap) {
        for_each_tap([&](int j, int i, const Pack& tap) { sum.add(weights[j][i], tap); });
        if (!is_last) return;
        output.store(to, end - channel, sum, landing.is_active);
        to = output.after_packs(to, kSubwarpSize<kVectorized>);
        sum = {};
      });
    });
    if (is_one_panel) break;
  }
  if (thread.has_pixel && !landing.is_active) copy_pixel(thread, input, output);
}

// Both gradients follow from dot(t) = sum_c grad_output[c](p) * input[c](t), for each tap t:
//
//   grad_filter[t] = dot(t) * the bilinear weight of t's quadrant
//   grad_flow      = the bilinear gradient of the four quadrants' sums of filter[t] * dot(t)
//
// A block owns all channels of its tile, so nothing is added atomically. Either may be absent.
template <typename Stencil, typename T, bool kVectorized>
__global__ void __launch_bounds__(kTileThreads, kFilterBlocks<Stencil, T, kVectorized>)
    filter_backward_kernel(const PixelTiles tiles, const Stencil stencil,
                           const PackMap<const T, kVectorized> input,
                           const PackMap<const T, kVectorized> grad_output,
                           const AnyMap<Compute<T>> grad_flow,
                           const AnyMap<Compute<T>> grad_filter) {
  using Real = Compute<T>;
  using Pack = ChannelPack<Real>;
  constexpr int kSide = Stencil::kSide;
  const TileThread thread = tiles.own<kSubwarpSize<kVectorized>, kPackSize<T>>();
  const int first = kVectorized ? thread.first_channel : 0;
  const int channels = thread.end_channel;
  const auto landing =
      stencil.land(thread.pixel, stencil.flow.load(thread.image, thread.pixel), thread.has_pixel);
  FilterReader<T, kVectorized> reader(input, thread.image, tiles, window_origin(stencil, landing),
                                      landing.is_active);

  Real quadrants[2][2] = {};
  for_each_panel(stencil, [&](Panel panel) {
    Real dots[kSide][kSide] = {};
    const T* from = grad_output.address(thread.image, first, thread.pixel);
    ChannelPack<T> next = grad_output.load(from, channels - first);
    reader.for_each_pack(panel, first, channels, [&](int channel, const auto& for_each_tap) {
      const Pack grad = next.widened();
      if (const int remaining = channels - channel - kSubwarpSize<kVectorized> * kPackSize<T>;
          remaining > 0)
        next = grad_output.load(from = grad_output.after_packs(from, kSubwarpSize<kVectorized>),
                                remaining);
      for_each_tap(
          [&](int j, int i, const Pack& tap) { dots[j][i] = grad.add_dot(dots[j][i], tap); });
    });
    for_each_in_panel<kSide>(
        [&](int j, int i) { dots[j][i] = sum_lanes<1, kSubwarpSize<kVectorized>>(dots[j][i]); });

    if (grad_flow) {
      Real taps[kSide][kSide] = {};
      stencil.load_weights(thread.image, thread.pixel, panel, taps);
      for_each_in_panel<kSide>([&](int j, int i) {
        // Tests every quadrant, since a run-time index would move the array to local memory.
        for_each_corner([&](int down, int across) {
          if (stencil.corner_of(panel.first.y + j) == down &&
              stencil.corner_of(panel.first.x + i) == across)
            quadrants[down][across] += taps[j][i] * dots[j][i];
        });
      });
    }
    if (!thread.leads_subwarp) return;
    stencil.finish_weights(thread.image, landing, panel, dots);
    stencil.for_each_tap(grad_filter, thread.image, thread.pixel, panel,
                         [&]<typename Tap>(int j, int i, bool exists, Tap* tap) {
                           store_if(exists, tap, narrow<Tap>(dots[j][i]));
                         });
  });

  Real flow_gradient[2];
  landing.compute_flow_gradient(quadrants, flow_gradient);
  if (thread.leads_subwarp) store_pixel(grad_flow, thread.image, thread.pixel, flow_gradient);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
