// The general kernels' weighing step, and the sums of its tables over positions.
#pragma once

#include "kernels/core/gpu/warp.cuh"
#include "kernels/encoding/gpu/general/params.cuh"
#include "kernels/encoding/weights.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kRegisterEntries = 8;  // of a row, in one thread's registers

// The row of weights.h, owned by a sub-warp. Here k indexes this thread's entries, not codewords.
// A row too long for kInRegisters is read and written in the tables in global memory.
template <typename T, int kSubwarpSize, bool kInRegisters>
class GeneralRow {
 public:
  using Value = Compute<T>;

  // A row past the end is empty. Its lanes stay, because the shuffles need the whole warp.
  __device__ __forceinline__ GeneralRow(const GeneralParams<T>& g, int64_t row)
      : g_(g),
        image_(row / g.by_positions),
        position_(row - image_ * g.p.sizes.positions),
        start_(row * g.p.sizes.codewords),
        size_(image_ < g.p.sizes.images ? g.p.sizes.codewords : 0) {
    if constexpr (kInRegisters) {
      for_each(
          [&](int k) { entries_[k] = {.projection = read_projection(k), .given = read_given(k)}; });
    }
    if (g.steps.projects && !g.steps.has_gradient) recompute_cancelled_distances();
  }

  [[nodiscard]] __device__ bool exists() const { return size_ > 0; }

  __device__ __forceinline__ void write_back() {
    if constexpr (kInRegisters) {
      for_each([&](int k) {
        if (g_.steps.has_gradient) g_.assignments[cell(k)] = entries_[k].assignment;
        if (g_.steps.has_weights) g_.weights[cell(k)] = entries_[k].weight;
        if (g_.p.grad_scale) g_.projections[cell(k)] = entries_[k].grad_scale;
      });
    }
  }

  template <typename Function>
  __device__ __forceinline__ void for_each(const Function& function) {
    if constexpr (kInRegisters) {
#pragma unroll
      for (int k = 0; k < kRegisterEntries; ++k) {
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
    return kInRegisters ? entries_[k].projection : read_projection(k);
  }
  __device__ Value given(int64_t k) const {
    return kInRegisters ? entries_[k].given : read_given(k);
  }
  __device__ Value scale(int64_t k) const { return g_.p.scale.get(codeword(k)); }
  __device__ void set_result(int64_t k, Value value) {
    g_.p.result_table.set(value, image_, position_, codeword(k));
  }
  __device__ Value& assignment(int64_t k) {
    return kInRegisters ? entries_[k].assignment : g_.assignments[cell(k)];
  }
  __device__ Value& weight(int64_t k) {
    return kInRegisters ? entries_[k].weight : g_.weights[cell(k)];
  }
  __device__ Value& grad_scale(int64_t k) {
    return kInRegisters ? entries_[k].grad_scale : g_.projections[cell(k)];
  }

 private:
  struct Entry {
    Value projection;
    Value given;
    Value assignment;
    Value weight;
    Value grad_scale;
  };

  __device__ static int64_t codeword(int64_t k) {
    return threadIdx.x % kSubwarpSize + k * kSubwarpSize;
  }
  __device__ int64_t cell(int64_t k) const { return start_ + codeword(k); }
  __device__ Value read_projection(int64_t k) const {
    return g_.steps.projects ? g_.projections[cell(k)] : 0;
  }
  __device__ Value read_given(int64_t k) const {
    return g_.p.given_table.get_or(0, image_, position_, codeword(k));
  }

  __device__ __forceinline__ void recompute_cancelled_distances() {
    const auto has_cancelled = [&](Value distance, int64_t k) {
      return distance < kCancellationRatio<T> * g_.constants[codeword(k)];
    };
    bool any = false;
    for_each([&](auto k) { any |= has_cancelled(projection(k), k); });
    if (!any) return;
#pragma unroll 1
    for (int64_t k = 0; codeword(k) < size_; ++k) {
      if (has_cancelled(read_projection(k), k))
        g_.projections[cell(k)] = direct_distance(g_.p, image_, position_, codeword(k));
    }
    if constexpr (kInRegisters)
      for_each([&](int k) { entries_[k].projection = read_projection(k); });
  }

  template <typename Function, typename Combine>
  __device__ __forceinline__ Value reduce(const Function& function, Value total,
                                          const Combine& combine) {
    for_each([&](auto k) { total = combine(total, function(k)); });
    return reduce_lanes<1, kSubwarpSize>(total, combine);
  }

  const GeneralParams<T>& g_;
  int64_t image_;
  int64_t position_;
  int64_t start_;
  int64_t size_;
  Entry entries_[kInRegisters ? kRegisterEntries : 1];
};

template <typename T, int kSubwarpSize, bool kInRegisters>
__global__ void __launch_bounds__(kGeneralThreads) weigh_kernel(const GeneralParams<T> g) {
  const int64_t index = thread_in_grid() / kSubwarpSize;
  GeneralRow<T, kSubwarpSize, kInRegisters> row(g, index);
  weigh(g.p.task, row);
  row.write_back();
  if (g.weight_sums == nullptr) return;
  const auto sum = row.sum([&](auto k) { return row.weight(k); });
  if (row.exists()) g.weight_sums[index] = sum;
}

inline constexpr int kMaxTotalsWarps = 32;

// Sums the tables over each split's positions. A block owns 32 codewords of one split: a lane for
// each codeword, and its warps stride over the positions.
template <typename T>
__global__ void __launch_bounds__(kMaxTotalsWarps* kWarpSize)
    totals_kernel(const GeneralParams<T> g) {
  using Real = Compute<T>;
  __shared__ Real warp_sums[kMaxTotalsWarps][kWarpSize];
  const int warps = blockDim.x / kWarpSize;
  const int64_t codewords = g.p.sizes.codewords;
  const int64_t split = blockIdx.x / ceil_div(codewords, kWarpSize);
  const int64_t k =
      (blockIdx.x - split * ceil_div(codewords, kWarpSize)) * kWarpSize + lane_index();
  const int64_t first = g.splits.begin(split) + warp_index();
  const int64_t count = k < codewords ? ceil_div(g.splits.end(split, g.p.sizes) - first, warps) : 0;
  const int64_t start = g.row_start(g.splits.image(split), first) + k;
  const auto total = [&](const Real* table, Real* totals) {
    if (totals == nullptr) return;
    const Real sum =
        chunked_sum<Real>(count, [&](int64_t n) { return table[start + n * warps * codewords]; });
    __syncthreads();
    warp_sums[warp_index()][lane_index()] = sum;
    __syncthreads();
    if (warp_index() > 0 || k >= codewords) return;
    totals[split * codewords + k] =
        chunked_sum<Real>(warps, [&](int64_t warp) { return warp_sums[warp][lane_index()]; });
  };
  total(g.weights, g.weight_totals);
  total(g.assignments, g.assignment_totals);
  total(g.projections, g.p.grad_scale ? g.splits.grad_scale : nullptr);
}

}  // namespace encoding_ops::kernels::encoding
