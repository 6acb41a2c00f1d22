// A thread's role in its block, and its warp's keys. tiling.h explains the terms.
#pragma once

#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/correlation/gpu/volume/tiling.h"

namespace encoding_ops::kernels::correlation {

struct BlockContext {
  const BlockPlan& plan;
  SharedAddress shared;

  __device__ static BlockContext of(const BlockPlan& plan) {
    extern __shared__ uint4 shared[];
    return {plan, shared_address(shared)};
  }

  [[nodiscard]] __device__ const Tiling& tiling() const { return plan.tiling; }
  [[nodiscard]] __device__ int subtile() const { return warp_index() & (tiling().subtiles() - 1); }
  [[nodiscard]] __device__ int split() const { return warp_index() >> tiling().log2_subtiles(); }

  // A lane holds the accumulators of two MMA rows: one in each half of the subtile.
  [[nodiscard]] __device__ static int mma_row(int half) { return lane_index() / 4 + 8 * half; }
  [[nodiscard]] __device__ int pixel_of(int mma_row) const {
    return tiling().pixel_at(tiling().place_of(subtile(), mma_row));
  }

  // For coalesced accesses to NCHW tensors, adjacent threads own adjacent pixels of the tile. The
  // threads that own the same pixel divide its entries or channels by rank.
  [[nodiscard]] __device__ int own_pixel() const { return threadIdx.x & (tiling().pixels() - 1); }
  [[nodiscard]] __device__ int rank_in_pixel() const {
    return threadIdx.x >> tiling().log2_pixels();
  }
  [[nodiscard]] __device__ int threads_per_pixel() const {
    return kThreads >> tiling().log2_pixels();
  }

  // Where shared memory holds y * width + x of the pixel that an smem row is loaded from.
  [[nodiscard]] __device__ SharedAddress pixel_index_address(int smem_row) const {
    return shared + SharedLayout::kPixelIndices + smem_row * sizeof(int);
  }
  [[nodiscard]] __device__ SharedAddress partials() const { return shared + plan.shared.partials; }
};

// This warp's split of the key list, kept in shared memory as each key's smem row. A fragment has
// eight keys, and a lane holds the matrix elements of two adjacent ones.
class WarpKeys {
 public:
  static constexpr int kFragments = kKeysPerWarp / kFragmentPixels;

  // `length` is that of the whole key list. The split's own length is in whole chunks.
  __device__ WarpKeys(const BlockContext& block, int length)
      : smem_rows_(block.shared + warp_index() * kKeysPerWarp * sizeof(int)),
        split_(block.split()),
        log2_splits_(block.tiling().log2_splits()) {
#pragma unroll
    for (int index = 0; index < kKeysPerWarp; index += kChunkKeys) {
      if (position_of(index) < length) length_ += kChunkKeys;
    }
  }

  [[nodiscard]] __device__ int length() const { return length_; }

  // From an index in this split to a position in the whole key list.
  [[nodiscard]] __device__ int position_of(int index) const {
    return ((index / kChunkKeys << log2_splits_) + split_) * kChunkKeys + index % kChunkKeys;
  }
  [[nodiscard]] __device__ int lane_position(int fragment) const {
    return position_of(kFragmentPixels * fragment) + lane_index() % 4 * 2;
  }

  __device__ void set(int index, int smem_row) const {
    store_shared(smem_rows_ + index * sizeof(int), smem_row);
  }

  [[nodiscard]] __device__ int smem_row(int index) const {
    return load_shared<int>(smem_rows_ + index * sizeof(int));
  }
  [[nodiscard]] __device__ int2 lane_smem_rows(int fragment) const {
    return load_shared<int2>(smem_rows_ +
                             (kFragmentPixels * fragment + lane_index() % 4 * 2) * sizeof(int));
  }

  // Calls visit(fragment) for every kStride-th fragment. The loop is unrolled, so that `fragment`
  // can index an array in registers.
  template <int kStride = 1, typename Visit>
  __device__ __forceinline__ void for_each_fragment(const Visit& visit) const {
#pragma unroll
    for (int index = 0; index < kKeysPerWarp; index += kChunkKeys) {
      if (index >= length_) break;
#pragma unroll
      for (int fragment = 0; fragment < kChunkKeys / kFragmentPixels; fragment += kStride)
        visit(index / kFragmentPixels + fragment);
    }
  }

 private:
  SharedAddress smem_rows_;
  int split_;
  int log2_splits_;
  int length_ = 0;
};

}  // namespace encoding_ops::kernels::correlation
