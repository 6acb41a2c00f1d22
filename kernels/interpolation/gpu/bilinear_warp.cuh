// The kernels of `flow_warp`. A block owns a tile of pixels, and a thread or a sub-warp one pixel.
// The corners are read straight from global memory.
#pragma once

#include "kernels/core/gpu/channel_chunks.cuh"
#include "kernels/interpolation/gpu/corners.cuh"
#include "kernels/interpolation/gpu/inverse_index.cuh"
#include "kernels/interpolation/gpu/scatter.cuh"

namespace encoding_ops::kernels::interpolation::gpu {

// How threads divide a pixel's channels.
enum class WarpMapping : uint8_t {
  kVectors,      // four lanes take its packs round-robin, in vectorized NHWC
  kInterleaved,  // any number of lanes take its channels round-robin
  kSorted,       // one thread takes them all, in a tile that TileScatter sorts; backward only
  kOneChannel,   // the same, without the instructions for a pack's other channels
};

template <typename T, WarpMapping kMapping>
using WarpMap = PackMap<T, kMapping == WarpMapping::kVectors>;

template <typename T, WarpMapping kMapping>
__device__ __forceinline__ TileThread warp_thread(const PixelTiles& tiles) {
  if (kMapping == WarpMapping::kVectors) return tiles.own<kSubwarpSize<true>, kPackSize<T>>();
  if (kMapping == WarpMapping::kInterleaved) return tiles.own_interleaved();
  TileThread thread = tiles.own_in_tile();
  if (kMapping == WarpMapping::kOneChannel) {
    thread.first_channel = 0;
    thread.end_channel = 1;
  }
  return thread;
}

// Turns a thread of a grid over chunks into one of an image. Only kernels with a single lane for
// each pixel, and several channels, are launched with more than one chunk.
template <WarpMapping kMapping>
__device__ __forceinline__ TileThread in_chunk(TileThread thread, const ChannelChunks& chunks) {
  if (kMapping == WarpMapping::kVectors || kMapping == WarpMapping::kOneChannel ||
      chunks.count() == 1)
    return thread;
  const ChannelChunks::Chunk chunk = chunks[thread.image];
  thread.image = chunk.image;
  thread.first_channel = chunk.first_channel;
  thread.end_channel = chunk.end_channel;
  return thread;
}

// output[c](p) = sum over corners q of b(q) * input[c](q). A block owns a chunk of the channels,
// and a thread computes its weights once for all of them.
template <typename T, WarpMapping kMapping>
__global__ void __launch_bounds__(kTileThreads)
    warp_kernel(const PixelTiles tiles, const ChannelChunks chunks,
                const FlowField<Compute<T>> flow, const WarpMap<const T, kMapping> input,
                const WarpMap<T, kMapping> output) {
  constexpr bool kVectorized = kMapping == WarpMapping::kVectors;
  constexpr int kStep = kSubwarpSize<kVectorized> * kPackSize<T>;
  const TileThread thread = in_chunk<kMapping>(warp_thread<T, kMapping>(tiles), chunks);
  if (!thread.has_pixel) return;
  const auto landing = flow.land(thread.image, thread.pixel, true);
  CornerIterator corners(input, thread, landing.corner(), tiles.frame());
  T* to = output.address(thread.image, thread.first_channel, thread.pixel);
#pragma unroll 1
  for (int remaining = thread.end_channel - thread.first_channel; remaining > 0;
       remaining -= kStep) {
    const auto taps = corners.load(remaining, [&](int, int) { return landing.is_active; });
    ChannelPack<Compute<T>> sum{};
    for_each_corner([&](int j, int i) { sum.add(landing.weight(j, i), taps.at(j, i)); });
    output.store(to, remaining, sum);
    to = output.after_packs(to, kSubwarpSize<kVectorized>);
    corners.advance();
  }
}

// One pass over grad_output, which returns the flow's gradient if `needs_flow`:
//
//   grad_flow(p) = the bilinear gradient of dot(q) = sum_c grad_output[c](p) * input[c](q)
//
// It calls run(landing, for_each_pack), which must call for_each_pack(use) once. That calls
// use(first channel, pack of grad_output) for this lane's packs.
template <typename T, WarpMapping kMapping, typename Run>
__device__ __forceinline__ Motion<Compute<T>> backward_pass(
    const PixelTiles& tiles, const TileThread& thread, const FlowField<Compute<T>>& flow,
    const WarpMap<const T, kMapping>& input, const WarpMap<const T, kMapping>& grad_output,
    bool needs_flow, const Run& run) {
  using Real = Compute<T>;
  using Pack = ChannelPack<Real>;
  constexpr bool kVectorized = kMapping == WarpMapping::kVectors;
  constexpr int kStep = kSubwarpSize<kVectorized> * kPackSize<T>;
  const T* from = grad_output.address(thread.image, thread.first_channel, thread.pixel);
  ChannelPack<T> next = grad_output.load(from, thread.end_channel - thread.first_channel);
  const auto landing = flow.land(thread.image, thread.pixel, thread.has_pixel);
  CornerIterator corners(input, thread, landing.corner(), tiles.frame());
  const auto needs_input = [&](int, int) { return needs_flow; };
  auto taps = corners.load(thread.end_channel - thread.first_channel, needs_input);

  Real dots[2][2] = {};
  run(landing, [&](const auto& use) {
#pragma unroll 1
    for (int channel = thread.first_channel;;) {
      const Pack grad = next.widened();
      for_each_corner([&](int j, int i) { dots[j][i] = grad.add_dot(dots[j][i], taps.at(j, i)); });
      if (channel < thread.end_channel) use(channel, grad);
      channel += kStep;
      if (channel >= thread.end_channel) break;
      from = grad_output.after_packs(from, kSubwarpSize<kVectorized>);
      corners.advance();
      next = grad_output.load(from, thread.end_channel - channel);
      taps = corners.load(thread.end_channel - channel, needs_input);
    }
  });
  const int lanes =
      kMapping == WarpMapping::kInterleaved ? tiles.subwarp_size() : kSubwarpSize<kVectorized>;
  subwarp_sum(lanes, dots[0][0], dots[0][1], dots[1][0], dots[1][1]);
  Motion<Real> gradient;
  landing.compute_flow_gradient(dots, gradient.uv);
  return gradient;
}

// The flow's gradient alone, for the images of keys.index. In deterministic mode it also writes the
// sort keys for the input's gradient, which saves a launch.
template <typename T, WarpMapping kMapping>
__global__ void __launch_bounds__(kTileThreads)
    flow_gradient_kernel(const PixelTiles tiles, const FlowField<Compute<T>> flow,
                         const WarpMap<const T, kMapping> input,
                         const WarpMap<const T, kMapping> grad_output,
                         const AnyMap<Compute<T>> grad_flow, const SortKeys keys) {
  TileThread thread = warp_thread<T, kMapping>(tiles);
  const int image = thread.image;
  thread.image += keys.index.first_image;
  const auto write_keys = [&](const auto& landing, const auto& for_each_pack) {
    if (thread.leads_subwarp) keys.write(image, thread.pixel, landing);
    for_each_pack([](int, const auto&) {});
  };
  const auto gradient =
      backward_pass<T, kMapping>(tiles, thread, flow, input, grad_output, true, write_keys);
  if (thread.leads_subwarp) store_pixel(grad_flow, thread.image, thread.pixel, gradient.uv);
}

// grad_input[c](q) += b(q) * grad_output[c](p), atomically, so it must start at zero. The flow's
// gradient has an image for each chunk, and may be absent.
template <typename T, WarpMapping kMapping>
__global__ void __launch_bounds__(kTileThreads,
                                  kTileBlocks<T, kMapping == WarpMapping::kOneChannel ? 6 : 4>)
    warp_backward_kernel(const PixelTiles tiles, const ChannelChunks chunks,
                         const FlowField<Compute<T>> flow, const WarpMap<const T, kMapping> input,
                         const WarpMap<const T, kMapping> grad_output,
                         const WarpMap<Compute<T>, kMapping> grad_input,
                         const AnyMap<Compute<T>> grad_flow) {
  using Real = Compute<T>;
  using Pack = ChannelPack<Real>;
  constexpr bool kVectorized = kMapping == WarpMapping::kVectors;
  const TileThread in_grid = warp_thread<T, kMapping>(tiles);
  const TileThread thread = in_chunk<kMapping>(in_grid, chunks);
  const auto scatter_packs = [&](const Landing<Real>& landing, const auto& for_each_pack) {
    if constexpr (kVectorized || kMapping == WarpMapping::kInterleaved) {
      CornerIterator targets(grad_input, thread, landing.corner(), tiles.frame());
      const bool from_far = can_drift(tiles.frame()) && is_far(thread.pixel, landing.corner());
      for_each_pack([&](int channel, const Pack& grad) {
        if (!landing.is_active) return;
        const int remaining = kVectorized ? kPackSize<T> : thread.end_channel - channel;
        for_each_corner([&](int j, int i) {
          Pack term{};
          term.add(landing.weight(j, i), grad);
          grad_input.add(targets.address(j, i), remaining, term, from_far);
        });
        targets.advance();
      });
    } else {
      constexpr int kChannels = kMapping == WarpMapping::kOneChannel ? 1 : kPackSize<T>;
      TileScatter<Real, 2, kChannels> scatter(thread.pixel, landing.corner(), landing.is_active,
                                              /*is_linear=*/false);
      Real weights[2][2];
      for_each_corner([&](int j, int i) { weights[j][i] = landing.weight(j, i); });
      scatter.set_weights(BilinearStencil<Real>::whole(), weights);
      for_each_pack([&](int channel, const Pack& grad) {
        scatter.add(
            grad.template resized<kChannels>(),
            pack_sink<BilinearStencil<Real>, (kChannels > 1)>(grad_input, tiles, thread, channel));
      });
    }
  };
  const auto gradient = backward_pass<T, kMapping>(tiles, thread, flow, input, grad_output,
                                                   static_cast<bool>(grad_flow), scatter_packs);
  if (thread.leads_subwarp) store_pixel(grad_flow, in_grid.image, thread.pixel, gradient.uv);
}

}  // namespace encoding_ops::kernels::interpolation::gpu
