// The fused kernel's weighing step. A sub-warp of 8 or 16 lanes owns each position of the tile, and
// each lane holds 4 or 2 of its codewords in registers.
#pragma once

#include "kernels/encoding/gpu/centre.cuh"
#include "kernels/encoding/gpu/fused/global_tile.cuh"
#include "kernels/encoding/gpu/fused/tables.cuh"
#include "kernels/encoding/gpu/raw_value.cuh"
#include "kernels/encoding/weights.h"

namespace encoding_ops::kernels::encoding {

// A *total* is a sum over positions, for each codeword.
enum Total : uint8_t { kWeightTotal, kAssignmentTotal, kGradScaleTotal, kTotalCount };

// The row of weights.h. Here k indexes this thread's entries, which come in pairs of adjacent
// codewords.
template <typename Traits>
class FusedRow {
  using T = Traits::Element;
  static constexpr int kSubwarpSize = kFusedThreads / Traits::kPositions;
  static constexpr int kEntries = kFusedCodewords / kSubwarpSize;
  static constexpr bool kNeedsWeightSums =
      is_backward(Traits::kTask) && Steps::of(Traits::kTask).has_weights;
  static constexpr bool kHasDistances =
      Steps::of(Traits::kTask).projects && !Steps::of(Traits::kTask).has_gradient;

 public:
  using Value = float;

  __device__ FusedRow(const Params<T>& params, SharedAddress shared)
      : p_(params), shared_(shared) {}

  __device__ __forceinline__ void fetch_scales() {
    p_.scale.with_pointer([&](const auto* row) { read(row, p_.scale.stride(0), scales_); }, 0);
  }

  // Starts reading the given table for the next tile to be weighed.
  __device__ __forceinline__ void fetch(const TileCoord& coord) {
    const int i = coord.position + position();
    if (Traits::kTask == Task::kEncode || Traits::kTask == Task::kScaledL2 || !exists_in_image(i))
      return;
    p_.given_table.with_pointer(
        [&](const auto* row) { read(row, p_.given_table.stride(2), given_); }, coord.image, i, 0);
  }

  // Prefetches a later tile's rows into L2. aggregate needs this, because it finishes a tile in
  // less than the latency of a load.
  __device__ __forceinline__ void prefetch(const TileCoord& coord) const {
    const int i = coord.position + position();
    if (!exists_in_image(i) || !exists(0)) return;
    p_.given_table.with_pointer([](const auto* entry) { prefetch_to_l2(entry); }, coord.image, i,
                                codeword(0));
  }

  // Reads the warps' partial projections from shared memory, and leaves the tile's weights and
  // assignments there.
  __device__ __forceinline__ void weigh_tile(const TileCoord& coord) {
    for_each([&](int k) {
      projections_[k] = results_[k] = 0;
      for (auto& terms : terms_) terms[k] = 0;
    });
    if (steps().projects) reduce_projections();
    if (kHasDistances && steps().projects) recompute_cancelled_distances(coord);
    weigh(Traits::kTask, *this);

    const int i = coord.position + position();
    const bool in_image = exists_in_image(i);
    const auto write = [&]<typename Stored>(Stored* row) {
      for_each([&](int k) {
        if (exists(k)) row[codeword(k)] = narrow<Stored>(results_[k]);
      });
    };
    if (writes_table(Traits::kTask) && in_image)
      p_.result_table.with_pointer(write, coord.image, i, 0);
    for_each([&](int k) {
#pragma unroll
      for (auto& terms : terms_) terms[k] = in_image && exists(k) ? terms[k] : 0;
    });
    // A sum of weights that multiplies an uncentred value must match the MMAs' operands exactly, or
    // a common offset of x and c would not cancel. So it is taken after the weights are rounded:
    // always for the totals, and for a position's sum with kExact, which has no centre.
    if (kNeedsWeightSums && !Traits::kExact) store_weight_sum();
    if (steps().has_weights) {
      store_terms(Traits::kWeightsOffset, terms_[kWeightTotal], /*keep_rounded=*/true);
    }
    if (kNeedsWeightSums && Traits::kExact) store_weight_sum();
    if (steps().has_gradient) {
      store_terms(Traits::kAssignmentsOffset, terms_[kAssignmentTotal], /*keep_rounded=*/false);
    }
    for_each([&](int k) {
#pragma unroll
      for (int total = 0; total < kTotalCount; ++total) totals_[total][k] += terms_[total][k];
    });
  }

  // Reduces the threads' totals across the block, for block_total(), and resets them. The whole
  // block must call it.
  __device__ __forceinline__ void reduce_totals() {
    constexpr int kWarpBytes = kTotalCount * Traits::kRowBytes;
    const SharedAddress warp_totals = shared_ + Traits::kWarpTotalsOffset;
#pragma unroll
    for (int total = 0; total < kTotalCount; ++total) {
      if (!has_total(total)) continue;
      for_each([&](int k) {
        store_shared(
            warp_totals + warp_index() * kWarpBytes + total * Traits::kRowBytes + 4 * codeword(k),
            sum_lanes<kSubwarpSize, kWarpSize>(totals_[total][k]));
        totals_[total][k] = 0;
      });
    }
    __syncthreads();
    if (warp_index() < kTotalCount && has_total(warp_index())) {
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < kFusedWarps; ++warp) {
        total += load_shared<float>(warp_totals + warp * kWarpBytes + 4 * threadIdx.x);
      }
      store_shared(shared_ + Traits::kTotalsOffset + 4 * threadIdx.x, total);
    }
    __syncthreads();
  }

  [[nodiscard]] __device__ float block_total(Total total, int codeword) const {
    return load_shared<float>(shared_ + Traits::kTotalsOffset + total * Traits::kRowBytes +
                              4 * codeword);
  }

