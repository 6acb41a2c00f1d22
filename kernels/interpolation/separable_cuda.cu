// Launches the kernels of `separable_conv`, which are in gpu/separable/.
#include "kernels/interpolation/gpu/separable/convolve.cuh"
#include "kernels/interpolation/gpu/separable/input_gradient.cuh"

namespace encoding_ops::kernels::interpolation {
namespace {

using namespace gpu;

template <bool kHorizontal, typename Real>
void find_filter_gradient(const CudaContext& context, const SeparableInputs<Real>& inputs,
                          const AnyMap<const Real>& grad_output, const AnyMap<Real>& result) {
  if (!result) return;
  const AnyMap<const Real>& other = kHorizontal ? inputs.vertical : inputs.horizontal;
  const BlockTiles tiles = convolve_tiles(other, ceil_div(other.size(1), kPanelTaps));
  other.with_view([&]<typename T>(const View<const T, 4>& view) {
    launch(context, filter_gradient_kernel<T, kHorizontal>,
           LaunchShape{.blocks = tiles.blocks(), .threads = kConvolveThreads}, tiles, inputs.input,
           view, grad_output, result);
  });
}

}  // namespace

template <typename Real>
void convolve(const CudaContext& context, const SeparableInputs<Real>& inputs,
              const AnyMap<Real>& output) {
  const BlockTiles tiles =
      convolve_tiles(inputs.vertical, ceil_div(output.size(1), kChannelsPerPass));
  inputs.vertical.with_view([&]<typename T>(const View<const T, 4>& vertical) {
    launch(context, convolve_kernel<T>,
           LaunchShape{.blocks = tiles.blocks(), .threads = kConvolveThreads}, tiles, inputs.input,
           vertical, inputs.horizontal, output);
  });
}

template <typename Real>
void convolve_backward(const CudaContext& context, const SeparableInputs<Real>& inputs,
                       const SeparableGradients<Real>& gradients) {
  find_filter_gradient<false>(context, inputs, gradients.of_output, gradients.of_vertical);
  find_filter_gradient<true>(context, inputs, gradients.of_output, gradients.of_horizontal);
  if (const AnyMap<Real>& result = gradients.of_input) {
    const BlockTiles tiles(result.size(0), frame_of(result), {kGatherRows<Real>, kWarpSize},
                           ceil_div(result.size(1), kChannelsPerPass));
    launch(context, input_gradient_kernel<Real>,
           LaunchShape{.blocks = tiles.blocks(), .threads = kGatherThreads}, tiles, inputs,
           gradients.of_output, result);
  }
}

#define INSTANTIATE(Real)                                                                        \
  template void convolve(const CudaContext&, const SeparableInputs<Real>&, const AnyMap<Real>&); \
  template void convolve_backward(const CudaContext&, const SeparableInputs<Real>&,              \
                                  const SeparableGradients<Real>&);
INSTANTIATE(float)
INSTANTIATE(double)

}  // namespace encoding_ops::kernels::interpolation
