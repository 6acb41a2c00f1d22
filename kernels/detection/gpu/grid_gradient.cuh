// The gradient of roi_crop's grid:
//
//   grad_grid[point, axis] = sum over the 4 taps of d weight(tap) / d grid[point, axis] * dot(tap)
//   dot(tap)               = sum over c of input[c, pixel of tap] * grad_output[point, c]
//
// A sub-warp of 8 lanes owns one point. Its lanes stride over the vectors of channels, so that
// loads from NHWC are coalesced, and then reduce the four dot products with shuffles. Lanes 0 and 1
// write the two axes. There is no shared memory and there are no atomics.
#pragma once

#include "kernels/detection/gpu/input_map.cuh"

namespace encoding_ops::kernels::detection {

inline constexpr int kLanesPerPoint = 8;
inline constexpr int kGridGradientThreads = 128;

template <typename T>
__global__ void __launch_bounds__(kGridGradientThreads)
    grid_gradient_kernel(const RoiCrop<Compute<T>> pooler, const InputMap<T> map,
                         const uint4* grad_output, const View<Compute<T>, 4> grad_grid,
                         unsigned points) {
  using Real = Compute<T>;
  const int sublane = threadIdx.x % kLanesPerPoint;
  const unsigned unclamped =
      blockIdx.x * (kGridGradientThreads / kLanesPerPoint) + threadIdx.x / kLanesPerPoint;
  // Lanes past the end repeat the last point, because the shuffles need the whole warp.
  const unsigned index = min(unclamped, points - 1);
  const int column = index % pooler.columns;
  const int row = index / pooler.columns % pooler.rows;
  const int roi = index / pooler.columns / pooler.rows;
  const CropPoint<Real> point = pooler.point(roi, row, column);

  Real dots[4] = {};
  const int vectors = vectors_per_pixel(map.view);
  for (int vector = sublane; point.on_map() && vector < vectors; vector += kLanesPerPoint) {
    const auto gradient =
        ThreadVector<T>::unpack(__ldg(grad_output + int64_t{index} * vectors + vector));
    uint4 taps[4];
    with_loader(map, pooler.image_of(roi), [&](const auto& image_loader) {
      image_loader.advanced(vector).load(point.y.taps, point.x.taps, taps);
    });
#pragma unroll
    for (int tap = 0; tap < 4; ++tap)
      dots[tap] += (ThreadVector<T>::unpack(taps[tap]) * gradient).sum();
  }
#pragma unroll
  for (Real& dot : dots) dot = sum_lanes<1, kLanesPerPoint>(dot);
  if (sublane < 2 && unclamped < points) {
    grad_grid(roi, row, column, sublane) = point.on_map() ? point.gradient(sublane, dots) : 0;
  }
}

// `grad_output` is dense NHWC.
template <typename T>
void grid_gradient(const CudaContext& context, const RoiCrop<Compute<T>>& pooler,
                   const InputMap<T>& map, const View<const T, 4>& grad_output,
                   const View<Compute<T>, 4>& grad_grid) {
  const int64_t points = grad_grid.sizes[0] * pooler.rows * pooler.columns;
  const LaunchShape shape{.blocks = ceil_div(points * kLanesPerPoint, kGridGradientThreads),
                          .threads = kGridGradientThreads};
  launch(context, grid_gradient_kernel<T>, shape, pooler, map,
         reinterpret_cast<const uint4*>(grad_output.data), grad_grid,
         static_cast<unsigned>(points));
}

}  // namespace encoding_ops::kernels::detection