  template <typename Function>
  __device__ __forceinline__ void for_each(const Function& function) const {
#pragma unroll
    for (int k = 0; k < kEntries; ++k) function(k);
  }
  template <typename Function>
  __device__ __forceinline__ float sum(const Function& function) const {
    return reduce(function, 0, [](float a, float b) { return a + b; });
  }
  template <typename Function>
  __device__ __forceinline__ float max(const Function& function) const {
    return reduce(function, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
  }

  __device__ float projection(int k) const { return projections_[k]; }
  __device__ float given(int k) const { return given_[k].get(p_.given_table.is_narrow()); }
  __device__ float scale(int k) const { return scales_[k].get(p_.scale.is_narrow()); }
  __device__ void set_result(int k, float value) { results_[k] = value; }
  __device__ float& assignment(int k) { return terms_[kAssignmentTotal][k]; }
  __device__ float& weight(int k) { return terms_[kWeightTotal][k]; }
  __device__ float& grad_scale(int k) { return terms_[kGradScaleTotal][k]; }

 private:
  __device__ Steps steps() const { return Steps::of(p_, Traits::kTask); }
  __device__ bool has_total(int total) const {
    if (total == kAssignmentTotal) return steps().has_gradient;
    return steps().has_weights && (total == kWeightTotal || is_backward(Traits::kTask));
  }

  template <typename Stored>
  __device__ __forceinline__ void read(const Stored* row, int64_t stride,
                                       RawValue<T> (&entries)[kEntries]) const {
    for_each([&](int k) {
      if (exists(k)) entries[k].set(row[codeword(k) * stride]);
    });
  }

  __device__ bool exists_in_image(int i) const { return i < static_cast<int>(p_.sizes.positions); }
  __device__ static int position() { return threadIdx.x / kSubwarpSize; }
  __device__ static int codeword(int k) {
    return threadIdx.x % kSubwarpSize * 2 + k / 2 * 16 + k % 2;
  }
  __device__ bool exists(int k) const { return codeword(k) < static_cast<int>(p_.sizes.codewords); }

  template <typename Function, typename Combine>
  __device__ __forceinline__ float reduce(const Function& function, float neutral,
                                          const Combine& combine) const {
    float total = neutral;
    for_each([&](int k) {
      const float value = function(k);
      total = combine(total, exists(k) ? value : neutral);
    });
    return reduce_lanes<1, kSubwarpSize>(total, combine);
  }

  __device__ __forceinline__ void reduce_projections() {
    const PartialProjections<Traits> partial{shared_ + Traits::kProjectionsOffset};
#pragma unroll
    for (int k = 0; k < kEntries; k += 2) {
#pragma unroll
      for (int warp = 0; warp < kFusedWarps; warp += 2) {
        const auto one = load_shared<float2>(partial.address(warp, position(), codeword(k)));
        const auto other = load_shared<float2>(partial.address(warp + 1, position(), codeword(k)));
        projections_[k] += one.x + other.x;
        projections_[k + 1] += one.y + other.y;
      }
    }
  }

  // A distance below its threshold has cancelled (centre.h). The warps' constants add up to the
  // size of its terms.
  __device__ __forceinline__ void compute_thresholds() {
    for_each([&](int k) {
      float constant = 0;
#pragma unroll
      for (int warp = 0; warp < kFusedWarps; ++warp) {
        constant += load_shared<float>(shared_ + Traits::kConstantsOffset +
                                       warp * Traits::kRowBytes + 4 * codeword(k));
      }
      thresholds_[k] = exists(k) ? kCancellationRatio<T> * constant : -INFINITY;
    });
    has_thresholds_ = true;
  }

  __device__ __forceinline__ void recompute_cancelled_distances(const TileCoord& coord) {
    if (!has_thresholds_) compute_thresholds();
    unsigned cancelled = 0;
    for_each([&](int k) { cancelled |= (projections_[k] < thresholds_[k] ? 1 : 0) << k; });
    if (__builtin_expect(cancelled == 0, 1)) return;
    const int i = coord.position + position();
#pragma unroll 1
    for (; cancelled != 0 && exists_in_image(i); cancelled &= cancelled - 1) {
      const int entry = __ffs(static_cast<int>(cancelled)) - 1;
      const float distance = direct_distance(p_, coord.image, i, codeword(entry));
      for_each([&](int k) { projections_[k] = k == entry ? distance : projections_[k]; });
    }
  }

  __device__ __forceinline__ void store_terms(int table_offset, float (&terms)[kEntries],
                                              bool keep_rounded) const {
    const SharedTable<T, Traits::kExactWeights> table(shared_ + table_offset);
#pragma unroll
    for (int k = 0; k < kEntries; k += 2) {
      const float2 stored = table.store_pair(position(), codeword(k), {terms[k], terms[k + 1]});
      if (!keep_rounded) continue;
      terms[k] = stored.x;
      terms[k + 1] = stored.y;
    }
  }

  __device__ __forceinline__ void store_weight_sum() {
    store_shared(shared_ + Traits::kWeightSumsOffset + 4 * position(),
                 sum([&](int k) { return weight(k); }));
  }

  const Params<T>& p_;
  SharedAddress shared_;
  RawValue<T> scales_[kEntries];
  RawValue<T> given_[kEntries];
  float thresholds_[kEntries];
  bool has_thresholds_ = false;
  float totals_[kTotalCount][kEntries] = {};
  // Of the current tile.
  float projections_[kEntries];
  float results_[kEntries];
  float terms_[kTotalCount][kEntries];
};

}  // namespace encoding_ops::kernels::encoding
