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

// Calls run<mapping>() with kOneChannel if it applies, and otherwise with kOther. Only float has a
// kernel for it, since masks and depth maps mostly come in that type.
template <WarpMapping kOther, typename T, typename Run>
void for_channels(const View<const T, 4>& input, const PixelTiles& tiles, const Run& run) {
  if constexpr (std::is_same_v<T, float>) {
    if (input.sizes[1] == 1 && !tiles.is_linear())
      return run.template operator()<WarpMapping::kOneChannel>();
  }
  run.template operator()<kOther>();
}

template <bool kVectorized, typename T, typename Real>
void bilinear_forward(const CudaContext& context, const WarpInputs<Real>& inputs,
                      const View<const T, 4>& input, const View<T, 4>& output) {
  const int lanes = kVectorized ? kSubwarpSize<true> : interleaved_lanes(input);
  const auto tiles = PixelTiles::for_occupancy(context, input, lanes, kMinFillOtherwise);
  const auto run = [&]<WarpMapping kMapping>() {
    launch(context, warp_kernel<T, kMapping>, tiles.shape(), tiles, bilinear_flow(inputs),
           {input, lanes}, {output, lanes});
  };
  if constexpr (kVectorized) {
    run.template operator()<WarpMapping::kVectors>();
  } else {
    for_channels<WarpMapping::kInterleaved>(input, tiles, run);
  }
}

// The lanes for a pixel in warp_backward_kernel, without vectors.
template <typename T>
int backward_lanes(const CudaContext& context, const View<const T, 4>& input, bool scatters) {
  // Atomics cost by the 32-byte sector. If a sub-warp's cover less than one, sorting saves more.
  const int kLanesPerSector = TUNE("T_SECTOR", 8);
  const int coalescing = interleaved_lanes(input);
  // The lanes decide the order of the flow's sums, which then must not depend on the batch.
  const int filling = context.deterministic ? 1 : subwarp_size_for_occupancy(input);
  return std::max(scatters && coalescing < kLanesPerSector ? 1 : coalescing, filling);
}

template <bool kVectorized, typename T, typename Real>
void bilinear_backward(const CudaContext& context, const WarpInputs<Real>& inputs,
                       const View<const T, 4>& input, const WarpGradients<Real>& gradients) {
  // Sorting nearly halves the time of a full tile.
  const double kMinFillToSort = TUNE("T_FILL", 0.6);
  const FlowField<Real> flow = bilinear_flow(inputs);
  const auto grad_output = gradients.of_output.template as<const T>();
  const auto grad_input = gradients.of_input.template as<T>();
  const auto add_to = [&](const View<Real, 4>& sums) {
    const int lanes =
        kVectorized ? kSubwarpSize<true> : backward_lanes(context, input, static_cast<bool>(sums));
    const bool may_sort = sums && lanes == 1;
    const auto tiles =
        PixelTiles::with_all_channels(input, lanes, may_sort ? kMinFillToSort : kMinFillOtherwise);
    const auto run = [&]<WarpMapping kMapping>() {
      launch(context, warp_backward_kernel<T, kMapping>, tiles.shape(), tiles, flow, {input, lanes},
             {grad_output, lanes}, {sums, lanes}, gradients.of_flow);
    };
    if constexpr (kVectorized) {
      run.template operator()<WarpMapping::kVectors>();
    } else if (may_sort && !tiles.is_linear()) {
      for_channels<WarpMapping::kSorted>(input, tiles, run);
    } else {
      run.template operator()<WarpMapping::kInterleaved>();
    }
  };
  if (grad_input && !context.deterministic) return sum_into(context, grad_input, add_to);
  if (gradients.of_flow) add_to({});
  if (grad_input)
    deterministic_scatter(context, BilinearStencil<Real>{flow}, grad_output, grad_input);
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
    deterministic_scatter(context, FilterStencil<Real, false>(inputs.flow, inputs.filter),
                          grad_output, grad_input);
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
