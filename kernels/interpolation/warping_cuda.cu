#include "kernels/interpolation/gpu/bilinear_warp.cuh"
#include "kernels/interpolation/gpu/filtered_warp.cuh"
#include "kernels/interpolation/gpu/ordered_scatter.cuh"
#include "kernels/interpolation/warping.h"

namespace encoding_ops::kernels::interpolation {
namespace {

using namespace gpu;

template <typename Real>
Bilinear<Real> bilinear(const WarpInputs<Real>& inputs) {
  return {Flow<Real>::from(0, inputs.flow)};
}

template <typename T, typename Real>
void bilinear_backward(const CudaContext& context, const WarpInputs<Real>& inputs,
                       const View<const T, 4>& input, const WarpGradients<Real>& gradients) {
  const Bilinear<Real> stencil = bilinear(inputs);
  const auto of_output = gradients.of_output.template as<const T>();
  const auto of_input = gradients.of_input.template as<T>();
  const auto run = [&](const View<Real, 4>& sums) {
    const auto tiles = PixelTiles::with_all_channels(input);
    launch(context, warp_backward_kernel<T>, tiles.shape(), tiles, stencil, input, of_output, sums,
           gradients.of_flow);
  };
  if (of_input && !context.deterministic) return sum_into(context, of_input, run);
  if (gradients.of_flow) run({});
  if (of_input) scatter_in_order(context, stencil, of_output, of_input);
}

template <typename T, typename Real>
void filtered_backward(const CudaContext& context, const WarpInputs<Real>& inputs,
                       const View<const T, 4>& input, const WarpGradients<Real>& gradients) {
  const Filtered<Real> stencil(inputs.flow, inputs.filter);
  const auto of_output = gradients.of_output.template as<const T>();
  const auto of_input = gradients.of_input.template as<T>();
  if (gradients.of_flow || gradients.of_filter) {
    const auto tiles = PixelTiles::with_all_channels(input);
    launch(context, filter_backward_kernel<T>, tiles.shape(), tiles, stencil, input, of_output,
           gradients.of_flow, gradients.of_filter);
  }
  if (!of_input) return;
  context.deterministic ? scatter_in_order(context, stencil, of_output, of_input)
                        : scatter(context, stencil, of_output, of_input);
}

}  // namespace

template <typename Real>
void warp(const CudaContext& context, const WarpInputs<Real>& inputs, const AnyMap<Real>& output) {
  inputs.input.with_view([&]<typename T>(const View<const T, 4>& input) {
    const auto tiles = PixelTiles::filling_the_gpu(context, input);
    const View<T, 4> result = output.template as<T>();
    if (inputs.filter) {
      launch(context, filter_kernel<T>, tiles.shape(), tiles,
             Filtered<Real>(inputs.flow, inputs.filter), input, result);
    } else {
      launch(context, warp_kernel<T>, tiles.shape(), tiles, bilinear(inputs), input, result);
    }
  });
}

template <typename Real>
void warp_backward(const CudaContext& context, const WarpInputs<Real>& inputs,
                   const WarpGradients<Real>& gradients) {
  inputs.input.with_view([&](const auto& input) {
    inputs.filter ? filtered_backward(context, inputs, input, gradients)
                  : bilinear_backward(context, inputs, input, gradients);
  });
}

#define INSTANTIATE(Real)                                                               \
  template void warp(const CudaContext&, const WarpInputs<Real>&, const AnyMap<Real>&); \
  template void warp_backward(const CudaContext&, const WarpInputs<Real>&,              \
                              const WarpGradients<Real>&);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace encoding_ops::kernels::interpolation
