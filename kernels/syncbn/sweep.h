// Every kernel of this family is a sweep over (N, C, L) tensors: total something per channel, then
// map each element with coefficients that depend on its channel's total. Either half may be left
// out. cpu/sweep.h and gpu/sweep.cuh move the data; a *pass* holds the arithmetic:
//
//   struct Pass : Sweep<T, inputs, summed inputs, outputs> {
//     template <typename Real> using Total = ...;   Sums or Spread
//     load(channel) -> Coefficients                 reads parameters, and must not wait for them
//     prepare(coefficients&)                        derives what summing needs
//     factors(coefficients, in) -> Factors          a and b, of which Σa and Σab are taken
//     given_total(channel, coefficients) -> Total   stands in when `sums` is false
//     finish(coefficients&, total)                  completes the coefficients
//     record(channel, coefficients, total)          writes per-channel results, once
//     map(coefficients, in, out)
//   };
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/integer.h"
#include "kernels/core/view.h"
#include "kernels/syncbn/totals.h"

namespace encoding_ops::kernels::syncbn {

// A dense tensor is `rows` x `channels` x `length` in memory. Channels-last and (N, C) tensors
// have length 1, with a row for each pixel.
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

  [[nodiscard]] ENCODING_HOST_DEVICE bool interleaved() const { return length == 1; }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t per_channel() const { return rows * length; }
  [[nodiscard]] ENCODING_HOST_DEVICE int64_t elements() const { return per_channel() * channels; }
};

// The constants of one channel, or of one channel per lane. A pass uses those that it needs.
template <typename Value>
struct Coefficients {
  Value centre;       // subtracted from the input; while summing a Spread, the pivot
  Value inverse_std;  // turns the centred input into x̂
  Value scale;        // weight / σ
  Value bias;
  Value offset;  // the input's gradient has the term offset + tilt * centred input
  Value tilt;
  Value running_mean;
  Value running_var;

  // Calls visit(mine, theirs) for each field that factors() or map() may read.
  template <typename Other, typename Visit>
  ENCODING_HOST_DEVICE void zip(const Coefficients<Other>& other, Visit visit) {
    visit(centre, other.centre);
    visit(inverse_std, other.inverse_std);
    visit(scale, other.scale);
    visit(bias, other.bias);
    visit(offset, other.offset);
    visit(tilt, other.tilt);
  }
};

// Lane i gets channels[i * stride]; a stride of 0 broadcasts.
template <typename Pack>
ENCODING_HOST_DEVICE Coefficients<Pack> spread_over_lanes(
    const Coefficients<typename Pack::Scalar>* channels, int stride) {
  Coefficients<Pack> result{};
  if (stride == 0) {
    result.zip(*channels, [](Pack& field, auto value) { field = value; });
    return result;
  }
  ENCODING_UNROLL
  for (int lane = 0; lane < Pack::kLanes; ++lane, channels += stride) {
    result.zip(*channels, [lane](Pack& field, auto value) { field.set(lane, value); });
  }
  return result;
}

template <typename Pack>
struct Factors {
  Pack a;
  Pack b;
};

// The data of a sweep. All tensors are laid out alike; absent ones are null, and absent inputs
// come last. An output may be the same tensor as an input. A pass with no summed inputs needs no
// factors(), one with no outputs no map(), and the other functions default to doing nothing.
template <typename T, int kInputCount, int kSummedInputCount, int kOutputCount>
struct Sweep {
  using Element = T;
  using Real = Compute<T>;
  static constexpr int kInputs = kInputCount;
  static constexpr int kSummedInputs = kSummedInputCount;  // the rest only map() reads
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

  // Calls loop() once. An override tests its flags first and calls it from several places: each
  // copy is then compiled without the branches that the tests have settled.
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
