// Copies maps of any strides into whole pieces, one pixel after another.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/pieces.h"
#include "kernels/core/gpu/strided_pieces.cuh"
#include "kernels/core/gpu/warp.cuh"

namespace encoding_ops::kernels {

// A default-constructed job has nothing to copy.
template <typename T>
struct RepackJob {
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

inline constexpr int kRepackWarps = 8;

// A block turns 32 pixels by 32 pieces. Pixels run on across images, which may be as small as 7x7.
template <typename T>
__global__ void __launch_bounds__(kRepackWarps* kWarpSize)
    repack_kernel(const RepackJob<T> first, const RepackJob<T> second, unsigned first_blocks) {
  constexpr int kPerThread = kWarpSize / kRepackWarps;
  __shared__ uint4 turned[kWarpSize][kWarpSize + 1];
  const auto run = [&](const RepackJob<T>& job, unsigned block) {
    const auto [down, across] = job.blocks_across.divide(block);
    const int64_t first_pixel = int64_t{down} * kWarpSize;
    const int first_piece = across * kWarpSize;
    const int mine = warp_index() * kPerThread;

    if (first_piece + mine < job.pieces) {
      const int64_t pixel = min(first_pixel + lane_index(), job.pixels - 1);
      const int64_t row = pixel / job.by_width;
      const int64_t image = row / job.by_height;
      const int channel = (first_piece + mine) * kPieceChannels<T>;
      const T* const source = &job.from(image, channel, row - image * job.from.sizes[2],
                                        pixel - row * job.from.sizes[3]);
      uint4 pieces[kPerThread];
      read_strided_pieces(pieces, source, job.from.strides[1],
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
[[nodiscard]] RepackJob<T> point_to_copy(const CudaContext& context, View<const T, 4>& map,
                                         int pieces) {
  RepackJob<T> job{map, nullptr, pieces};
  if (job.blocks() == 0) return {};
  job.to = context.scratch<uint4>(job.pixels * pieces);
  map.data = reinterpret_cast<const T*>(job.to);
  std::ranges::copy(detail::dense_strides(map, int64_t{pieces} * kPieceChannels<T>), map.strides);
  return job;
}

// Two jobs share one launch.
template <typename T>
void repack(const CudaContext& context, const RepackJob<T>& first,
            const RepackJob<T>& second = {}) {
  const int64_t blocks = first.blocks() + second.blocks();
  if (blocks == 0) return;
  launch(context, detail::repack_kernel<T>,
         LaunchShape{.blocks = blocks, .threads = detail::kRepackWarps * kWarpSize}, first, second,
         static_cast<unsigned>(first.blocks()));
}

// The map as dense channels-last memory, with zeros up to `pitch` channels. It is copied unless it
// is that already.
template <typename T>
View<const T, 4> densely_packed(const CudaContext& context, View<const T, 4> map, int64_t pitch) {
  const auto strides = detail::dense_strides(map, pitch);
  bool is_dense = map.sizes[1] == pitch && is_aligned(map.data);
  for (int dim = 0; dim < 4; ++dim) {
    is_dense &= map.sizes[dim] == 1 || map.strides[dim] == strides[dim];
  }
  if (!is_dense) {
    repack(context, point_to_copy(context, map, static_cast<int>(pitch / kPieceChannels<T>)));
  }
  std::ranges::copy(strides, map.strides);
  return map;
}

template <typename T>
View<const T, 4> densely_packed(const CudaContext& context, const View<const T, 4>& map) {
  return densely_packed(context, map, round_up(map.sizes[1], kPieceChannels<T>));
}

}  // namespace encoding_ops::kernels
