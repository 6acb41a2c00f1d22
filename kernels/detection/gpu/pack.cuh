// Copies tensors of any strides into whole pieces, one pixel after another.
#pragma once

#include "kernels/detection/gpu/pieces.cuh"

namespace encoding_ops::kernels::detection {

inline constexpr int kPackWarps = 8;

template <typename T>
struct PackJob {
  View<const T, 4> from;
  uint4* to;
  int pieces;
  int64_t pixels = from.sizes[0] * from.sizes[2] * from.sizes[3];
  unsigned blocks_across = static_cast<unsigned>(ceil_div(pieces, kWarpSize));
  Divisor by_height{from.sizes[2]};
  Divisor by_width{from.sizes[3]};
};

// A block turns 32 pixels by 32 pieces. Pixels run on across images, which may be as small as 7x7.
template <typename T>
__global__ void __launch_bounds__(kPackWarps* kWarpSize) pack_kernel(const PackJob<T> job) {
  constexpr int kPerThread = kWarpSize / kPackWarps;
  __shared__ uint4 turned[kWarpSize][kWarpSize + 1];
  const int64_t first_pixel = int64_t{blockIdx.x / job.blocks_across} * kWarpSize;
  const int first_piece = blockIdx.x % job.blocks_across * kWarpSize;

  const int64_t pixel = min(first_pixel + lane_index(), job.pixels - 1);
  const int64_t row = pixel / job.by_width;
  const int64_t image = row / job.by_height;
  const T* const source =
      &job.from(image, 0, row - image * job.from.sizes[2], pixel - row * job.from.sizes[3]);
  const int mine = warp_index() * kPerThread;
  uint4 pieces[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int channel = (first_piece + mine + i) * kPieceChannels<T>;
    pieces[i] = read_strided_piece(source + channel * job.from.strides[1], job.from.strides[1],
                                   static_cast<int>(job.from.sizes[1]) - channel);
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) turned[lane_index()][mine + i] = pieces[i];
  __syncthreads();

  const int piece = first_piece + lane_index();
#pragma unroll
  for (int i = mine; i < mine + kPerThread; ++i) {
    if (piece < job.pieces && first_pixel + i < job.pixels) {
      job.to[(first_pixel + i) * job.pieces + piece] = turned[i][lane_index()];
    }
  }
}

// The tensor as dense channels-last memory, with zeros up to `pitch` channels. It is copied unless
// it is that already.
template <typename T>
View<const T, 4> densely_packed(const CudaContext& context, const View<const T, 4>& tensor,
                                int64_t pitch) {
  View<const T, 4> dense = tensor;
  const auto [images, channels, height, width] = tensor.sizes;
  const int64_t strides[] = {height * width * pitch, 1, width * pitch, pitch};
  bool is_dense = channels == pitch && is_aligned(tensor.data);
  for (int dim = 0; dim < 4; ++dim) {
    is_dense &= tensor.sizes[dim] == 1 || tensor.strides[dim] == strides[dim];
    dense.strides[dim] = strides[dim];
  }
  if (is_dense) return dense;

  const auto pieces = static_cast<int>(pitch / kPieceChannels<T>);
  const PackJob<T> job{tensor, context.scratch<uint4>(images * height * width * pieces), pieces};
  const LaunchShape shape{.blocks = ceil_div(job.pixels, kWarpSize) * job.blocks_across,
                          .threads = kPackWarps * kWarpSize};
  launch(context, pack_kernel<T>, shape, job);
  dense.data = reinterpret_cast<const T*>(job.to);
  return dense;
}

template <typename T>
View<const T, 4> densely_packed(const CudaContext& context, const View<const T, 4>& tensor) {
  return densely_packed(context, tensor, round_up(tensor.sizes[1], kPieceChannels<T>));
}

}  // namespace encoding_ops::kernels::detection
