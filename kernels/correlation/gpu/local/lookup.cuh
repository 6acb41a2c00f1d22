// The kernels that blend dot products: the lookup itself, and the gradient of its positions.
#pragma once

#include "kernels/correlation/gpu/local/dots.cuh"

namespace encoding_ops::kernels::correlation {

// Calls use(number, i, j, dot) for this warp's share of the outputs of each lane's member.
template <typename T, typename Use>
__device__ __forceinline__ void for_each_output(const DotsJob<T>& job, const Tile& tile,
                                                const Looker<T>& looker, const Use& use) {
  extern __shared__ uint4 shared[];
  const DotsTable<T> table(job, tile, shared);
  const auto dot = [&](int row, int column) { return table.at(row, column); };
  const int diameter = job.inputs.diameter();
  const int side = job.plan.part - 1;  // neighbouring parts share a row or column
  for (Point start{0, 0}; start.y < diameter;) {
    const Point outputs{min(side, diameter - start.y), min(side, diameter - start.x)};
    table.fill(looker, Box::at(start, outputs + Point{1, 1}));
    const RowMajor order(outputs.x);
#pragma unroll 4
    for (int index = warp_index(); index < outputs.y * outputs.x && looker.exists;
         index += kWarps) {
      const Point at = order.point(index);
      use((start.x + at.x) * diameter + start.y + at.y, at.x, at.y, dot);
    }
    start.x += side;
    if (start.x >= diameter) start = {start.y + side, 0};
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    lookup_kernel(const DotsJob<T> job, const View<T, 4> output) {
  const Tile tile = Tile::at(job.plan.tiles, blockIdx.x);
  const Looker<T> looker(job.inputs, tile.image, tile.member(lane_index()));
  T* const results = &output(tile.image, 0, looker.pixel.y, looker.pixel.x);
  for_each_output(job, tile, looker, [&](int number, int i, int j, const auto& dot) {
    results[number * output.strides[1]] = narrow<T>(looker.lookup.blend(i, j, dot));
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    coords_gradient_kernel(const DotsJob<T> job, const LocalGradients<T> gradients) {
  using Real = Compute<T>;
  const Tile tile = Tile::at(job.plan.tiles, blockIdx.x);
  const Looker<T> looker(job.inputs, tile.image, tile.member(lane_index()));
  const Point pixel = looker.pixel;
  Real sums[2] = {};
  for_each_output(job, tile, looker, [&](int number, int i, int j, const auto& dot) {
    const Real grad = widen(gradients.of_output(tile.image, number, pixel.y, pixel.x));
    sums[0] += grad * looker.lookup.slope_x(i, j, dot);
    sums[1] += grad * looker.lookup.slope_y(i, j, dot);
  });

  // The members' first step is no longer needed.
  static_assert(kThreads * sizeof(Real) <= DotsPlan<T>::kBytesPerStep);
  extern __shared__ uint4 shared[];
  Real* const of_threads = reinterpret_cast<Real*>(shared);
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    __syncthreads();
    of_threads[threadIdx.x] = sums[axis];
    __syncthreads();
    if (warp_index() != 0 || !looker.exists) continue;
    Real total = 0;
    for (int thread = lane_index(); thread < kThreads; thread += kWarpSize) {
      total += of_threads[thread];
    }
    gradients.of_coords.set(total, tile.image, axis, pixel.y, pixel.x);
  }
}

}  // namespace encoding_ops::kernels::correlation
