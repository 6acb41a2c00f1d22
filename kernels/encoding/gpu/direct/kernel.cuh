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
//
// With over 32 codewords, a warp goes through its split once for each chunk of them
// (codeword_chunks.h), and carries dx from one to the next in the compute type.
#pragma once

#include <climits>

#include "kernels/core/gpu/memory_access.cuh"
#include "kernels/core/gpu/warp.cuh"
#include "kernels/encoding/gpu/direct/plan.h"
#include "kernels/encoding/gpu/raw_value.cuh"
#include "kernels/encoding/splits.h"
#include "kernels/encoding/weights.h"

namespace encoding_ops::kernels::encoding {

inline constexpr int kDirectThreads = 128;

// As reduce_lanes() in warp.cuh, between bits that are only known at run time. The first is at
// least kLeastBit. Every shuffle runs, since a branch would keep the passes of a batch from
// overlapping.
template <int kLeastBit, typename Value, typename Combine>
__device__ __forceinline__ Value reduce_between(int first_bit, int end_bit, Value value,
                                                const Combine& combine) {
#pragma unroll
  for (int bit = kLeastBit; bit < kWarpSize; bit *= 2) {
    const Value other = __shfl_xor_sync(kAllLanes, value, bit);
    if (first_bit <= bit && bit < end_bit) value = combine(value, other);
  }
  return value;
}

template <int kLeastBit, typename Value>
__device__ __forceinline__ Value sum_between(int first_bit, int end_bit, Value value) {
  return reduce_between<kLeastBit>(first_bit, end_bit, value,
                                   [](Value a, Value b) { return a + b; });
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

// Transposes a 4x4 matrix, whose rows are in four adjacent lanes.
template <typename Real>
__device__ __forceinline__ void transpose_quad(Real (&values)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if ((n & bit) != 0) continue;
      const Real other = __shfl_xor_sync(kAllLanes, upper ? values[n] : values[n + bit], bit);
      values[n] = upper ? other : values[n];
      values[n + bit] = upper ? values[n + bit] : other;
    }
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
    return reduce_between<kLeastLanes>(kLeastLanes, lanes, value, combine);
  }
};

// One lane's part of a split, for one chunk of the codewords. It takes the passes in *batches*, so
// that several loads are in flight.
template <typename T, Task kTask, int kFeatures>
class DirectLane {
  using Real = Compute<T>;
  static constexpr Steps kAllSteps = Steps::of(kTask);
  static constexpr bool kReadsTable = kTask != Task::kEncode && kTask != Task::kScaledL2;
  static constexpr int kBatch = 4;

 public:
  __device__ __forceinline__ DirectLane(const Params<T>& p, const DirectPlan& plan, int64_t image,
                                        int64_t first_k)
      : p_(p),
        plan_(plan),
        image_(image),
        k_(first_k + (lane_index() & (plan.codeword_lanes - 1))),
        first_d_((lane_index() & (plan.subwarp_size - 1)) / plan.codeword_lanes * kFeatures),
        x_(first_in_x()),
        has_codeword_(k_ < p.sizes.codewords),
        is_first_chunk_(has_softmax(kTask) || first_k == 0),
        is_last_chunk_(has_softmax(kTask) || first_k + kWarpSize >= p.sizes.codewords),
        scale_(has_codeword_ ? p.scale.get(k_) : 0) {
    const auto read_into = [&](Real(&values)[kFeatures]) {
      return [&](const auto* row) {
        repeat<kFeatures>([&](int j) { values[j] = widen(load_or_zero(holds(j), row + j)); });
      };
    };
    p.codewords.with_pointer(read_into(codeword_), k_, first_d_);
    if (kAllSteps.has_gradient)
      p.grad_encoded.with_pointer(read_into(gradient_), image, k_, first_d_);
  }

  // Takes `length` positions from `begin` on through all steps. The whole warp must call it.
  // `carried` is laid out like dx.
  __device__ __forceinline__ void run(int64_t begin, int length, Real* carried) {
    const int step = plan_.positions_per_pass();
    const int own = lane_index() / plan_.subwarp_size;
    Batch batch{begin + own, length - own, step};
    Inputs next = fetch(batch, carried);
#pragma unroll 1
    for (; length > 0; length -= kBatch * step, batch = batch.next()) {
      const Inputs inputs = next;
      next = fetch(batch.next(), carried);
      Real x[kBatch];
      repeat<kBatch>([&](int n) { x[n] = widen(inputs.x[n]); });
      if (p_.is_nchw()) transpose_quad(x);
      Real results[kBatch];
      Real grad_x[kBatch];
      repeat<kBatch>(
          [&](int n) { process(x[n], inputs.given[n], batch.has(n), results[n], grad_x[n]); });
      if (is_backward(kTask) && p_.is_nchw()) transpose_quad(grad_x);
      repeat<kBatch>([&](int n) { grad_x[n] += inputs.carried[n]; });
      store(batch, results, grad_x, carried);
    }
  }

