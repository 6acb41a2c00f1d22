// Sorts each image's boxes by descending score, and equal scores by index. Small inputs take a rank
// sort, and large ones CUB's merge sort.
#pragma once

#include <cub/device/device_merge_sort.cuh>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/core/integer.h"
#include "kernels/detection/nms.h"

namespace encoding_ops::kernels::detection {

inline constexpr int kSortThreads = 256;

// Rank sort: a box's rank is the number of boxes that come before it. That is quadratic, but it is
// one launch that fills the GPU, where a merge sort is a series of small ones.
//
// A block ranks 32 boxes, and every warp holds all of them, one in each lane. The image's keys pass
// through shared memory a tile at a time. The warps split each tile, and add up their counts in
// shared memory at the end.
template <typename Score>
__global__ void __launch_bounds__(kSortThreads)
    rank_sort_kernel(const View<const Score, 2> scores, unsigned blocks_per_image, int64_t* order) {
  using Key = decltype(sort_key(Score{}));
  constexpr int kPerThread = 8;
  constexpr int kTile = kPerThread * kSortThreads;
  __shared__ alignas(16) Key keys[kTile];
  __shared__ int ranks[kWarpSize];

  const auto count = static_cast<int>(scores.sizes[1]);
  const int image = blockIdx.x / blocks_per_image;
  const int first = blockIdx.x % blocks_per_image * kWarpSize;
  const int index = first + lane_index();
  const Key key = sort_key(scores(image, min(index, count - 1)));
  if (warp_index() == 0) {
    // Ties among the block's own boxes. The main loop counts those with earlier groups of 32.
    int earlier_ties = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      earlier_ties += __shfl_sync(kAllLanes, key, lane) == key && lane < lane_index();
    }
    ranks[lane_index()] = earlier_ties;
  }

  int rank = 0;
  for (int tile = 0; tile < count; tile += kTile) {
    Score others[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      others[i] = scores(image, min(tile + i * kSortThreads + int(threadIdx.x), count - 1));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int position = i * kSortThreads + threadIdx.x;
      keys[position] = tile + position < count ? sort_key(others[i]) : ~Key{0};
    }
    __syncthreads();
    const int end = min(kTile, count - tile);
    for (int group = warp_index() * kWarpSize; group < end; group += kSortThreads) {
      const Key bound = key + (tile + group < first);  // an equal key of an earlier group counts
#pragma unroll
      for (int i = 0; i < kWarpSize; ++i) rank += keys[group + i] < bound;
    }
  }
  atomicAdd(&ranks[lane_index()], rank);
  __syncthreads();
  if (warp_index() == 0 && index < count)
    order[int64_t{image} * count + ranks[lane_index()]] = index;
}

struct alignas(16) SortItem {
  uint64_t key;
  int image;
  int index;
};

struct ByImageAndKey {
  __device__ bool operator()(const SortItem& a, const SortItem& b) const {
    return a.image != b.image ? a.image < b.image : a.key < b.key;
  }
};

__global__ void make_items_kernel(const EitherWidth<float, double, 2> scores, unsigned count,
                                  unsigned total, SortItem* items) {
  const unsigned item = blockIdx.x * blockDim.x + threadIdx.x;
  if (item >= total) return;
  const int image = item / count;
  const int index = item % count;
  items[item] = {sort_key(scores(image, index)), image, index};
}

__global__ void extract_order_kernel(const SortItem* items, unsigned total, int64_t* order) {
  const unsigned item = blockIdx.x * blockDim.x + threadIdx.x;
  if (item < total) order[item] = items[item].index;
}

inline void sort_by_score(const CudaContext& context, const EitherWidth<float, double, 2>& scores,
                          int images, int count, int64_t* order) {
  constexpr int64_t kMaxComparisons = 1 << 29;
  const int total = images * count;
  if (int64_t{total} * count <= kMaxComparisons) {
    const int64_t per_image = ceil_div(count, kWarpSize);
    const LaunchShape shape{.blocks = images * per_image, .threads = kSortThreads};
    if (scores.narrow) {
      launch(context, rank_sort_kernel<float>, shape, scores.narrow, per_image, order);
    } else {
      launch(context, rank_sort_kernel<double>, shape, scores.wide, per_image, order);
    }
    return;
  }

  auto* const items = context.scratch<SortItem>(total);
  const LaunchShape shape{.blocks = ceil_div(total, kSortThreads), .threads = kSortThreads};
  launch(context, make_items_kernel, shape, scores, count, total, items);
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    check_cuda(context,
               cub::DeviceMergeSort::StableSortKeys(scratch, bytes, items, total, ByImageAndKey{},
                                                    context.stream),
               "sort the scores");
  };
  sort(nullptr);  // only sets `bytes`
  sort(context.allocate(bytes));
  launch(context, extract_order_kernel, shape, items, total, order);
}

}  // namespace encoding_ops::kernels::detection
