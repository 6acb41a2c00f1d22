// Packed maps: each pixel's channels are adjacent, and whole 16-byte pieces. They load fastest.
#pragma once

#include <array>

#include "kernels/core/launch.cuh"
#include "kernels/correlation/gpu/stream.cuh"

namespace encoding_ops::kernels::correlation {

template <typename T>
bool is_packed(const FeatureMap<T>& map) {
  const auto is_whole = [](int64_t count) { return count % kPieceChannels<T> == 0; };
  return map.strides[1] == 1 && is_aligned(map.data) && is_whole(map.sizes[1]) &&
         is_whole(map.strides[0]) && is_whole(map.strides[3]);
}

inline constexpr int kPiecesPerThread = 4;
inline constexpr int kPiecesPerBlock = kWarps * kPiecesPerThread;

// Writes pieces `first` and on of up to 32 pixels to rows that are `pieces` long. Each lane makes
// those of one pixel, with make(its kPiecesPerThread pieces, the number of the first).
template <typename Make>
__device__ __forceinline__ void write_rows(uint4* rows, int pixels, int pieces, int first,
                                           const Make& make) {
  __shared__ uint4 turned[kWarpSize][kPiecesPerBlock + 1];
  const int mine = warp_index() * kPiecesPerThread;
  if (lane_index() < pixels && first + mine < pieces) {
    uint4 made[kPiecesPerThread];
    make(made, first + mine);
#pragma unroll
    for (int i = 0; i < kPiecesPerThread; ++i) turned[lane_index()][mine + i] = made[i];
  }
  __syncthreads();
  if (first + lane_index() >= pieces) return;
  for (int pixel = warp_index(); pixel < min(pixels, kWarpSize); pixel += kWarps) {
    rows[int64_t{pixel} * pieces + first + lane_index()] = turned[pixel][lane_index()];
  }
}

template <typename T>
struct PackJob {
  FeatureMap<T> map;
  uint4* packed;
  TileGrid grid;  // runs of 32 pixels down, kPiecesPerBlock pieces across
  int pieces;
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    pack_kernel(const PackJob<T> first, const PackJob<T> second, unsigned first_blocks) {
  const auto run = [](const PackJob<T>& job, unsigned index) {
    const auto place = job.grid.place_of(index);
    const int pixel = place.tile.y * kWarpSize;
    const int pixels = pixels_of(job.map);
    const auto image = Image<T>::of(job.map, place.image);
    write_rows(job.packed + (place.image * pixels + pixel) * job.pieces, pixels - pixel, job.pieces,
               place.tile.x * kPiecesPerBlock, [&](auto& pieces, int piece) {
                 const int channel = piece * kPieceChannels<T>;
                 read_pieces(pieces, image.address(pixel + lane_index(), channel),
                             image.channel_stride, static_cast<int>(job.map.sizes[1]) - channel);
               });
  };
  blockIdx.x < first_blocks ? run(first, blockIdx.x) : run(second, blockIdx.x - first_blocks);
}

// Makes packed copies of the maps that need one, and points them there.
template <typename T>
void pack(const CudaContext& context, FeatureMap<T>& first, FeatureMap<T>& second) {
  int64_t blocks = 0;
  const auto replace = [&](FeatureMap<T>& map) {
    const int64_t pieces = ceil_div(map.sizes[1], kPieceChannels<T>);
    const TileGrid grid(ceil_div(pixels_of(map), kWarpSize), ceil_div(pieces, kPiecesPerBlock));
    PackJob<T> job{map, nullptr, grid, static_cast<int>(pieces)};
    if (is_packed(map)) return job;
    blocks += map.sizes[0] * grid.per_image();
    job.packed = context.scratch<uint4>(map.sizes[0] * pixels_of(map) * pieces);
    const int64_t pitch = pieces * kPieceChannels<T>;
    map.data = reinterpret_cast<const T*>(job.packed);
    std::ranges::copy(std::array{pixels_of(map) * pitch, int64_t{1}, map.sizes[3] * pitch, pitch},
                      map.strides);
    return job;
  };
  const PackJob<T> first_job = replace(first);
  const auto first_blocks = static_cast<unsigned>(blocks);
  const PackJob<T> second_job = replace(second);
  launch(context, pack_kernel<T>, LaunchShape{.blocks = blocks, .threads = kThreads}, first_job,
         second_job, first_blocks);
}

}  // namespace encoding_ops::kernels::correlation
