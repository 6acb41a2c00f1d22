// Reduces the partial sums of the fused kernel's blocks to the results, in a fixed order. A partial
// (plan.h) holds vectors of four sums in the order of WarpSlice's registers, so that accesses to it
// are coalesced. Only write_pooled() converts to the (K, D) layout.
//
// A second kernel adds up the partials. A grid barrier would save its launch, but the blocks would
// all have to be resident, and so wait for any kernel of another stream, such as NCCL's, to end.
#pragma once

#include "kernels/core/gpu/launch.cuh"
#include "kernels/encoding/gpu/fused/warp_slice.cuh"

namespace encoding_ops::kernels::encoding {

struct FusedScratch {
  float4* partials;
  float* totals;    // each block's grad_scale, or its assignment totals of each image
  int* semaphores;  // for each block group and warp, how many blocks have had their turn
  void* stash;
};

__device__ __forceinline__ float4 operator+(const float4& a, const float4& b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Writes one vector of sums to the image's E with kPerImage, and otherwise, negated, to dc.
template <bool kPerImage, typename T>
__device__ __forceinline__ void write_pooled(const Params<T>& p, int image, int vector,
                                             const float4& sums) {
  const int lane = vector % kWarpSize;
  const int first_d = vector / (4 * kWarpSize) * Fragment::kSide + lane / 4;
  const int first_k = vector / kWarpSize % 4 * 8 + lane % 4 * 2;
  const auto features = static_cast<int>(p.sizes.features);
  const auto write = [&]<typename Stored>(Stored* matrix) {
    const float values[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int d = first_d + Fragment::row_step(j);
      const int k = first_k + Fragment::column_step(j);
      if (d < features && k < static_cast<int>(p.sizes.codewords)) {
        matrix[k * features + d] = narrow<Stored>(kPerImage ? values[j] : -values[j]);
      }
    }
  };
  kPerImage ? p.encoded.with_pointer(write, image, 0, 0)
            : p.grad_codewords.with_pointer(write, 0, 0);
}

// For an image that lies within one block, and so needs no reduction. Each thread reads back only
// what it stored itself, so no barrier is needed.
template <typename Traits>
__device__ __forceinline__ void write_unsplit_image(const Params<typename Traits::Element>& p,
                                                    const FusedPlan& plan, int image,
                                                    const float4* partial) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int first = 0; first < WarpSlice<Traits>::kVectors; first += kBatch) {
    if (WarpSlice<Traits>::vector_index(first) >= plan.vectors_per_partial) break;
    float4 sums[kBatch];
#pragma unroll
    for (int n = 0; n < kBatch; ++n) sums[n] = partial[WarpSlice<Traits>::vector_index(first + n)];
#pragma unroll
    for (int n = 0; n < kBatch; ++n)
      write_pooled<true>(p, image, WarpSlice<Traits>::vector_index(first + n), sums[n]);
  }
}

// The blocks of a group take turns to add into one partial, as in serial split-K. A warp waits only
// for the same warp of the block before it, which was scheduled first.
template <typename Traits>
__device__ __forceinline__ void accumulate_in_block_group(const WarpSlice<Traits>& slice,
                                                          const FusedPlan& plan,
                                                          const FusedScratch& scratch) {
  const int group_size = Traits::kTask == Task::kEncodeBackward ? plan.blocks_per_group : 1;
  const int group = blockIdx.x / group_size;
  const int turn = blockIdx.x % group_size;
  float4* const partial = scratch.partials + group * plan.vectors_per_partial;
  int* const semaphore = scratch.semaphores + group * kFusedWarps + warp_index();
  if (group_size > 1) wait_for_previous_kernel();  // which clears the semaphores

  float4 earlier[WarpSlice<Traits>::kVectors] = {};
  if (turn > 0) {
    int done = 0;
    do {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(done) : "l"(semaphore) : "memory");
    } while (done < turn);
    slice.for_each_vector(
        [&](int n, int vector, float4) { earlier[n] = __ldcg(partial + vector); });
  }
  slice.for_each_vector(
      [&](int n, int vector, float4 sums) { partial[vector] = earlier[n] + sums; });
  __syncwarp();
  if (turn + 1 < group_size && lane_index() == 0) {
    asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(semaphore), "r"(turn + 1) : "memory");
  }
}

