// Orders each image's boxes by descending score, and equal ones by index.
#pragma once

#include <cub/device/device_merge_sort.cuh>

#include "kernels/core/gpu/launch.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/core/integer.h"
#include "kernels/detection/nms.h"

namespace encoding_ops::kernels::detection {

inline constexpr int kRankThreads = 256;

// A box's rank is the number of boxes before it. That is quadratic, but it is one launch that fills
// the GPU, where a sort is a series of small ones. A block ranks 32 boxes, one in each lane.
template <typename Score>
__global__ void __launch_bounds__(kRankThreads)
    count_ranks_kernel(const View<const Score, 2> scores, unsigned blocks_per_image,
                       int64_t* order) {
  using Key = decltype(rank_key(Score{}));
  constexpr int kPerThread = 8;
  constexpr int kTile = kPerThread * kRankThreads;
  __shared__ alignas(16) Key keys[kTile];
  __shared__ int ranks[kWarpSize];

  const auto count = static_cast<int>(scores.sizes[1]);
  const int image = blockIdx.x / blocks_per_image;
  const int first = blockIdx.x % blocks_per_image * kWarpSize;
  const int index = first + lane_index();
  const Key mine = rank_key(scores(image, min(index, count - 1)));
  if (warp_index() == 0) {
    int earlier_ties = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      earlier_ties += __shfl_sync(kAllLanes, mine, lane) == mine && lane < lane_index();
    }
    ranks[lane_index()] = earlier_ties;
  }

  int rank = 0;
  for (int tile = 0; tile < count; tile += kTile) {
    Score others[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      others[i] = scores(image, min(tile + i * kRankThreads + int(threadIdx.x), count - 1));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int place = i * kRankThreads + threadIdx.x;
      keys[place] = tile + place < count ? rank_key(others[i]) : ~Key{0};
    }
    __syncthreads();
    const int end = min(kTile, count - tile);
    for (int group = warp_index() * kWarpSize; group < end; group += kRankThreads) {
      const Key bound = mine + (tile + group < first);  // in an earlier group, a tie comes before
#pragma unroll
      for (int i = 0; i < kWarpSize; ++i) rank += keys[group + i] < bound;
    }
  }
  atomicAdd(&ranks[lane_index()], rank);
  __syncthreads();
  if (warp_index() == 0 && index < count)
    order[int64_t{image} * count + ranks[lane_index()]] = index;
}

struct alignas(16) RankItem {
  uint64_t key;
  int image;
  int index;
};

struct ByImageAndKey {
  __device__ bool operator()(const RankItem& a, const RankItem& b) const {
    return a.image != b.image ? a.image < b.image : a.key < b.key;
  }
};

__global__ void list_items_kernel(const EitherWidth<float, double, 2> scores, unsigned count,
                                  unsigned total, RankItem* items) {
  const unsigned item = blockIdx.x * blockDim.x + threadIdx.x;
  if (item >= total) return;
  const int image = item / count;
  const int index = item % count;
  items[item] = {rank_key(scores(image, index)), image, index};
}

__global__ void list_order_kernel(const RankItem* items, unsigned total, int64_t* order) {
  const unsigned item = blockIdx.x * blockDim.x + threadIdx.x;
  if (item < total) order[item] = items[item].index;
}

inline void rank(const CudaContext& context, const EitherWidth<float, double, 2>& scores,
                 int images, int count, int64_t* order) {
  constexpr int64_t kMostComparisons = 1 << 29;
  const int total = images * count;
  if (int64_t{total} * count <= kMostComparisons) {
    const int64_t per_image = ceil_div(count, kWarpSize);
    const LaunchShape shape{.blocks = images * per_image, .threads = kRankThreads};
    if (scores.narrow) {
      launch(context, count_ranks_kernel<float>, shape, scores.narrow, per_image, order);
    } else {
      launch(context, count_ranks_kernel<double>, shape, scores.wide, per_image, order);
    }
    return;
  }

  auto* const items = context.scratch<RankItem>(total);
  const LaunchShape shape{.blocks = ceil_div(total, kRankThreads), .threads = kRankThreads};
  launch(context, list_items_kernel, shape, scores, count, total, items);
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    check_cuda(context,
               cub::DeviceMergeSort::StableSortKeys(scratch, bytes, items, total, ByImageAndKey{},
                                                    context.stream),
               "sort the scores");
  };
  sort(nullptr);  // only sets `bytes`
  sort(context.allocate(bytes));
  launch(context, list_order_kernel, shape, items, total, order);
}

}  // namespace encoding_ops::kernels::detection
