// The gradient of roi_crop's grid:
//
//   grad_grid[point, axis] = sum over the 4 taps of d weight(tap) / d grid[point, axis] * dot(tap)
//   dot(tap)               = sum over c of input[c, pixel of tap] * grad_output[point, c]
//
// A sub-warp of up to 8 lanes owns one point. Its lanes stride over the vectors of channels, so
// that loads from NHWC are coalesced, and then reduce the four dot products with shuffles. There is
// no shared memory and there are no atomics.
#pragma once

#include <bit>

#include "kernels/detection/gpu/input_map.cuh"

namespace encoding_ops::kernels::detection {

inline constexpr int kGridGradientThreads = 128;

template <typename T>
__global__ void __launch_bounds__(kGridGradientThreads)
    grid_gradient_kernel(const RoiCrop<Compute<T>> pooler, const InputMap<T> map,
                         const InputMap<T> grad_output, const View<Compute<T>, 4> grad_grid,
                         unsigned points, int log2_lanes) {
  using Real = Compute<T>;
  const int lanes = 1 << log2_lanes;
  const int sublane = threadIdx.x & (lanes - 1);
  const unsigned unclamped =
      blockIdx.x * (kGridGradientThreads >> log2_lanes) + (threadIdx.x >> log2_lanes);
  // Lanes past the end repeat the last point, because the shuffles need the whole warp.
  const unsigned index = min(unclamped, points - 1);
  const int column = index % pooler.columns;
  const int row = index / pooler.columns % pooler.rows;
  const int roi = index / pooler.columns / pooler.rows;
  const CropPoint<Real> point = pooler.point(roi, row, column);

  Real dots[4] = {};
  const int vectors = vectors_per_pixel(map.view);
  for (int vector = sublane; point.on_map() && vector < vectors; vector += lanes) {
    ThreadVector<T> gradient;
    with_loader(grad_output, roi, [&](const auto& loader) {
      gradient = ThreadVector<T>::unpack(loader.advanced(vector).load(loader.offset(row, column)));
    });
    uint4 taps[4];
    with_loader(map, pooler.image_of(roi), [&](const auto& image_loader) {
      image_loader.advanced(vector).load(point.y.taps, point.x.taps, taps);
    });
#pragma unroll
    for (int tap = 0; tap < 4; ++tap)
      dots[tap] += (ThreadVector<T>::unpack(taps[tap]) * gradient).sum();
  }
  subwarp_sum(lanes, dots[0], dots[1], dots[2], dots[3]);
  if (sublane > 0 || unclamped >= points) return;
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    grad_grid(roi, row, column, axis) = point.on_map() ? point.gradient(axis, dots) : 0;
  }
}

template <typename T>
void grid_gradient(const CudaContext& context, const RoiCrop<Compute<T>>& pooler,
                   const InputMap<T>& map, const InputMap<T>& grad_output,
                   const View<Compute<T>, 4>& grad_grid) {
  constexpr unsigned kMaxLanes = 8;
  const unsigned lanes = std::min(std::bit_ceil<unsigned>(vectors_per_pixel(map.view)), kMaxLanes);
  const int64_t points = grad_grid.sizes[0] * pooler.rows * pooler.columns;
  const LaunchShape shape{.blocks = ceil_div(points * lanes, kGridGradientThreads),
                          .threads = kGridGradientThreads};
  launch(context, grid_gradient_kernel<T>, shape, pooler, map, grad_output, grad_grid,
         static_cast<unsigned>(points), std::countr_zero(lanes));
}

}  // namespace encoding_ops::kernels::detection