// One block. Unlike a memset, it lets the fused kernel start meanwhile.
template <typename Value>
__global__ void __launch_bounds__(kFusedThreads) clear_kernel(Value* values, int count) {
  admit_next_kernel();
  for (int n = threadIdx.x; n < count; n += kFusedThreads) values[n] = 0;
}

// Adds up the partials of each image with kPerImage, and otherwise all of them. Lanes that are
// `width` apart share a vector.
template <bool kPerImage, typename T>
__device__ __forceinline__ void reduce_partials(const Params<T>& p, const FusedPlan& plan,
                                                const float4* partials) {
  constexpr int kBatch = kPerImage ? 16 : 9;  // loads in flight
  const int log2_width = 5 - plan.log2_lanes_per_vector;
  const int width = 1 << log2_width;  // vectors in a chunk
  const int rank = lane_index() >> log2_width;
  const int chunks = plan.vectors_per_partial >> log2_width;
  const int all_chunks = (kPerImage ? static_cast<int>(p.sizes.images) : 1) * chunks;
#pragma unroll 1
  for (int chunk = warp_index() * plan.blocks + blockIdx.x; chunk < all_chunks;
       chunk += kFusedWarps * plan.blocks) {
    const int image = kPerImage ? static_cast<int>(chunk / plan.by_chunks_per_partial) : 0;
    const int vector = (chunk - image * chunks) * width + (lane_index() & (width - 1));
    const int first = kPerImage ? plan.first_block(image) : 0;
    const int last = kPerImage ? plan.last_block(image) : plan.partials - 1;
    if (kPerImage && first == last) continue;  // its one block has written it

    float4 sum{};
#pragma unroll 1
    for (int start = first + rank; start <= last; start += kBatch << plan.log2_lanes_per_vector) {
      float4 batch[kBatch] = {};
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int index = start + (n << plan.log2_lanes_per_vector);
        const int partial =
            kPerImage ? plan.forward_partial(index, n == 0 && index == first) : index;
        if (index <= last)
          batch[n] =
              __ldcg(partials + static_cast<unsigned>(partial * plan.vectors_per_partial + vector));
      }
#pragma unroll
      for (const float4& term : batch) sum = sum + term;
    }
#pragma unroll 1
    for (int bit = width; bit < kWarpSize; bit *= 2) {
      const auto other = [&](float value) { return __shfl_xor_sync(0xffffffffU, value, bit); };
      sum = sum + float4{other(sum.x), other(sum.y), other(sum.z), other(sum.w)};
    }
    if (rank == 0) write_pooled<kPerImage>(p, image, vector, sum);
  }
}

// A warp adds up one codeword's sums from all blocks.
template <typename T>
__device__ __forceinline__ void reduce_grad_scale(const Params<T>& p, const FusedPlan& plan,
                                                  const float* block_sums) {
  constexpr int kBatch = 9;
  // The last warps take the first codewords, since reduce_partials() starts from the first warp.
  for (int k = (kFusedWarps - warp_index()) * plan.blocks - 1 - blockIdx.x; k < p.sizes.codewords;
       k += kFusedWarps * plan.blocks) {
    float sum = 0;
#pragma unroll 1
    for (int first = lane_index(); first < plan.blocks; first += kBatch * kWarpSize) {
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int block = first + n * kWarpSize;
        sum += block < plan.blocks ? __ldcg(block_sums + block * kFusedCodewords + k) : 0;
      }
    }
    sum = sum_lanes<1, kWarpSize>(sum);
    if (lane_index() == 0) p.grad_scale.set(sum, k);
  }
}

// It has as many blocks as the fused kernel.
template <bool kPerImage, typename T>
__global__ void __launch_bounds__(kFusedThreads, 2)
    reduce_blocks_kernel(const Params<T> p, const FusedPlan plan, const FusedScratch scratch) {
#if __CUDA_ARCH__ >= 800
  wait_for_previous_kernel();
  if (!kPerImage && p.grad_scale) reduce_grad_scale(p, plan, scratch.totals);
  if (kPerImage || p.grad_codewords) reduce_partials<kPerImage>(p, plan, scratch.partials);
#endif
}

}  // namespace encoding_ops::kernels::encoding
