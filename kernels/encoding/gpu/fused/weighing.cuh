// The fused kernel's weighing step. A few adjacent lanes share each position of the tile.
#pragma once

#include "kernels/encoding/gpu/centre.cuh"
#include "kernels/encoding/gpu/fused/global_rows.cuh"
#include "kernels/encoding/gpu/fused/tables.cuh"
#include "kernels/encoding/weights.h"

namespace encoding_ops::kernels::encoding {

// Sums over positions, for each codeword.
enum Total : uint8_t { kWeightTotal, kShareTotal, kGradScaleTotal, kTotalCount };

// The row of weights.h. Its k numbers this thread's entries, which come in adjacent pairs.
template <typename Shape>
class FusedRow {
  using T = Shape::Element;
  static constexpr int kLanes = kFusedThreads / Shape::kPositions;
  static constexpr int kEntries = kFusedCodewords / kLanes;
  static constexpr bool kSpreadsWeights =
      is_backward(Shape::kTask) && Steps::of(Shape::kTask).has_weights;
  static constexpr bool kWritesTable = Shape::kTask == Task::kEncode ||
                                       Shape::kTask == Task::kScaledL2 ||
                                       Shape::kTask == Task::kAggregateBackward;
  static constexpr bool kHasDistances =
      Steps::of(Shape::kTask).projects && !Steps::of(Shape::kTask).has_gradient;

 public:
  using Value = float;

  __device__ FusedRow(const Params<T>& params, SharedAddress shared) : p_(params), shared_(shared) {
    p_.scale.with_pointer([&](const auto* row) { read(row, p_.scale.stride(0), scales_); }, 0);
  }

  // Starts reading the given table for the next tile to be weighed.
  __device__ __forceinline__ void fetch(const Place& place) {
    const int i = place.position + position();
    if (Shape::kTask == Task::kEncode || Shape::kTask == Task::kScaledL2 || !exists_in_image(i))
      return;
    p_.given_table.with_pointer(
        [&](const auto* row) { read(row, p_.given_table.stride(2), given_); }, place.image, i, 0);
  }

  // Brings a later tile's rows into L2, for a task whose tiles take less time than a load.
  __device__ __forceinline__ void prefetch(const Place& place) const {
    const int i = place.position + position();
    if (!exists_in_image(i) || !exists(0)) return;
    p_.given_table.with_pointer([](const auto* entry) { prefetch_to_l2(entry); }, place.image, i,
                                codeword(0));
  }

  // From the warps' partial projections to the tile's weights and shares, all in shared memory.
  __device__ __forceinline__ void weigh_tile(const Place& place) {
    each([&](int k) {
      projections_[k] = results_[k] = 0;
      for (auto& terms : terms_) terms[k] = 0;
    });
    if (steps().projects) add_projections();
    if (kHasDistances && steps().projects) redo_cancelled_distances(place);
    weigh(Shape::kTask, *this);

    const int i = place.position + position();
    const bool in_image = exists_in_image(i);
    const auto write = [&]<typename Stored>(Stored* row) {
      each([&](int k) {
        if (exists(k)) row[codeword(k)] = narrow<Stored>(results_[k]);
      });
    };
    if (kWritesTable && in_image) p_.result_table.with_pointer(write, place.image, i, 0);
    each([&](int k) {
#pragma unroll
      for (auto& terms : terms_) terms[k] = in_image && exists(k) ? terms[k] : 0;
    });
    // Where a sum of weights multiplies something uncentred, it must match the products exactly,
    // or a common offset of x and c would not cancel. So that one is of the weights as stored.
    if (kSpreadsWeights && !Shape::kExact) store_weight_sum();
    if (steps().has_weights) {
      store_terms(Shape::kWeights, terms_[kWeightTotal], /*keep_rounded=*/true);
    }
    if (kSpreadsWeights && Shape::kExact) store_weight_sum();
    if (steps().has_gradient) {
      store_terms(Shape::kShares, terms_[kShareTotal], /*keep_rounded=*/false);
    }
    each([&](int k) {
#pragma unroll
      for (int total = 0; total < kTotalCount; ++total) totals_[total][k] += terms_[total][k];
    });
  }

