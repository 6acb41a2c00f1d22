// Copies maps of any strides into whole pieces, one pixel after another.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/strided_vectors.cuh"
#include "kernels/core/gpu/vectors.h"
#include "kernels/core/gpu/warp.cuh"

namespace encoding_ops::kernels {

// A default-constructed job has nothing to copy.
template <typename T>
struct TransposeJob {
  View<const T, 4> from;
  uint4* to = nullptr;
  int pieces = 0;
  int64_t pixels = from.sizes[0] * from.sizes[2] * from.sizes[3];
  IntDivisor blocks_across{std::max<int64_t>(ceil_div(pieces, kWarpSize), 1)};
  Divisor by_height{std::max<int64_t>(from.sizes[2], 1)};
  Divisor by_width{std::max<int64_t>(from.sizes[3], 1)};

  [[nodiscard]] int64_t blocks() const {
    return ceil_div(pixels, kWarpSize) * ceil_div(pieces, kWarpSize);
  }
};

namespace detail {

inline constexpr int kTransposeWarps = 8;

// A block turns 32 pixels by 32 pieces. Pixels run on across images, which may be as small as 7x7.
template <typename T>
__global__ void __launch_bounds__(kTransposeWarps* kWarpSize)
    transpose_kernel(const TransposeJob<T> first, const TransposeJob<T> second,
                     unsigned first_blocks) {
  constexpr int kPerThread = kWarpSize / kTransposeWarps;
  __shared__ uint4 turned[kWarpSize][kWarpSize + 1];
  const auto run = [&](const TransposeJob<T>& job, unsigned block) {
    const auto [down, across] = job.blocks_across.divide(block);
    const int64_t first_pixel = int64_t{down} * kWarpSize;
    const int first_piece = across * kWarpSize;
    const int mine = warp_index() * kPerThread;

    if (first_piece + mine < job.pieces) {
      const int64_t pixel = min(first_pixel + lane_index(), job.pixels - 1);
      const int64_t row = pixel / job.by_width;
      const int64_t image = row / job.by_height;
      const int channel = (first_piece + mine) * kVectorChannels<T>;
      const T* const source = &job.from(image, channel, row - image * job.from.sizes[2],
                                        pixel - row * job.from.sizes[3]);
      uint4 pieces[kPerThread];
      load_strided_vectors(pieces, source, job.from.strides[1],
                           static_cast<int>(job.from.sizes[1]) - channel);
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) turned[lane_index()][mine + i] = pieces[i];
    }
    __syncthreads();

    const int piece = first_piece + lane_index();
#pragma unroll
    for (int i = mine; i < mine + kPerThread; ++i) {
      if (piece < job.pieces && first_pixel + i < job.pixels) {
        job.to[(first_pixel + i) * job.pieces + piece] = turned[i][lane_index()];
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

// Points `map` to dense channels-last memory with `pieces` for each pixel, and returns the job that
// fills it. Channels that the map does not have become zeros.
template <typename T>
[[nodiscard]] TransposeJob<T> redirect_to_nhwc(const CudaContext& context, View<const T, 4>& map,
                                               int pieces) {
  TransposeJob<T> job{map, nullptr, pieces};
  if (job.blocks() == 0) return {};
  job.to = context.scratch<uint4>(job.pixels * pieces);
  map.data = reinterpret_cast<const T*>(job.to);
  std::ranges::copy(detail::dense_strides(map, int64_t{pieces} * kVectorChannels<T>), map.strides);
  return job;
}

// Two jobs share one launch.
template <typename T>
void transpose_to_nhwc(const CudaContext& context, const TransposeJob<T>& first,
                       const TransposeJob<T>& second = {}) {
  const int64_t blocks = first.blocks() + second.blocks();
  if (blocks == 0) return;
  launch(context, detail::transpose_kernel<T>,
         LaunchShape{.blocks = blocks, .threads = detail::kTransposeWarps * kWarpSize}, first,
         second, static_cast<unsigned>(first.blocks()));
}

// The map as dense channels-last memory, with zeros up to `pitch` channels. It is copied unless it
// is that already.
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
