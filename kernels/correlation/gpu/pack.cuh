// Makes packed copies of feature maps.
#pragma once

#include <array>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/correlation/gpu/image.cuh"

namespace encoding_ops::kernels::correlation {

// A block turns 32 pixels by 32 pieces.
template <typename T>
struct PackJob {
  FeatureMap<T> map;
  int pieces = static_cast<int>(ceil_div(map.sizes[1], kPieceChannels<T>));
  TileGrid grid{std::max<int64_t>(ceil_div(pixels_of(map), kWarpSize), 1),
                std::max<int64_t>(ceil_div(pieces, kWarpSize), 1)};
  uint4* packed = nullptr;

  [[nodiscard]] int64_t blocks() const { return packed ? map.sizes[0] * grid.per_image() : 0; }
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    pack_kernel(const PackJob<T> first, const PackJob<T> second, unsigned first_blocks) {
  constexpr int kPerThread = kWarpSize / kWarps;
  __shared__ uint4 turned[kWarpSize][kWarpSize + 1];
  const auto run = [&](const PackJob<T>& job, unsigned index) {
    const auto place = job.grid.place_of(index);
    const int first_pixel = place.tile.y * kWarpSize;
    const int first_piece = place.tile.x * kWarpSize;
    const int pixels = min(pixels_of(job.map) - first_pixel, kWarpSize);
    const int mine = warp_index() * kPerThread;
    if (lane_index() < pixels && first_piece + mine < job.pieces) {
      uint4 pieces[kPerThread];
      Image<T>::of(job.map, place.image)
          .read(pieces, first_pixel + lane_index(), (first_piece + mine) * kPieceChannels<T>,
                static_cast<int>(job.map.sizes[1]));
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) turned[lane_index()][mine + i] = pieces[i];
    }
    __syncthreads();
    if (first_piece + lane_index() >= job.pieces) return;
    uint4* const rows = job.packed + first_piece + lane_index();
    for (int pixel = warp_index(); pixel < pixels; pixel += kWarps) {
      rows[(place.image * pixels_of(job.map) + first_pixel + pixel) * job.pieces] =
          turned[pixel][lane_index()];
    }
  };
  blockIdx.x < first_blocks ? run(first, blockIdx.x) : run(second, blockIdx.x - first_blocks);
}

// Points the maps that are not packed to copies that are. The copies' last piece is padded with
// zeros. Either map may be null.
template <typename T>
void pack(const CudaContext& context, FeatureMap<T>* first, FeatureMap<T>* second = nullptr) {
  const auto replace = [&](FeatureMap<T>* map) {
    PackJob<T> job{map != nullptr ? *map : FeatureMap<T>{}};
    const int64_t per_image = int64_t{pixels_of(job.map)} * job.pieces;
    if (per_image == 0 || is_packed(*map)) return job;
    job.packed = context.scratch<uint4>(map->sizes[0] * per_image);
    const int64_t pitch = job.pieces * kPieceChannels<T>;
    map->data = reinterpret_cast<const T*>(job.packed);
    std::ranges::copy(std::array{pixels_of(*map) * pitch, int64_t{1}, map->sizes[3] * pitch, pitch},
                      map->strides);
    return job;
  };
  const PackJob<T> jobs[] = {replace(first), replace(second)};
  const int64_t blocks = jobs[0].blocks() + jobs[1].blocks();
  if (blocks == 0) return;
  launch(context, pack_kernel<T>, LaunchShape{.blocks = blocks, .threads = kThreads}, jobs[0],
         jobs[1], static_cast<unsigned>(jobs[0].blocks()));
}

}  // namespace encoding_ops::kernels::correlation
