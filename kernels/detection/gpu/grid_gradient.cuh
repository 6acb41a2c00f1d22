// The gradient of roi_crop's grid. Eight lanes share the channels of a point.
#pragma once

#include "kernels/detection/gpu/source_map.cuh"

namespace encoding_ops::kernels::detection {

inline constexpr int kLanesPerPoint = 8;
inline constexpr int kGridGradientThreads = 128;

template <typename T>
__global__ void __launch_bounds__(kGridGradientThreads)
    grid_gradient_kernel(const RoiCrop<Compute<T>> pooler, const SourceMap<T> map,
                         const uint4* grad_output, const View<Compute<T>, 4> grad_grid,
                         unsigned points) {
  using Real = Compute<T>;
  const int part = threadIdx.x % kLanesPerPoint;
  const unsigned mine =
      blockIdx.x * (kGridGradientThreads / kLanesPerPoint) + threadIdx.x / kLanesPerPoint;
  const unsigned index = min(mine, points - 1);
  const int column = index % pooler.columns;
  const int row = index / pooler.columns % pooler.rows;
  const int roi = index / pooler.columns / pooler.rows;
  const CropPoint<Real> point = pooler.point(roi, row, column);

  Real dots[4] = {};
  const int pieces = vectors_per_pixel(map.view);
  for (int piece = part; point.on_map() && piece < pieces; piece += kLanesPerPoint) {
    const auto gradient =
        ThreadVector<T>::unpack(__ldg(grad_output + int64_t{index} * pieces + piece));
    uint4 taps[4];
    with_plane(map, pooler.image_of(roi), [&](const auto& first) {
      first.after(piece).read(point.y.taps, point.x.taps, taps);
    });
#pragma unroll
    for (int tap = 0; tap < 4; ++tap)
      dots[tap] += (ThreadVector<T>::unpack(taps[tap]) * gradient).sum();
  }
#pragma unroll
  for (Real& dot : dots) dot = sum_lanes<1, kLanesPerPoint>(dot);
  if (part < 2 && mine < points) {
    grad_grid(roi, row, column, part) = point.on_map() ? point.gradient(part, dots) : 0;
  }
}

// `grad_output` is densely packed.
template <typename T>
void grid_gradient(const CudaContext& context, const RoiCrop<Compute<T>>& pooler,
                   const SourceMap<T>& map, const View<const T, 4>& grad_output,
                   const View<Compute<T>, 4>& grad_grid) {
  const int64_t points = grad_grid.sizes[0] * pooler.rows * pooler.columns;
  const LaunchShape shape{.blocks = ceil_div(points * kLanesPerPoint, kGridGradientThreads),
                          .threads = kGridGradientThreads};
  launch(context, grid_gradient_kernel<T>, shape, pooler, map,
         reinterpret_cast<const uint4*>(grad_output.data), grad_grid,
         static_cast<unsigned>(points));
}

}  // namespace encoding_ops::kernels::detection
