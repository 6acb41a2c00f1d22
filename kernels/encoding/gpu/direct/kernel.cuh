// All steps of a task (encoding.h) in one kernel, for codewords so small that a warp holds them in
// its registers. With 4 features, a GEMM's tiles would be nearly all padding. So this kernel forms
// each residual r = x[b, i] - c[k] directly, and needs no centre and no tensor cores.
//
//   warp      a split (splits.h), of which it takes 1 to 4 positions in each *pass*
//   sub-warp  one position of the pass
//   lane      8 or 16 features of one codeword: those of c, of G and of the pooled sums
//
// A lane loads one value of x, and gets the others of its slice by shuffles. The reverse, a
// reduce-scatter over the codewords, leaves it that feature's dx. It uses no shared memory.
#pragma once

#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/encoding/gpu/direct/plan.h"
#include "kernels/encoding/gpu/raw_value.cuh"
#include "kernels/encoding/splits.h"
#include "kernels/encoding/weights.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kDirectThreads = 128;

// As reduce_lanes() in warp.cuh, between bits that are only known at run time.
template <typename Value, typename Combine>
__device__ __forceinline__ Value reduce_between(int first_bit, int end_bit, Value value,
                                                const Combine& combine) {
#pragma unroll 1
  for (int bit = first_bit; bit < end_bit; bit *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

template <typename Value>
__device__ __forceinline__ Value sum_between(int first_bit, int end_bit, Value value) {
  return reduce_between(first_bit, end_bit, value, [](Value a, Value b) { return a + b; });
}

// Sums kCount values over kCount adjacent lanes, and gives the n-th sum to the n-th lane. Each step
// sends half of the values, so it takes kCount - 1 shuffles in all.
template <int kCount, typename Real>
__device__ __forceinline__ Real reduce_scatter(const Real (&values)[kCount]) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    constexpr int kHalf = kCount / 2;
    const bool upper = (lane_index() & kHalf) != 0;
    Real sums[kHalf];
#pragma unroll
    for (int n = 0; n < kHalf; ++n) {
      const Real kept = upper ? values[n + kHalf] : values[n];
      sums[n] = kept + __shfl_xor_sync(kAllLanes, upper ? values[n] : values[n + kHalf], kHalf);
    }
    return reduce_scatter(sums);
  }
}

// The row of weights.h, with one entry in each lane.
template <typename Real, int kLeastLanes>
struct DirectRow {
  using Value = Real;

  int lanes;
  bool exists;  // this lane's codeword
  Real own_scale;
  Real own_projection;
  Real own_given;
  Real result = 0;
  Real own_assignment = 0;
  Real own_weight = 0;
  Real own_grad_scale = 0;

  template <typename Function>
  __device__ __forceinline__ void for_each(const Function& function) const {
    function(0);
  }
  template <typename Function>
  __device__ __forceinline__ Real sum(const Function& function) const {
    return reduce(function(0), 0, [](Real a, Real b) { return a + b; });
  }
  template <typename Function>
  __device__ __forceinline__ Real max(const Function& function) const {
    return reduce(function(0), -INFINITY, [](Real a, Real b) { return fmax(a, b); });
  }

  __device__ Real projection(int /*k*/) const { return own_projection; }
  __device__ Real given(int /*k*/) const { return own_given; }
  __device__ Real scale(int /*k*/) const { return own_scale; }
  __device__ void set_result(int /*k*/, Real value) { result = value; }
  __device__ Real& assignment(int /*k*/) { return own_assignment; }
  __device__ Real& weight(int /*k*/) { return own_weight; }
  __device__ Real& grad_scale(int /*k*/) { return own_grad_scale; }

  template <typename Combine>
  __device__ __forceinline__ Real reduce(Real value, Real neutral, const Combine& combine) const {
    value = reduce_lanes<1, kLeastLanes>(exists ? value : neutral, combine);
    return reduce_between(kLeastLanes, lanes, value, combine);
  }
};

// One lane's part of a split.
template <typename T, int kFeatures>
class DirectLane {
  using Real = Compute<T>;

 public:
  // What a pass reads. Zeros stand for anything out of bounds.
  struct Inputs {
    T x;
    RawValue<T> given;
  };

  __device__ __forceinline__ DirectLane(const Params<T>& p, const DirectPlan& plan, int64_t image)
      : p_(p),
        plan_(plan),
        steps_(Steps::of(p, p.task)),
        image_(image),
        k_(lane_index() & (plan.codeword_lanes - 1)),
        first_d_((lane_index() & (plan.subwarp_size - 1)) / plan.codeword_lanes * kFeatures),
        own_d_(first_d_ + lane_index() % kFeatures),
        has_codeword_(k_ < p.sizes.codewords),
        has_feature_(own_d_ < p.sizes.features),
        scale_(has_codeword_ ? p.scale.get(k_) : 0) {
    const auto read_into = [&](Real(&values)[kFeatures]) {
      return [&](const auto* row) {
        for_each_feature([&](int j) { values[j] = widen(load_or_zero(holds(j), row + j)); });
      };
    };
    p.codewords.with_pointer(read_into(codeword_), k_, first_d_);
    p.grad_encoded.with_pointer(read_into(gradient_), image, k_, first_d_);
  }

