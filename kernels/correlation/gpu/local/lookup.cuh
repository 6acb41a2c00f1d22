// The kernels that blend dot products: the lookup itself, and the gradient of `coords`.
#pragma once

#include "kernels/correlation/gpu/local/dots.cuh"

namespace encoding_ops::kernels::correlation {

// Calls use(output channel, i, j, dot) for the outputs of this lane's query, which the warps take
// round-robin. (i, j) is the output's position within the current chunk of the window, and
// dot(row, column) reads that chunk.
template <typename T, typename Use>
__device__ __forceinline__ void for_each_output(const DotsJob<T>& job, const Tile& tile,
                                                const Query<T>& query, const Use& use) {
  extern __shared__ uint4 shared[];
  const WindowDots<T> dots(job, tile, shared);
  const auto dot = [&](int row, int column) { return dots.at(row, column); };
  const int diameter = job.inputs.diameter();
  const int side = job.plan.chunk_side - 1;  // neighbouring chunks overlap by one key
  for (Point start{0, 0}; start.y < diameter;) {
    const Point outputs{min(side, diameter - start.y), min(side, diameter - start.x)};
    dots.compute(query, Box::at(start, outputs + Point{1, 1}));
    const RowMajor order(outputs.x);
#pragma unroll 4
    for (int index = warp_index(); index < outputs.y * outputs.x && query.exists; index += kWarps) {
      const Point at = order.point(index);
      use((start.x + at.x) * diameter + start.y + at.y, at.x, at.y, dot);
    }
    start.x += side;
    if (start.x >= diameter) start = {start.y + side, 0};
  }
}

// The forward pass, where origin(q) is the corner of the window of query q:
//
//   dot[q, row, column]         = sum over c of first[c, q] * second[c, origin(q) + (row, column)]
//   output[i * diameter + j, q] = the bilinear blend of dot[q, j..j + 1, i..i + 1]
//
// A block owns a tile of 32 queries, and lane n of every warp stands for query n. The block
// computes the windows' dot products into shared memory (WindowDots), and then each thread blends
// some outputs of its query. Reading each window on its own would load a key once for every query
// that needs it. Here nearby queries share that load, and no all-pairs volume is stored. plan.h has
// the layout of shared memory.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    lookup_kernel(const DotsJob<T> job, const View<T, 4> output) {
  const Tile tile = Tile::at(job.plan.tiles, blockIdx.x);
  const Query<T> query(job.inputs, tile.image, tile.pixel(lane_index()));
  T* const results = &output(tile.image, 0, query.pixel.y, query.pixel.x);
  for_each_output(job, tile, query, [&](int number, int i, int j, const auto& dot) {
    results[number * output.strides[1]] = narrow<T>(query.lookup.blend(i, j, dot));
  });
}

// Computes the dot products again, as lookup_kernel does, and sums the outputs' gradients times the
// blend's derivatives.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<T>)
    coords_gradient_kernel(const DotsJob<T> job, const LocalGradients<T> gradients) {
  using Real = Compute<T>;
  const Tile tile = Tile::at(job.plan.tiles, blockIdx.x);
  const Query<T> query(job.inputs, tile.image, tile.pixel(lane_index()));
  const Point pixel = query.pixel;
  Real sums[2] = {};
  for_each_output(job, tile, query, [&](int number, int i, int j, const auto& dot) {
    const Real grad = widen(gradients.of_output(tile.image, number, pixel.y, pixel.x));
    sums[0] += grad * query.lookup.slope_x(i, j, dot);
    sums[1] += grad * query.lookup.slope_y(i, j, dot);
  });

  // Reduce over the warps, in the shared memory that held the queries' first step.
  static_assert(kThreads * sizeof(Real) <= DotsPlan<T>::kBytesPerStep);
  extern __shared__ uint4 shared[];
  Real* const partial_sums = reinterpret_cast<Real*>(shared);
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    __syncthreads();
    partial_sums[threadIdx.x] = sums[axis];
    __syncthreads();
    if (warp_index() != 0 || !query.exists) continue;
    Real total = 0;
    for (int thread = lane_index(); thread < kThreads; thread += kWarpSize) {
      total += partial_sums[thread];
    }
    gradients.of_coords.set(total, tile.image, axis, pixel.y, pixel.x);
  }
}

}  // namespace encoding_ops::kernels::correlation
