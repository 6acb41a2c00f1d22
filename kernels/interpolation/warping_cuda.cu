// Chooses and launches the kernels of `flow_warp` and `filter_interpolation`.
#include "kernels/interpolation/gpu/bilinear_warp.cuh"
#include "kernels/interpolation/gpu/deterministic_scatter.cuh"
#include "kernels/interpolation/gpu/filtered_warp.cuh"
#include "kernels/interpolation/warping.h"

namespace encoding_ops::kernels::interpolation {
namespace {

using namespace gpu;

template <typename Real>
FlowField<Real> bilinear_flow(const WarpInputs<Real>& inputs) {
  return FlowField<Real>::starting_at(0, inputs.flow);
}

// Calls run<mapping>(). Without vectors, it is kOneChannel if that applies, and otherwise kOther.
// Only float has kernels for one channel, since masks and depth maps mostly come in that type.
template <bool kVectorized, WarpMapping kOther = WarpMapping::kInterleaved, typename T,
          typename Run>
void for_mapping(const View<const T, 4>& input, const PixelTiles& tiles, const Run& run) {
  if constexpr (!kVectorized && std::is_same_v<T, float>) {
    if (input.sizes[1] == 1 && !tiles.is_linear())
      return run.template operator()<WarpMapping::kOneChannel>();
  }
  run.template operator()<kVectorized ? WarpMapping::kVectors : kOther>();
}

template <typename T>
PixelTiles tiles_of(const View<T, 4>& map, const ChannelChunks& chunks, int lanes,
                    double min_fill) {
  return {
      map.sizes[0] * chunks.count(), frame_of(map), map.sizes[1], map.sizes[1], lanes, min_fill};
}

template <bool kVectorized, typename T, typename Real>
void bilinear_forward(const CudaContext& context, const WarpInputs<Real>& inputs,
                      const View<const T, 4>& input, const View<T, 4>& output) {
  const int lanes = kVectorized ? kSubwarpSize<true> : interleaved_lanes(input);
  const auto chunks = ChannelChunks::of(input);
  const auto tiles = chunks.count() > 1
                         ? tiles_of(input, chunks, lanes, kMinFillOtherwise)
                         : PixelTiles::for_occupancy(context, input, lanes, kMinFillOtherwise);
  for_mapping<kVectorized>(input, tiles, [&]<WarpMapping kMapping>() {
    launch(context, warp_kernel<T, kMapping>, tiles.shape(), tiles, chunks, bilinear_flow(inputs),
           {input, lanes}, {output, lanes});
  });
}

template <bool kVectorized, typename T, typename Real>
void find_flow_gradient(const CudaContext& context, const FlowField<Real>& flow,
                        const View<const T, 4>& input, const WarpGradients<Real>& gradients,
                        const SortKeys& keys) {
  // The lanes decide the order of the sums, which in deterministic mode must not depend on the
  // batch.
  const int filling = context.deterministic ? 1 : subwarp_size_for_occupancy(input);
  const int lanes = kVectorized ? kSubwarpSize<true> : std::max(interleaved_lanes(input), filling);
  const PixelTiles tiles(keys.index.images, keys.index.frame, input.sizes[1], input.sizes[1], lanes,
                         kMinFillOtherwise);
  for_mapping<kVectorized>(input, tiles, [&]<WarpMapping kMapping>() {
    launch(context, flow_gradient_kernel<T, kMapping>, tiles.shape(), tiles, flow, {input, lanes},
           {gradients.of_output.template as<const T>(), lanes}, gradients.of_flow, keys);
  });
}

template <bool kVectorized, typename T, typename Real>
void scatter_gradients(const CudaContext& context, const FlowField<Real>& flow,
                       const View<const T, 4>& input, const WarpGradients<Real>& gradients,
                       const View<Real, 4>& sums) {
  const auto chunks = ChannelChunks::of(input);
  const int filling = chunks.count() > 1 ? 1 : subwarp_size_for_occupancy(input);
  const int lanes = kVectorized ? kSubwarpSize<true> : std::max(scattering_lanes(input), filling);
  const auto tiles =
      tiles_of(input, chunks, lanes, lanes == 1 ? kMinFillWhenSharing : kMinFillOtherwise);
  const auto scatter_with = [&](const AnyMap<Real>& grad_flow) {
    const auto run = [&]<WarpMapping kMapping>() {
      launch(context, warp_backward_kernel<T, kMapping>, tiles.shape(), tiles, chunks, flow,
             {input, lanes}, {gradients.of_output.template as<const T>(), lanes}, {sums, lanes},
             grad_flow);
    };
    if (lanes == 1 && !tiles.is_linear())
      return for_mapping<kVectorized, WarpMapping::kSorted>(input, tiles, run);
    for_mapping<kVectorized>(input, tiles, run);
  };
  if (chunks.count() == 1 || !gradients.of_flow) return scatter_with(gradients.of_flow);
  sum_over_chunks(context, input, gradients.of_flow, /*workspace=*/nullptr, scatter_with);
}

template <bool kVectorized, typename T, typename Real>
void bilinear_backward(const CudaContext& context, const WarpInputs<Real>& inputs,
                       const View<const T, 4>& input, const WarpGradients<Real>& gradients) {
  const BilinearStencil<Real> stencil{bilinear_flow(inputs)};
  const auto grad_input = gradients.of_input.template as<T>();
  const auto first_pass = [&](const SortKeys& keys) {
    if (!gradients.of_flow) return write_sort_keys(context, stencil, keys);
    find_flow_gradient<kVectorized>(context, stencil.flow, input, gradients, keys);
  };
  if (!grad_input) return first_pass({InverseIndex(0, input.sizes[0], frame_of(input))});
  if (!context.deterministic) {
    return sum_into(context, grad_input, [&](const View<Real, 4>& sums) {
      scatter_gradients<kVectorized>(context, stencil.flow, input, gradients, sums);
    });
  }
  with_inverse_index(
      context, input.sizes[0], frame_of(input), first_pass, [&](const InverseIndex& index) {
        deterministic_scatter(context, stencil, index, gradients.of_output.template as<const T>(),
                              grad_input);
      });
}

// Calls run(stencil, whether to vectorize). Only DAIN's 4 x 4 filter has vectorized kernels.
template <bool kVectorized, typename Real, typename Run>
void for_filter(const WarpInputs<Real>& inputs, const Run& run) {
  if (inputs.filter.size(1) == 16) {
    run(FilterStencil<Real, true>(inputs.flow, inputs.filter), std::bool_constant<kVectorized>{});
  } else {
    run(FilterStencil<Real, false>(inputs.flow, inputs.filter), std::false_type{});
  }
}

template <bool kVectorized, typename T, typename Real>
void filtered_forward(const CudaContext& context, const WarpInputs<Real>& inputs,
                      const View<const T, 4>& input, const View<T, 4>& output) {
  for_filter<kVectorized>(inputs, [&]<typename Stencil>(const Stencil& stencil, auto vectors) {
    constexpr bool kUsesVectors = decltype(vectors)::value;
    const auto tiles = PixelTiles::for_occupancy(context, input, kSubwarpSize<kUsesVectors>);
    launch(context, filter_kernel<Stencil, T, kUsesVectors>, tiles.shape(), tiles, stencil, input,
           output);
  });
}

template <bool kVectorized, typename T, typename Real>
void filtered_backward(const CudaContext& context, const WarpInputs<Real>& inputs,
                       const View<const T, 4>& input, const WarpGradients<Real>& gradients) {
  const auto grad_output = gradients.of_output.template as<const T>();
  const auto grad_input = gradients.of_input.template as<T>();
  for_filter<kVectorized>(inputs, [&]<typename Stencil>(const Stencil& stencil, auto vectors) {
    constexpr bool kUsesVectors = decltype(vectors)::value;
    if (gradients.of_flow || gradients.of_filter) {
      const auto tiles = PixelTiles::with_all_channels(input, kSubwarpSize<kUsesVectors>);
      launch(context, filter_backward_kernel<Stencil, T, kUsesVectors>, tiles.shape(), tiles,
             stencil, input, grad_output, gradients.of_flow, gradients.of_filter);
    }
    if (grad_input && !context.deterministic)
      scatter<kUsesVectors>(context, stencil, grad_output, grad_input);
  });
  if (grad_input && context.deterministic) {
    const FilterStencil<Real, false> stencil(inputs.flow, inputs.filter);
    with_inverse_index(context, stencil, [&](const InverseIndex& index) {
      deterministic_scatter(context, stencil, index, grad_output, grad_input);
    });
  }
}

}  // namespace

template <typename Real>
void warp(const CudaContext& context, const WarpInputs<Real>& inputs, const AnyMap<Real>& output) {
  inputs.input.with_view([&]<typename T>(const View<const T, 4>& input) {
    const View<T, 4> result = output.template as<T>();
    const auto run = [&]<bool kVectorized>() {
      inputs.filter ? filtered_forward<kVectorized>(context, inputs, input, result)
                    : bilinear_forward<kVectorized>(context, inputs, input, result);
    };
    for_layout(run, input, result);
  });
}

template <typename Real>
void warp_backward(const CudaContext& context, const WarpInputs<Real>& inputs,
                   const WarpGradients<Real>& gradients) {
  inputs.input.with_view([&]<typename T>(const View<const T, 4>& input) {
    const auto run = [&]<bool kVectorized>() {
      inputs.filter ? filtered_backward<kVectorized>(context, inputs, input, gradients)
                    : bilinear_backward<kVectorized>(context, inputs, input, gradients);
    };
    for_layout(run, input, gradients.of_output.template as<const T>(),
               gradients.of_input.template as<T>());
  });
}

#define INSTANTIATE(Real)                                                               \
  template void warp(const CudaContext&, const WarpInputs<Real>&, const AnyMap<Real>&); \
  template void warp_backward(const CudaContext&, const WarpInputs<Real>&,              \
                              const WarpGradients<Real>&);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace encoding_ops::kernels::interpolation