  [[nodiscard]] __device__ __forceinline__ Inputs fetch(int64_t position, bool in_split) const {
    Inputs inputs{load_or_zero(in_split && has_feature_, &p_.x(image_, position, own_d_))};
    p_.given_table.with_pointer(
        [&](const auto* entry) {
          inputs.given.set(load_or_zero(in_split && has_codeword_, entry));
        },
        image_, position, k_);
    return inputs;
  }

  // Takes a position through all steps. The whole warp must call it.
  __device__ __forceinline__ void process(int64_t position, bool in_split, const Inputs& inputs) {
    const Real x = widen(inputs.x);
    Real residual[kFeatures];
    for_each_feature(
        [&](int j) { residual[j] = __shfl_sync(kAllLanes, x, j, kFeatures) - codeword_[j]; });

    DirectRow<Real, kFeatures> row{plan_.codeword_lanes, has_codeword_, scale_, project(residual),
                                   inputs.given.get(p_.given_table.is_narrow())};
    weigh(p_.task, row);
    const bool counts = in_split && has_codeword_;
    if (counts && first_d_ == 0) p_.result_table.set(row.result, image_, position, k_);
    grad_scale_ += counts ? row.own_grad_scale : 0;
    if (!steps_.pools && !steps_.backprojects) return;

    const Real weight = counts ? row.own_weight : 0;
    const Real assignment = counts ? row.own_assignment : 0;
    Real terms[kFeatures];
    for_each_feature([&](int j) { terms[j] = steps_.has_weights ? weight * residual[j] : 0; });
    if (steps_.has_gradient)
      for_each_feature([&](int j) { terms[j] += assignment * gradient_[j]; });
    for_each_feature([&](int j) { pooled_[j] += terms[j]; });
    if (steps_.backprojects) {
      const Real grad_x = sum_between(kFeatures, plan_.codeword_lanes, reduce_scatter(terms));
      store_if(in_split && has_feature_ && k_ < kFeatures, &p_.grad_x(image_, position, own_d_),
               narrow<T>(grad_x));
    }
  }

  // Adds up the sub-warps' sums and stores them. Those of a whole image are its E.
  __device__ __forceinline__ void store_sums(const Splits<Real>& splits, int64_t split) {
#pragma unroll 1
    for (int bit = plan_.subwarp_size; bit < kWarpSize; bit *= 2) {
      for_each_feature([&](int j) { pooled_[j] += __shfl_xor_sync(kAllLanes, pooled_[j], bit); });
      grad_scale_ += __shfl_xor_sync(kAllLanes, grad_scale_, bit);
    }
    if (lane_index() >= plan_.subwarp_size || !has_codeword_) return;
    const int64_t row = split * p_.sizes.codewords + k_;
    if (p_.grad_scale && first_d_ == 0) splits.grad_scale[row] = grad_scale_;
    const auto write = [&]<typename Stored>(Stored* to) {
      for_each_feature([&](int j) { store_if(holds(j), to + j, narrow<Stored>(pooled_[j])); });
    };
    if (p_.encoded && splits.per_image == 1) {
      p_.encoded.with_pointer(write, image_, k_, first_d_);
    } else if (steps_.pools) {
      write(splits.pooled + row * p_.sizes.features + first_d_);
    }
  }

 private:
  template <typename Visit>
  __device__ __forceinline__ static void for_each_feature(const Visit& visit) {
#pragma unroll
    for (int j = 0; j < kFeatures; ++j) visit(j);
  }

  __device__ bool holds(int j) const {
    return has_codeword_ && first_d_ + j < static_cast<int>(p_.sizes.features);
  }

  __device__ __forceinline__ Real project(const Real (&residual)[kFeatures]) const {
    if (!steps_.projects) return 0;
    Real sum = 0;
    if (steps_.has_gradient) {
      for_each_feature([&](int j) { sum += gradient_[j] * residual[j]; });
    } else {
      for_each_feature([&](int j) { sum += residual[j] * residual[j]; });
    }
    return sum_between(plan_.codeword_lanes, plan_.subwarp_size, sum);
  }

  const Params<T>& p_;
  const DirectPlan& plan_;
  Steps steps_;
  int64_t image_;
  int k_;
  int first_d_;
  int own_d_;  // of x and dx
  bool has_codeword_;
  bool has_feature_;
  Real scale_;
  Real codeword_[kFeatures] = {};
  Real gradient_[kFeatures] = {};
  Real pooled_[kFeatures] = {};
  Real grad_scale_ = 0;
};

template <typename T, int kFeatures>
__global__ void __launch_bounds__(kDirectThreads)
    direct_kernel(const Params<T> p, const DirectPlan plan, const Splits<Compute<T>> splits) {
  const int64_t split = int64_t{blockIdx.x} * (kDirectThreads / kWarpSize) + warp_index();
  if (split >= splits.count) return;
  DirectLane<T, kFeatures> lane(p, plan, splits.image(split));
  const int64_t begin = splits.begin(split);
  const auto length = static_cast<int>(splits.end(split, p.sizes) - begin);
  const int step = plan.positions_per_pass();
  const int own = lane_index() / plan.subwarp_size;

  auto next = lane.fetch(begin + own, own < length);
#pragma unroll 1
  for (int i = own; i - own < length; i += step) {
    const auto inputs = next;
    next = lane.fetch(begin + i + step, i + step < length);
    lane.process(begin + i, i < length, inputs);
  }
  lane.store_sums(splits, split);
}

}  // namespace encoding_ops::kernels::encoding
