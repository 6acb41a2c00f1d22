// Merges totals (totals.h) down the columns of a block. CUB's block reduction has one column.
#pragma once

#include <cstring>

#include "kernels/core/gpu_limits.h"

namespace encoding_ops::kernels::syncbn {

template <typename Total>
__device__ __forceinline__ Total shuffle_down(Total total, int distance) {
  int words[sizeof(Total) / sizeof(int)];
  memcpy(words, &total, sizeof(total));
#pragma unroll
  for (int& word : words) word = __shfl_down_sync(0xffffffffU, word, distance);
  memcpy(&total, words, sizeof(total));
  return total;
}

// Threads form rows of `width`, a power of two, and each holds kCount columns. Thread
// c < width * kCount gets the total of column c. `shared` has room for one row per warp.
// The order of merging is fixed, so all blocks that start from the same totals get the same bits.
template <typename Total, int kCount>
__device__ __forceinline__ Total merge_columns(Total (&mine)[kCount], int width, Total* shared) {
  for (int distance = kWarpSize / 2; distance >= width; distance /= 2) {
#pragma unroll
    for (Total& total : mine) total = merge(total, shuffle_down(total, distance));
  }
  const int log2_span = 31 - __clz(max(width, kWarpSize));
  const int row = threadIdx.x >> log2_span;
  const int place = threadIdx.x - (row << log2_span);
  const int columns = width * kCount;

  __syncthreads();  // an earlier merge may still be reading
  if (place < width) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) shared[row * columns + place * kCount + i] = mine[i];
  }
  __syncthreads();

  if (threadIdx.x >= columns) return {};
  const int rows = blockDim.x >> log2_span;
  Total result = shared[threadIdx.x];
#pragma unroll 4
  for (int i = 1; i < rows; ++i) result = merge(result, shared[i * columns + threadIdx.x]);
  return result;
}

}  // namespace encoding_ops::kernels::syncbn
