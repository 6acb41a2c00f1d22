// Transposes maps of any strides into dense NHWC, padded to whole 16-byte vectors, so that a kernel
// can read them with vectorized loads.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/strided_vectors.cuh"
#include "kernels/core/gpu/vectors.h"
#include "kernels/core/gpu/warp.cuh"

namespace encoding_ops::kernels {

// One map to transpose. A default-constructed job has nothing to copy.
template <typename T>
struct TransposeJob {
  View<const T, 4> from;
  uint4* to = nullptr;
  int vectors = 0;  // per pixel of `to`
  int64_t pixels = from.sizes[0] * from.sizes[2] * from.sizes[3];
  IntDivisor blocks_across{std::max<int64_t>(ceil_div(vectors, kWarpSize), 1)};
  Divisor by_height{std::max<int64_t>(from.sizes[2], 1)};
  Divisor by_width{std::max<int64_t>(from.sizes[3], 1)};

  [[nodiscard]] int64_t blocks() const {
    return ceil_div(pixels, kWarpSize) * ceil_div(vectors, kWarpSize);
  }
};

namespace detail {

inline constexpr int kTransposeWarps = 8;

// A block transposes a tile of 32 pixels by 32 vectors through shared memory, so that for NCHW
// input both its reads and its writes are coalesced:
//
//   read    a lane per pixel, 4 vectors per warp
//   write   a lane per vector, 4 pixels per warp
//
// Pixels are numbered across the whole batch, so that images as small as 7x7 still fill the tiles.
// The first `first_blocks` blocks do the first job, and the others the second.
template <typename T>
__global__ void __launch_bounds__(kTransposeWarps* kWarpSize)
    transpose_kernel(const TransposeJob<T> first, const TransposeJob<T> second,
                     unsigned first_blocks) {
  constexpr int kPerThread = kWarpSize / kTransposeWarps;
  // (pixel, vector), padded against bank conflicts.
  __shared__ uint4 tile[kWarpSize][kWarpSize + 1];
  const auto run = [&](const TransposeJob<T>& job, unsigned block) {
    const auto [down, across] = job.blocks_across.divide(block);
    const int64_t first_pixel = int64_t{down} * kWarpSize;
    const int first_vector = across * kWarpSize;
    const int warp_offset = warp_index() * kPerThread;

    if (first_vector + warp_offset < job.vectors) {
      const int64_t pixel = min(first_pixel + lane_index(), job.pixels - 1);
      const int64_t row = pixel / job.by_width;
      const int64_t image = row / job.by_height;
      const int channel = (first_vector + warp_offset) * kVectorChannels<T>;
      const T* const source = &job.from(image, channel, row - image * job.from.sizes[2],
                                        pixel - row * job.from.sizes[3]);
      uint4 loaded[kPerThread];
      load_strided_vectors(loaded, source, job.from.strides[1],
                           static_cast<int>(job.from.sizes[1]) - channel);
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) tile[lane_index()][warp_offset + i] = loaded[i];
    }
    __syncthreads();

    const int vector = first_vector + lane_index();
#pragma unroll
    for (int i = warp_offset; i < warp_offset + kPerThread; ++i) {
      if (vector < job.vectors && first_pixel + i < job.pixels) {
        job.to[(first_pixel + i) * job.vectors + vector] = tile[i][lane_index()];
      }
    }
  };
  blockIdx.x < first_blocks ? run(first, blockIdx.x) : run(second, blockIdx.x - first_blocks);
}

template <typename T>
std::array<int64_t, 4> dense_strides(const View<T, 4>& map, int64_t pitch) {
  return {map.sizes[2] * map.sizes[3] * pitch, 1, map.sizes[3] * pitch, pitch};
}

}  // namespace detail

// Points `map` at dense NHWC scratch memory with `vectors` per pixel, and returns the job that
// fills it. The padding channels become zeros.
template <typename T>
[[nodiscard]] TransposeJob<T> redirect_to_nhwc(const CudaContext& context, View<const T, 4>& map,
                                               int vectors) {
  TransposeJob<T> job{map, nullptr, vectors};
  if (job.blocks() == 0) return {};
  job.to = context.scratch<uint4>(job.pixels * vectors);
  map.data = reinterpret_cast<const T*>(job.to);
  std::ranges::copy(detail::dense_strides(map, int64_t{vectors} * kVectorChannels<T>), map.strides);
  return job;
}

// Runs one or two jobs in a single launch.
template <typename T>
void transpose_to_nhwc(const CudaContext& context, const TransposeJob<T>& first,
                       const TransposeJob<T>& second = {}) {
  const int64_t blocks = first.blocks() + second.blocks();
  if (blocks == 0) return;
  launch(context, detail::transpose_kernel<T>,
         LaunchShape{.blocks = blocks, .threads = detail::kTransposeWarps * kWarpSize}, first,
         second, static_cast<unsigned>(first.blocks()));
}

// Returns the map as dense NHWC, padded with zeros to `pitch` channels. It is copied only if it is
// not in that form already.
template <typename T>
View<const T, 4> dense_nhwc(const CudaContext& context, View<const T, 4> map, int64_t pitch) {
  const auto strides = detail::dense_strides(map, pitch);
  bool is_dense = map.sizes[1] == pitch && is_aligned(map.data);
  for (int dim = 0; dim < 4; ++dim) {
    is_dense &= map.sizes[dim] == 1 || map.strides[dim] == strides[dim];
  }
  if (!is_dense) {
    transpose_to_nhwc(context,
                      redirect_to_nhwc(context, map, static_cast<int>(pitch / kVectorChannels<T>)));
  }
  std::ranges::copy(strides, map.strides);
  return map;
}

template <typename T>
View<const T, 4> dense_nhwc(const CudaContext& context, const View<const T, 4>& map) {
  return dense_nhwc(context, map, round_up(map.sizes[1], kVectorChannels<T>));
}

}  // namespace encoding_ops::kernels
