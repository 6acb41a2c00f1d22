// Brings the fused kernel's sums from its blocks to the results, in a fixed order. A slot (plan.h)
// holds vectors of four sums in the order in which Slice's registers do.
#pragma once

#include <cooperative_groups.h>

#include "kernels/encoding/gpu/fused/slice.cuh"

namespace encoding_ops::kernels::encoding {

struct FusedScratch {
  float4* slots;
  float* totals;  // each block's dscale, or the share totals of each of its images
};

__device__ __forceinline__ float4 operator+(const float4& a, const float4& b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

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

// For an image that one block had to itself. Each thread reads back what it has stored.
template <typename Shape>
__device__ __forceinline__ void write_own_slot(const Params<typename Shape::Element>& p,
                                               const FusedPlan& plan, int image,
                                               const float4* slot) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int first = 0; first < Slice<Shape>::kVectors; first += kBatch) {
    if (Slice<Shape>::vector(first) >= plan.slot_vectors) break;
    float4 sums[kBatch];
#pragma unroll
    for (int n = 0; n < kBatch; ++n) sums[n] = slot[Slice<Shape>::vector(first + n)];
#pragma unroll
    for (int n = 0; n < kBatch; ++n)
      write_pooled<true>(p, image, Slice<Shape>::vector(first + n), sums[n]);
  }
}

// The blocks that share a slot each start with other warps, so that all are busy in every turn.
template <typename Shape>
__device__ __forceinline__ void add_to_shared_slot(const Slice<Shape>& slice, const FusedPlan& plan,
                                                   float4* slots) {
  const int group = blockIdx.x / plan.turns;
  const int members = min(plan.turns, plan.blocks - group * plan.turns);
  const int my_turn = (blockIdx.x + warp_index()) % members;
  float4* const slot = slots + group * plan.slot_vectors;
#pragma unroll 1
  for (int turn = 0; turn < plan.turns; ++turn) {
    if (turn > 0) cooperative_groups::this_grid().sync();
    if (turn != my_turn) continue;
    float4 earlier[Slice<Shape>::kVectors] = {};
    if (turn > 0) {
      slice.for_each_vector([&](int n, int vector, float4) { earlier[n] = __ldcg(slot + vector); });
    }
    slice.for_each_vector(
        [&](int n, int vector, float4 sums) { slot[vector] = earlier[n] + sums; });
  }
}

// The whole grid calls these two after a barrier.
template <bool kPerImage, typename T>
__device__ __forceinline__ void add_slots(const Params<T>& p, const FusedPlan& plan,
                                          const float4* slots) {
  constexpr int kBatch = kPerImage ? 16 : 9;  // loads in flight
  const int log2_width = 5 - plan.log2_helpers;
  const int width = 1 << log2_width;  // vectors in a group
  const int helper = lane_index() >> log2_width;
  const int groups = plan.slot_vectors >> log2_width;
  const int all_groups = (kPerImage ? static_cast<int>(p.sizes.images) : 1) * groups;
#pragma unroll 1
  for (int group = warp_index() * plan.blocks + blockIdx.x; group < all_groups;
       group += kFusedWarps * plan.blocks) {
    const int image = kPerImage ? static_cast<int>(group / plan.by_groups_per_slot) : 0;
    const int vector = (group - image * groups) * width + (lane_index() & (width - 1));
    const int first = kPerImage ? plan.first_block(image) : 0;
    const int last = kPerImage ? plan.last_block(image) : plan.slots - 1;
    if (kPerImage && first == last) continue;  // its one block has written it

    float4 sum{};
#pragma unroll 1
    for (int start = first + helper; start <= last; start += kBatch << plan.log2_helpers) {
      float4 batch[kBatch] = {};
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int index = start + (n << plan.log2_helpers);
        const int slot = kPerImage ? plan.forward_slot(index, n == 0 && index == first) : index;
        if (index <= last)
          batch[n] = __ldcg(slots + static_cast<unsigned>(slot * plan.slot_vectors + vector));
      }
#pragma unroll
      for (const float4& part : batch) sum = sum + part;
    }
#pragma unroll 1
    for (int bit = width; bit < kWarpSize; bit *= 2) {
      const auto other = [&](float value) { return __shfl_xor_sync(0xffffffffU, value, bit); };
      sum = sum + float4{other(sum.x), other(sum.y), other(sum.z), other(sum.w)};
    }
    if (helper == 0) write_pooled<kPerImage>(p, image, vector, sum);
  }
}

template <typename T>
__device__ __forceinline__ void add_grad_scale(const Params<T>& p, const FusedPlan& plan,
                                               const float* of_blocks) {
  constexpr int kBatch = 9;
  // From the last warp down, since add_slots() starts from the first.
  for (int k = (kFusedWarps - warp_index()) * plan.blocks - 1 - blockIdx.x; k < p.sizes.codewords;
       k += kFusedWarps * plan.blocks) {
    float sum = 0;
#pragma unroll 1
    for (int first = lane_index(); first < plan.blocks; first += kBatch * kWarpSize) {
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int block = first + n * kWarpSize;
        sum += block < plan.blocks ? __ldcg(of_blocks + block * kFusedCodewords + k) : 0;
      }
    }
    sum = sum_lanes<1, kWarpSize>(sum);
    if (lane_index() == 0) p.grad_scale.set(sum, k);
  }
}

}  // namespace encoding_ops::kernels::encoding