  // Adds up the sub-warps' sums and stores them. Those of a whole image are its E.
  __device__ __forceinline__ void store_sums(const Splits<Real>& splits, int64_t split) {
#pragma unroll 1
    for (int bit = plan_.subwarp_size; bit < kWarpSize; bit *= 2) {
      repeat<kFeatures>([&](int j) { pooled_[j] += __shfl_xor_sync(kAllLanes, pooled_[j], bit); });
      grad_scale_ += __shfl_xor_sync(kAllLanes, grad_scale_, bit);
      assignment_total_ += __shfl_xor_sync(kAllLanes, assignment_total_, bit);
    }
    if (lane_index() >= plan_.subwarp_size || !has_codeword_) return;
    if (!kAllSteps.has_weights)
      repeat<kFeatures>([&](int j) { pooled_[j] = assignment_total_ * gradient_[j]; });
    const int64_t row = split * p_.sizes.codewords + k_;
    if (p_.grad_scale && first_d_ == 0) splits.grad_scale[row] = grad_scale_;
    const auto write = [&]<typename Stored>(Stored* to) {
      repeat<kFeatures>([&](int j) { store_if(holds(j), to + j, narrow<Stored>(pooled_[j])); });
    };
    if (!is_backward(kTask) && splits.per_image == 1) {
      p_.encoded.with_pointer(write, image_, k_, first_d_);
    } else if (Steps::of(p_, kTask).pools) {
      write(splits.pooled + row * p_.sizes.features + first_d_);
    }
  }

 private:
  // This lane's positions in a batch.
  struct Batch {
    int64_t first;
    int remaining;  // in the split, from `first` on
    int step;

    [[nodiscard]] __device__ bool has(int n) const { return n * step < remaining; }
    [[nodiscard]] __device__ Batch next() const {
      return {first + kBatch * step, remaining - kBatch * step, step};
    }
  };

  // kBatch equally spaced elements of a tensor.
  struct Elements {
    int64_t offset;
    int64_t stride;
    int step;       // of the index along which they run
    int remaining;  // of that index

    // Calls visit(n, pointer, whether it is in bounds) for each.
    template <typename Element, typename Visit>
    __device__ __forceinline__ void for_each(Element* data, const Visit& visit) const {
      data += offset;
      repeat<kBatch>([&](int n) {
        visit(n, data, n * step < remaining);
        data += stride;
      });
    }
  };

  // Zeros stand for anything out of bounds.
  struct Inputs {
    T x[kBatch] = {};
    RawValue<T> given[kBatch];
    Real carried[kBatch] = {};
  };

