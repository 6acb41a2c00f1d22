// The general kernels' weighing step, and the totals of its tables.
#pragma once

#include "kernels/core/gpu/warp.cuh"
#include "kernels/encoding/gpu/general/general.cuh"
#include "kernels/encoding/weights.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kHeldEntries = 8;  // of a row, in one thread's registers

// The row of weights.h for kLanes adjacent lanes. Its k numbers this thread's entries. With kHeld
// they stay in registers, and otherwise each access goes to the tables.
template <typename T, int kLanes, bool kHeld>
class GeneralRow {
 public:
  using Value = Compute<T>;

  // One beyond the last is empty, and only keeps the warp's other rows company.
  __device__ __forceinline__ GeneralRow(const General<T>& g, int64_t row)
      : g_(g),
        image_(row / g.by_positions),
        position_(row - image_ * g.p.sizes.positions),
        start_(row * g.p.sizes.codewords),
        size_(image_ < g.p.sizes.images ? g.p.sizes.codewords : 0) {
    if constexpr (kHeld) {
      each([&](int k) { held_[k] = {.projection = read_projection(k), .given = read_given(k)}; });
    }
    if (g.steps.projects && !g.steps.has_gradient) redo_cancelled_distances();
  }

  [[nodiscard]] __device__ bool exists() const { return size_ > 0; }

  __device__ __forceinline__ void write_back() {
    if constexpr (kHeld) {
      each([&](int k) {
        if (g_.steps.has_gradient) g_.shares[cell(k)] = held_[k].share;
        if (g_.steps.has_weights) g_.weights[cell(k)] = held_[k].weight;
        if (g_.p.grad_scale) g_.projections[cell(k)] = held_[k].grad_scale;
      });
    }
  }

  template <typename Function>
  __device__ __forceinline__ void each(const Function& function) {
    if constexpr (kHeld) {
#pragma unroll
      for (int k = 0; k < kHeldEntries; ++k) {
        if (static_cast<int>(codeword(k)) < static_cast<int>(size_)) function(k);
      }
    } else {
      for (int64_t k = 0; codeword(k) < size_; ++k) function(k);
    }
  }
  template <typename Function>
  __device__ __forceinline__ Value sum(const Function& function) {
    return reduce(function, 0, [](Value a, Value b) { return a + b; });
  }
  template <typename Function>
  __device__ __forceinline__ Value max(const Function& function) {
    return reduce(function, -INFINITY, [](Value a, Value b) { return fmax(a, b); });
  }

  __device__ Value projection(int64_t k) const {
    return kHeld ? held_[k].projection : read_projection(k);
  }
  __device__ Value given(int64_t k) const { return kHeld ? held_[k].given : read_given(k); }
  __device__ Value scale(int64_t k) const { return g_.p.scale.get(codeword(k)); }
  __device__ void put(int64_t k, Value value) {
    g_.p.result_table.set(value, image_, position_, codeword(k));
  }
  __device__ Value& share(int64_t k) { return kHeld ? held_[k].share : g_.shares[cell(k)]; }
  __device__ Value& weight(int64_t k) { return kHeld ? held_[k].weight : g_.weights[cell(k)]; }
  __device__ Value& grad_scale(int64_t k) {
    return kHeld ? held_[k].grad_scale : g_.projections[cell(k)];
  }

 private:
  struct Entry {
    Value projection;
    Value given;
    Value share;
    Value weight;
    Value grad_scale;
  };

  __device__ static int64_t codeword(int64_t k) { return threadIdx.x % kLanes + k * kLanes; }
  __device__ int64_t cell(int64_t k) const { return start_ + codeword(k); }
  __device__ Value read_projection(int64_t k) const {
    return g_.steps.projects ? g_.projections[cell(k)] : 0;
  }
  __device__ Value read_given(int64_t k) const {
    return g_.p.given_table.get_or(0, image_, position_, codeword(k));
  }

  __device__ __forceinline__ void redo_cancelled_distances() {
    const auto has_cancelled = [&](Value distance, int64_t k) {
      return distance < kCancellationShare<T> * g_.constants[codeword(k)];
    };
    bool any = false;
    each([&](auto k) { any |= has_cancelled(projection(k), k); });
    if (!any) return;
#pragma unroll 1
    for (int64_t k = 0; codeword(k) < size_; ++k) {
      if (has_cancelled(read_projection(k), k))
        g_.projections[cell(k)] = direct_distance(g_.p, image_, position_, codeword(k));
    }
    if constexpr (kHeld) each([&](int k) { held_[k].projection = read_projection(k); });
  }

  template <typename Function, typename Combine>
  __device__ __forceinline__ Value reduce(const Function& function, Value total,
                                          const Combine& combine) {
    each([&](auto k) { total = combine(total, function(k)); });
    return reduce_lanes<1, kLanes>(total, combine);
  }

  const General<T>& g_;
  int64_t image_;
  int64_t position_;
  int64_t start_;
  int64_t size_;
  Entry held_[kHeld ? kHeldEntries : 1];
};

template <typename T, int kLanes, bool kHeld>
__global__ void __launch_bounds__(kGeneralThreads) weigh_kernel(const General<T> g) {
  const int64_t index = thread_in_grid() / kLanes;
  GeneralRow<T, kLanes, kHeld> row(g, index);
  weigh(g.p.task, row);
  row.write_back();
  if (g.weight_sums == nullptr) return;
  const auto sum = row.sum([&](auto k) { return row.weight(k); });
  if (row.exists()) g.weight_sums[index] = sum;
}

inline constexpr int kTotalsWarps = 32;

// Sums the tables' columns. A block takes a warp's width of them over one part.
template <typename T>
__global__ void __launch_bounds__(kTotalsWarps* kWarpSize) totals_kernel(const General<T> g) {
  using Real = Compute<T>;
  __shared__ Real of_warps[kTotalsWarps][kWarpSize];
  const int64_t codewords = g.p.sizes.codewords;
  const int64_t part = blockIdx.x / ceil_div(codewords, kWarpSize);
  const int64_t k = (blockIdx.x - part * ceil_div(codewords, kWarpSize)) * kWarpSize + lane_index();
  const int64_t first = g.parts.begin(part) + warp_index();
  const int64_t count =
      k < codewords ? ceil_div(g.parts.end(part, g.p.sizes) - first, kTotalsWarps) : 0;
  const int64_t start = g.row_start(g.parts.image(part), first) + k;
  const auto total = [&](const Real* table, Real* totals) {
    if (totals == nullptr) return;
    const Real sum = add_in_runs<Real>(
        count, [&](int64_t n) { return table[start + n * kTotalsWarps * codewords]; });
    __syncthreads();
    of_warps[warp_index()][lane_index()] = sum;
    __syncthreads();
    if (warp_index() > 0 || k >= codewords) return;
    totals[part * codewords + k] =
        add_in_runs<Real>(kTotalsWarps, [&](int64_t warp) { return of_warps[warp][lane_index()]; });
  };
  total(g.weights, g.weight_totals);
  total(g.shares, g.share_totals);
  total(g.projections, g.p.grad_scale ? g.parts.grad_scale : nullptr);
}

}  // namespace encoding_ops::kernels::encoding