  // Publishes the totals since the last call at Shape::kTotals. The whole block calls it.
  __device__ __forceinline__ void publish_totals() {
    constexpr int kWarpBytes = kTotalCount * Shape::kRowBytes;
    const SharedAddress warp_totals = shared_ + Shape::kWarpTotals;
#pragma unroll
    for (int total = 0; total < kTotalCount; ++total) {
      if (!has_total(total)) continue;
      each([&](int k) {
        store_shared(
            warp_totals + warp_index() * kWarpBytes + total * Shape::kRowBytes + 4 * codeword(k),
            sum_lanes<kLanes, kWarpSize>(totals_[total][k]));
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
      store_shared(shared_ + Shape::kTotals + 4 * threadIdx.x, total);
    }
    __syncthreads();
  }

  [[nodiscard]] __device__ float published(Total total, int codeword) const {
    return load_shared<float>(shared_ + Shape::kTotals + total * Shape::kRowBytes + 4 * codeword);
  }

  template <typename Function>
  __device__ __forceinline__ void each(const Function& function) const {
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
  __device__ void put(int k, float value) { results_[k] = value; }
  __device__ float& share(int k) { return terms_[kShareTotal][k]; }
  __device__ float& weight(int k) { return terms_[kWeightTotal][k]; }
  __device__ float& grad_scale(int k) { return terms_[kGradScaleTotal][k]; }

 private:
  __device__ Steps steps() const { return Steps::of(p_, Shape::kTask); }
  __device__ bool has_total(int total) const {
    if (total == kShareTotal) return steps().has_gradient;
    return steps().has_weights && (total == kWeightTotal || is_backward(Shape::kTask));
  }

  template <typename Stored>
  __device__ __forceinline__ void read(const Stored* row, int64_t stride,
                                       Fetched<T> (&entries)[kEntries]) const {
    each([&](int k) {
      if (exists(k)) entries[k].set(row[codeword(k) * stride]);
    });
  }

  __device__ bool exists_in_image(int i) const { return i < static_cast<int>(p_.sizes.positions); }
  __device__ static int position() { return threadIdx.x / kLanes; }
  __device__ static int codeword(int k) { return threadIdx.x % kLanes * 2 + k / 2 * 16 + k % 2; }
  __device__ bool exists(int k) const { return codeword(k) < static_cast<int>(p_.sizes.codewords); }

  template <typename Function, typename Combine>
  __device__ __forceinline__ float reduce(const Function& function, float neutral,
                                          const Combine& combine) const {
    float total = neutral;
    each([&](int k) {
      const float value = function(k);
      total = combine(total, exists(k) ? value : neutral);
    });
    return reduce_lanes<1, kLanes>(total, combine);
  }

  __device__ __forceinline__ void add_projections() {
    const PartialProjections<Shape> partial{shared_ + Shape::kProjections};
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

  // From the warps' constants, which add up to the size of a distance's terms (centre.h).
  __device__ __forceinline__ void find_least_trusted_distances() {
    each([&](int k) {
      float constant = 0;
#pragma unroll
      for (int warp = 0; warp < kFusedWarps; ++warp) {
        constant += load_shared<float>(shared_ + Shape::kConstants + warp * Shape::kRowBytes +
                                       4 * codeword(k));
      }
      least_trusted_[k] = exists(k) ? kCancellationShare<T> * constant : -INFINITY;
    });
    knows_least_trusted_ = true;
  }

  __device__ __forceinline__ void redo_cancelled_distances(const Place& place) {
    if (!knows_least_trusted_) find_least_trusted_distances();
    unsigned cancelled = 0;
    each([&](int k) { cancelled |= (projections_[k] < least_trusted_[k] ? 1 : 0) << k; });
    if (__builtin_expect(cancelled == 0, 1)) return;
    const int i = place.position + position();
#pragma unroll 1
    for (; cancelled != 0 && exists_in_image(i); cancelled &= cancelled - 1) {
      const int entry = __ffs(static_cast<int>(cancelled)) - 1;
      const float distance = direct_distance(p_, place.image, i, codeword(entry));
      each([&](int k) { projections_[k] = k == entry ? distance : projections_[k]; });
    }
  }

  __device__ __forceinline__ void store_terms(int table_offset, float (&terms)[kEntries],
                                              bool keep_rounded) const {
    const SharedTable<T, Shape::kExactWeights> table(shared_ + table_offset);
#pragma unroll
    for (int k = 0; k < kEntries; k += 2) {
      const float2 stored = table.store_pair(position(), codeword(k), {terms[k], terms[k + 1]});
      if (!keep_rounded) continue;
      terms[k] = stored.x;
      terms[k + 1] = stored.y;
    }
  }

  __device__ __forceinline__ void store_weight_sum() {
    store_shared(shared_ + Shape::kWeightSums + 4 * position(),
                 sum([&](int k) { return weight(k); }));
  }

  const Params<T>& p_;
  SharedAddress shared_;
  Fetched<T> scales_[kEntries];
  Fetched<T> given_[kEntries];
  float least_trusted_[kEntries];
  bool knows_least_trusted_ = false;
  float totals_[kTotalCount][kEntries] = {};
  // Of the current tile.
  float projections_[kEntries];
  float results_[kEntries];
  float terms_[kTotalCount][kEntries];
};

}  // namespace encoding_ops::kernels::encoding
