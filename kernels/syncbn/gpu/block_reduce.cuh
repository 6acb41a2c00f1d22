// Merges totals (totals.h) across a block, for several channels at once, which CUB cannot do. The
// order is fixed, so all blocks that start from the same partials get the same bits.
#pragma once

#include <cstring>

#include "kernels/core/gpu/warp.cuh"

namespace encoding_ops::kernels::syncbn {

// Merges `total` with that of the lane `distance` above. The whole warp must call it.
template <typename Total>
__device__ __forceinline__ Total merge_shuffled_down(const Total& total, int distance) {
  int words[sizeof(Total) / sizeof(int)];
  memcpy(words, &total, sizeof(total));
#pragma unroll
  for (int& word : words) word = __shfl_down_sync(kAllLanes, word, distance);
  Total above;
  memcpy(&above, words, sizeof(above));
  return merge(total, above);
}

// Assigns a sub-warp to each channel of a slice. Its first lane is the channel's *leader*, which
// gets the result. Threads whose channel() is not below channels() have no channel.
class ChannelReducer {
 public:
  // `channels` is a power of two, at most blockDim.x.
  __device__ explicit ChannelReducer(int channels) : channels_(channels) {
    log2_subwarp_size_ = min(__clz(channels) - __clz(blockDim.x), 5);
  }

  [[nodiscard]] __device__ int channels() const { return channels_; }
  [[nodiscard]] __device__ int channel() const { return threadIdx.x >> log2_subwarp_size_; }
  [[nodiscard]] __device__ bool is_leader() const {
    return subwarp_lane() == 0 && channel() < channels_;
  }

  // Gives each leader the total of its sub-warp's column of a table. The lanes take rows in turn,
  // with kBatch loads in flight, and then merge by shuffles.
  template <int kBatch, typename Total, typename Pitch>
  __device__ __forceinline__ Total merge_rows(const Total* column, Pitch pitch, int rows) const {
    Total total{};
    if (channel() >= channels_) return total;  // whole warps leave, so shuffles are safe
    const int subwarp_size = 1 << log2_subwarp_size_;
#pragma unroll 1
    for (int first = subwarp_lane(); first < rows; first += kBatch * subwarp_size) {
      Total batch[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * subwarp_size;
        if (row < rows) batch[i] = column[row * pitch];
      }
#pragma unroll
      for (const Total& partial : batch) total = merge(total, partial);
    }
#pragma unroll 1
    for (int distance = 1; distance < min(subwarp_size, rows); distance *= 2) {
      total = merge_shuffled_down(total, distance);
    }
    return total;
  }

  // Gives each leader its channel's total over the block: first by shuffles within each warp, then
  // through `shared`, which is (warps, channels). Thread t holds the kCount channels that start at
  // t * kCount, modulo channels().
  template <typename Total, int kCount>
  __device__ __forceinline__ Total merge_block(Total (&thread_totals)[kCount],
                                               Total* shared) const {
    const int width = channels_ / kCount;
#pragma unroll 1
    for (int distance = kWarpSize / 2; distance >= width; distance /= 2) {
#pragma unroll
      for (Total& total : thread_totals) total = merge_shuffled_down(total, distance);
    }
    const int lane = lane_index();
    __syncthreads();  // an earlier merge may still be reading
    if (lane < width) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        shared[warp_index() * channels_ + lane * kCount + i] = thread_totals[i];
      }
    }
    __syncthreads();
    return merge_rows<1>(shared + channel(), channels_, blockDim.x / kWarpSize);
  }

 private:
  __device__ int subwarp_lane() const { return threadIdx.x & ((1 << log2_subwarp_size_) - 1); }

  int channels_;
  int log2_subwarp_size_;
};

}  // namespace encoding_ops::kernels::syncbn