  template <int kCount, typename Visit>
  __device__ __forceinline__ static void repeat(const Visit& visit) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) visit(n);
  }

  __device__ bool holds(int j) const {
    return has_codeword_ && first_d_ + j < static_cast<int>(p_.sizes.features);
  }
  __device__ bool has_grad_x() const { return is_backward(kTask) && p_.grad_x; }

  // This lane's elements of x or dx: its feature at four positions. In NCHW that would not
  // coalesce, so there it has four features at one position, and swaps them with its neighbours.
  __device__ Elements in_x(const Batch& batch, bool owns) const {
    const int along_positions = p_.is_nchw() ? kBatch : batch.remaining;
    return {x_.offset + batch.first * p_.x.strides[1], x_.stride, x_.step,
            owns && batch.has(quad_lane()) ? min(x_.remaining, along_positions) : 0};
  }
  // The same at position 0 of an endless image.
  __device__ Elements first_in_x() const {
    const int step = plan_.positions_per_pass();
    const int d = first_d_ + lane_index() % kFeatures - quad_lane();
    const int features = static_cast<int>(p_.sizes.features) - d;
    const int64_t offset = offset_of(p_.x.strides, image_, quad_lane() * step, d);
    if (p_.is_nchw()) return {offset, p_.x.strides[2], 1, features};
    return {offset, step * p_.x.strides[1], step, features > 0 ? INT_MAX : 0};
  }
  __device__ int quad_lane() const { return p_.is_nchw() ? lane_index() % kBatch : 0; }
  __device__ Elements in_grad_x(const Batch& batch) const {
    return in_x(batch, (lane_index() & (plan_.codeword_lanes - 1)) < kFeatures);
  }
  // From this lane's first entry on.
  __device__ static Elements in_table(const Batch& batch, int64_t stride, bool owns) {
    return {0, batch.step * stride, batch.step, owns ? batch.remaining : 0};
  }

  __device__ __forceinline__ Inputs fetch(const Batch& batch, const Real* carried) const {
    Inputs inputs;
    in_x(batch, true).for_each(p_.x.data, [&](int n, const T* from, bool exists) {
      load_if(exists, inputs.x[n], from);
    });
    const auto read = [&](const auto* first) {
      in_table(batch, p_.given_table.stride(1), has_codeword_)
          .for_each(first, [&](int n, const auto* from, bool exists) {
            inputs.given[n].set(load_or_zero(exists, from));
          });
    };
    if (kReadsTable) p_.given_table.with_pointer(read, image_, batch.first, k_);
    if (has_grad_x() && !is_first_chunk_) {
      in_grad_x(batch).for_each(carried, [&](int n, const Real* from, bool exists) {
        load_if(exists, inputs.carried[n], from);
      });
    }
    return inputs;
  }

  __device__ __forceinline__ void store(const Batch& batch, const Real (&results)[kBatch],
                                        const Real (&grad_x)[kBatch], Real* carried) const {
    const auto write = [&]<typename Stored>(Stored* data, const Elements& elements,
                                            const Real(&values)[kBatch]) {
      elements.for_each(data, [&](int n, Stored* to, bool exists) {
        store_if(exists, to, narrow<Stored>(values[n]));
      });
    };
    const auto write_results = [&](auto* first) {
      write(first, in_table(batch, p_.result_table.stride(1), has_codeword_ && first_d_ == 0),
            results);
    };
    if (writes_table(kTask)) p_.result_table.with_pointer(write_results, image_, batch.first, k_);
    if (!has_grad_x()) return;
    is_last_chunk_ ? write(p_.grad_x.data, in_grad_x(batch), grad_x)
                   : write(carried, in_grad_x(batch), grad_x);
  }

  // One pass. It computes every result of the task, since branches would cost more than they save.
  __device__ __forceinline__ void process(Real own_x, const RawValue<T>& given, bool in_split,
                                          Real& result, Real& grad_x) {
    Real residual[kFeatures];
    Real projection = 0;
    repeat<kFeatures>([&](int j) {
      residual[j] = __shfl_sync(kAllLanes, own_x, j, kFeatures) - codeword_[j];
      projection += residual[j] * (kAllSteps.has_gradient ? gradient_[j] : residual[j]);
    });
    if (kAllSteps.projects)
      projection = sum_between<kFeatures>(plan_.codeword_lanes, plan_.subwarp_size, projection);

    DirectRow<Real, kFeatures> row{plan_.codeword_lanes, has_codeword_, scale_, projection,
                                   given.get(p_.given_table.is_narrow())};
    weigh(kTask, row);
    result = row.result;
    const bool counts = in_split && has_codeword_;
    const Real weight = counts ? row.own_weight : 0;
    const Real assignment = counts ? row.own_assignment : 0;
    grad_scale_ += counts ? row.own_grad_scale : 0;
    if (!kAllSteps.has_weights) assignment_total_ += assignment;

    Real terms[kFeatures];
    repeat<kFeatures>([&](int j) {
      terms[j] = kAllSteps.has_weights ? weight * residual[j] : assignment * gradient_[j];
      if (kTask == Task::kEncodeBackward) terms[j] += assignment * gradient_[j];
      if (kAllSteps.has_weights) pooled_[j] += terms[j];
    });
    grad_x = is_backward(kTask)
                 ? sum_between<kFeatures>(kFeatures, plan_.codeword_lanes, reduce_scatter(terms))
                 : 0;
  }

  const Params<T>& p_;
  const DirectPlan& plan_;
  int64_t image_;
  int64_t k_;
  int first_d_;
  Elements x_;
  bool has_codeword_;
  bool is_first_chunk_;
  bool is_last_chunk_;
  Real scale_;
  Real codeword_[kFeatures] = {};
  Real gradient_[kFeatures] = {};
  Real pooled_[kFeatures] = {};
  Real assignment_total_ = 0;
  Real grad_scale_ = 0;
};

template <typename T, Task kTask, int kFeatures>
__global__ void __launch_bounds__(kDirectThreads)
    direct_kernel(const Params<T> p, const DirectPlan plan, const Splits<Compute<T>> splits,
                  Compute<T>* carried) {
  // The shuffle tells the compiler that the branches below are uniform.
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  const int64_t split = int64_t{blockIdx.x} * (kDirectThreads / kWarpSize) + warp;
  if (split >= splits.count) return;
  const int64_t image = splits.image(split);
  const int64_t begin = splits.begin(split);
  const auto length = static_cast<int>(splits.end(split, p.sizes) - begin);
#pragma unroll 1
  for (int64_t first_k = 0; first_k < p.sizes.codewords; first_k += kWarpSize) {
    DirectLane<T, kTask, kFeatures> lane(p, plan, image, first_k);
    lane.run(begin, length, carried);
    if (Steps::of(kTask).pools) lane.store_sums(splits, split);
  }
}

}  // namespace encoding_ops::kernels::encoding
