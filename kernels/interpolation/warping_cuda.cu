#include "kernels/interpolation/gpu/bilinear_warp.cuh"
#include "kernels/interpolation/gpu/filtered_warp.cuh"
#include "kernels/interpolation/gpu/ordered_scatter.cuh"
#include "kernels/interpolation/warping.h"

namespace encoding_ops::kernels::interpolation {
namespace {

using namespace gpu;

template <typename Real>
Flow<Real> bilinear_flow(const WarpInputs<Real>& inputs) {
  return Flow<Real>::from(0, inputs.flow);
}

template <bool kVectors, typename T, typename Real>
void bilinear_forward(const CudaContext& context, const WarpInputs<Real>& inputs,
                      const View<const T, 4>& input, const View<T, 4>& output) {
  const auto tiles = PixelTiles::for_occupancy(context, input, kTeam<kVectors>);
  launch(context, warp_kernel<T, kVectors>, tiles.shape(), tiles, bilinear_flow(inputs), input,
         output);
}

template <bool kVectors, typename T, typename Real>
void bilinear_backward(const CudaContext& context, const WarpInputs<Real>& inputs,
                       const View<const T, 4>& input, const WarpGradients<Real>& gradients) {
  const Flow<Real> flow = bilinear_flow(inputs);
  const auto of_output = gradients.of_output.template as<const T>();
  const auto of_input = gradients.of_input.template as<T>();
  const auto run = [&](const View<Real, 4>& sums) {
    const auto tiles = PixelTiles::with_all_channels(input, kTeam<kVectors>);
    launch(context, warp_backward_kernel<T, kVectors>, tiles.shape(), tiles, flow, input, of_output,
           sums, gradients.of_flow);
  };
  if (of_input && !context.deterministic) return sum_into(context, of_input, run);
  if (gradients.of_flow) run({});
  if (of_input) scatter_in_order(context, Bilinear<Real>{flow}, of_output, of_input);
}

// Calls run(stencil, whether to use vectors). Only DAIN's size of filter has kernels for those.
template <bool kVectors, typename Real, typename Run>
void for_filter(const WarpInputs<Real>& inputs, const Run& run) {
  if (inputs.filter.size(1) == 16) {
    run(Filtered<Real, true>(inputs.flow, inputs.filter), std::bool_constant<kVectors>{});
  } else {
    run(Filtered<Real, false>(inputs.flow, inputs.filter), std::false_type{});
  }
}

template <bool kVectors, typename T, typename Real>
void filtered_forward(const CudaContext& context, const WarpInputs<Real>& inputs,
                      const View<const T, 4>& input, const View<T, 4>& output) {
  for_filter<kVectors>(inputs, [&]<typename Stencil>(const Stencil& stencil, auto vectors) {
    constexpr bool kUsesVectors = decltype(vectors)::value;
    const auto tiles = PixelTiles::for_occupancy(context, input, kTeam<kUsesVectors>);
    launch(context, filter_kernel<Stencil, T, kUsesVectors>, tiles.shape(), tiles, stencil, input,
           output);
  });
}

template <bool kVectors, typename T, typename Real>
void filtered_backward(const CudaContext& context, const WarpInputs<Real>& inputs,
                       const View<const T, 4>& input, const WarpGradients<Real>& gradients) {
  const auto of_output = gradients.of_output.template as<const T>();
  const auto of_input = gradients.of_input.template as<T>();
  for_filter<kVectors>(inputs, [&]<typename Stencil>(const Stencil& stencil, auto vectors) {
    constexpr bool kUsesVectors = decltype(vectors)::value;
    if (gradients.of_flow || gradients.of_filter) {
      const auto tiles = PixelTiles::with_all_channels(input, kTeam<kUsesVectors>);
      launch(context, filter_backward_kernel<Stencil, T, kUsesVectors>, tiles.shape(), tiles,
             stencil, input, of_output, gradients.of_flow, gradients.of_filter);
    }
    if (of_input && !context.deterministic)
      scatter<kUsesVectors>(context, stencil, of_output, of_input);
  });
  if (of_input && context.deterministic) {
    scatter_in_order(context, Filtered<Real, false>(inputs.flow, inputs.filter), of_output,
                     of_input);
  }
}

}  // namespace

template <typename Real>
void warp(const CudaContext& context, const WarpInputs<Real>& inputs, const AnyMap<Real>& output) {
  inputs.input.with_view([&]<typename T>(const View<const T, 4>& input) {
    const View<T, 4> result = output.template as<T>();
    const auto run = [&]<bool kVectors>() {
      inputs.filter ? filtered_forward<kVectors>(context, inputs, input, result)
                    : bilinear_forward<kVectors>(context, inputs, input, result);
    };
    for_layout(run, input, result);
  });
}

template <typename Real>
void warp_backward(const CudaContext& context, const WarpInputs<Real>& inputs,
                   const WarpGradients<Real>& gradients) {
  inputs.input.with_view([&]<typename T>(const View<const T, 4>& input) {
    const auto run = [&]<bool kVectors>() {
      inputs.filter ? filtered_backward<kVectors>(context, inputs, input, gradients)
                    : bilinear_backward<kVectors>(context, inputs, input, gradients);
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
