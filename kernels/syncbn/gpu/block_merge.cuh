// Merges totals (totals.h) across a block, for several channels at once, which CUB cannot do.
// The order is fixed, so all blocks that start from the same totals get the same bits.
#pragma once

#include <cstring>

#include "kernels/core/gpu/warp.cuh"

namespace encoding_ops::kernels::syncbn {

template <typename Total>
__device__ __forceinline__ Total merge_with_lane_above(const Total& total, int distance) {
  int words[sizeof(Total) / sizeof(int)];
  memcpy(words, &total, sizeof(total));
#pragma unroll
  for (int& word : words) word = __shfl_down_sync(0xffffffffU, word, distance);
  Total above;
  memcpy(&above, words, sizeof(above));
  return merge(total, above);
}

// Gives each of a unit's channels a few adjacent lanes. The first of them *owns* the channel.
class ChannelCrew {
 public:
  // `channels` is a power of two, at most blockDim.x.
  __device__ explicit ChannelCrew(int channels) : channels_(channels) {
    log2_size_ = min(__clz(channels) - __clz(blockDim.x), 5);
  }

  [[nodiscard]] __device__ int channels() const { return channels_; }
  [[nodiscard]] __device__ int channel() const { return threadIdx.x >> log2_size_; }
  [[nodiscard]] __device__ bool owns() const { return rank() == 0 && channel() < channels_; }

  // The owner gets the total of its column of a (rows, channels) table. kBatch loads are in flight.
  template <int kBatch, typename Total>
  __device__ __forceinline__ Total merge_rows(const Total* table, int rows) const {
    Total total{};
    if (channel() >= channels_) return total;  // whole warps
    const int size = 1 << log2_size_;
#pragma unroll 1
    for (int first = rank(); first < rows; first += kBatch * size) {
      Total batch[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * size;
        if (row < rows) batch[i] = table[row * channels_ + channel()];
      }
#pragma unroll
      for (const Total& part : batch) total = merge(total, part);
    }
#pragma unroll 1
    for (int distance = 1; distance < min(size, rows); distance *= 2) {
      total = merge_with_lane_above(total, distance);
    }
    return total;
  }

  // Thread t brings the kCount channels from (t % width) * kCount on, and owners get the totals.
  // `shared` has room for a row of channels per warp.
  template <typename Total, int kCount>
  __device__ __forceinline__ Total merge_block(Total (&mine)[kCount], Total* shared) const {
    const int width = channels_ / kCount;
#pragma unroll 1
    for (int distance = kWarpSize / 2; distance >= width; distance /= 2) {
#pragma unroll
      for (Total& total : mine) total = merge_with_lane_above(total, distance);
    }
    const int lane = lane_index();
    __syncthreads();  // an earlier merge may still be reading
    if (lane < width) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        shared[warp_index() * channels_ + lane * kCount + i] = mine[i];
      }
    }
    __syncthreads();
    return merge_rows<1>(shared, blockDim.x / kWarpSize);
  }

 private:
  __device__ int rank() const { return threadIdx.x & ((1 << log2_size_) - 1); }

  int channels_;
  int log2_size_;
};

}  // namespace encoding_ops::kernels::syncbn
