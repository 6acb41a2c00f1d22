// Every kernel of this family is a *sweep* over (N, C, L) tensors: reduce each channel to a total
// (totals.h), then map each element with coefficients that depend on that total. Either half may be
// left out. cpu/sweep.h and gpu/sweep.cuh move the data. A *pass* holds the arithmetic, in
// functions that they call in this order:
//
//   struct Pass : Sweep<T, inputs, summed inputs, outputs> {
//     template <typename Real> using Total = ...;   Sums or CentralMoments
//     load(channel) -> Coefficients                 only loads, so that a GPU thread does not stall
//     prepare(coefficients&)                        derives what summing needs
//     factors(coefficients, in) -> Factors          a and b, of which Σa and Σab are taken
//     given_total(channel, coefficients) -> Total   replaces the reduction when `sums` is false
//     finish(coefficients&, total)                  completes the coefficients
//     map(coefficients, in, out)                    computes the outputs
//     record(channel, coefficients, total)          writes per-channel results, once
//   };
//
// map() and record() may come in either order. factors() and map() are templates over `Vec`, which
// is Simd on the CPU and ThreadVector on the GPU.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/integer.h"
#include "kernels/core/view.h"
#include "kernels/syncbn/totals.h"

namespace encoding_ops::kernels::syncbn {

// A dense tensor is `rows` x `channels` x `length` in memory. In NCHW that is N x C x HW. NHWC and
// (N, C) tensors have length 1, with a row for each pixel.
struct Geometry {
  int64_t rows = 0;
  int64_t channels = 0;
  int64_t length = 0;

  // `view` is (N, C, L), contiguous or channels-last.
  template <typename T>
  static Geometry of(const View<T, 3>& view) {
    const auto [batch, channels, length] = view.sizes;
    if (channels == 1) return {1, 1, batch * length};
    if (view.strides[1] == 1) return {batch * length, channels, 1};
    return {batch, channels, length};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE bool is_nhwc() const { return length == 1; }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t per_channel() const { return rows * length; }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t elements() const { return per_channel() * channels; }
};

// The constants of one channel, or vectors of them. A pass uses those that it needs.
template <typename Value>
struct Coefficients {
  Value centre;       // subtracted from the input; while summing CentralMoments, the pivot
  Value inverse_std;  // turns the centred input into x̂
  Value scale;        // weight / σ
  Value bias;
  Value dx_offset;  // dx has the term dx_offset + dx_slope * centred input
  Value dx_slope;
  Value running_mean;
  Value running_var;

  // Calls visit(field, other.field) for each field that factors() or map() may read.
  template <typename Other, typename Visit>
  ENCODING_HOST_DEVICE void zip(const Coefficients<Other>& other, Visit visit) {
    visit(centre, other.centre);
    visit(inverse_std, other.inverse_std);
    visit(scale, other.scale);
    visit(bias, other.bias);
    visit(dx_offset, other.dx_offset);
    visit(dx_slope, other.dx_slope);
  }
};

// Element i of each vector comes from channels[i * stride]. A stride of 0 broadcasts.
template <typename Vec>
ENCODING_HOST_DEVICE Coefficients<Vec> vectorize(const Coefficients<typename Vec::Scalar>* channels,
                                                 int stride) {
  Coefficients<Vec> result{};
  if (stride == 0) {
    result.zip(*channels, [](Vec& field, auto value) { field = value; });
    return result;
  }
  ENCODING_UNROLL
  for (int i = 0; i < Vec::kLanes; ++i, channels += stride) {
    result.zip(*channels, [i](Vec& field, auto value) { field.set(i, value); });
  }
  return result;
}

template <typename Vec>
struct Factors {
  Vec a;
  Vec b;
};

// The data of a sweep. All tensors are laid out alike; absent ones are null, and absent inputs
// come last. An output may be the same tensor as an input. A pass with no summed inputs needs no
// factors(), one with no outputs no map(), and the other functions default to doing nothing.
template <typename T, int kInputCount, int kSummedInputCount, int kOutputCount>
struct Sweep {
  using Element = T;
  using Real = Compute<T>;
  static constexpr int kInputs = kInputCount;
  static constexpr int kSummedInputs = kSummedInputCount;  // only map() reads the others
  static constexpr int kOutputs = kOutputCount;

  Geometry geometry;
  const T* inputs[kInputs] = {};
  T* outputs[kOutputs > 0 ? kOutputs : 1] = {};
  bool sums = false;
  bool maps = false;

  [[nodiscard]] int inputs_to_read() const {
    return static_cast<int>(std::count_if(inputs, inputs + (maps ? kInputs : kSummedInputs),
                                          [](const T* data) { return data != nullptr; }));
  }

  [[nodiscard]] bool aligned_to(int bytes) const {
    const auto aligned = [=](const T* data) { return is_aligned(data, bytes); };
    return std::ranges::all_of(inputs, aligned) && std::ranges::all_of(outputs, aligned);
  }

  // Calls loop() once. An override unswitches the loop by hand: it tests its flags and calls loop()
  // from several places, so each inlined copy is compiled without the branches on those flags.
  template <typename Loop>
  ENCODING_HOST_DEVICE void unswitch(const Loop& loop) const {
    loop();
  }
  [[nodiscard]] ENCODING_HOST_DEVICE Coefficients<Real> load(int64_t /*channel*/) const {
    return {};
  }
  ENCODING_HOST_DEVICE void prepare(Coefficients<Real>& /*c*/) const {}
  [[nodiscard]] ENCODING_HOST_DEVICE Sums<Real> given_total(int64_t /*channel*/,
                                                            const Coefficients<Real>& /*c*/) const {
    return {};
  }
  ENCODING_HOST_DEVICE void finish(Coefficients<Real>& /*c*/, const Sums<Real>& /*total*/) const {}
  ENCODING_HOST_DEVICE void record(int64_t /*channel*/, const Coefficients<Real>& /*c*/,
                                   const Sums<Real>& /*total*/) const {}
};

}  // namespace encoding_ops::kernels::syncbn
