// Per-channel E[x] and E[x²]: parameters, launchers and the two passes (sweep.h). Forward only
// sums. Backward only maps: dx = (d mean + 2x * d mean_square) / n, with n values in a channel.
//
// The (N, C, L) views of one call are dense and have the same strides, contiguous or
// channels-last. Results always repeat bit for bit.
#pragma once

#include "kernels/core/context.h"
#include "kernels/syncbn/sweep.h"
#include "kernels/syncbn/totals.h"

namespace encoding_ops::kernels::syncbn {

template <typename T>
struct MomentsParams {
  View<const T, 3> input;
  View<Compute<T>, 1> mean;
  View<Compute<T>, 1> mean_square;
};

template <typename T>
struct MomentsBackwardParams {
  View<const Compute<T>, 1> grad_mean;
  View<const Compute<T>, 1> grad_mean_square;
  View<const T, 3> input;
  View<T, 3> grad_input;
};

template <typename T>
void moments(const CpuContext& context, const MomentsParams<T>& params);
template <typename T>
void moments(const CudaContext& context, const MomentsParams<T>& params);
template <typename T>
void moments_backward(const CpuContext& context, const MomentsBackwardParams<T>& params);
template <typename T>
void moments_backward(const CudaContext& context, const MomentsBackwardParams<T>& params);

template <typename T>
class MomentsPass : public Sweep<T, 1, 1, 0> {
 public:
  using Real = Compute<T>;
  template <typename Number>
  using Total = Sums<Number>;

  explicit MomentsPass(const MomentsParams<T>& params)
      : Sweep<T, 1, 1, 0>{
            .geometry = Geometry::of(params.input), .inputs = {params.input.data}, .sums = true},
        p_(params) {}

  template <typename Vec>
  [[nodiscard]] ENCODING_HOST_DEVICE Factors<Vec> factors(const Coefficients<Vec>& /*c*/,
                                                          const Vec* in) const {
    return {in[0], in[0]};
  }

  ENCODING_HOST_DEVICE void record(int64_t channel, const Coefficients<Real>& /*c*/,
                                   const Sums<Real>& total) const {
    const auto count = static_cast<Real>(this->geometry.per_channel());
    p_.mean(channel) = count == 0 ? 0 : total.sum_a / count;
    p_.mean_square(channel) = count == 0 ? 0 : total.sum_ab / count;
  }

 private:
  MomentsParams<T> p_;
};

template <typename T>
class MomentsBackwardPass : public Sweep<T, 1, 0, 1> {
 public:
  using Real = Compute<T>;
  template <typename Number>
  using Total = Sums<Number>;

  explicit MomentsBackwardPass(const MomentsBackwardParams<T>& params)
      : Sweep<T, 1, 0, 1>{.geometry = Geometry::of(params.input),
                          .inputs = {params.input.data},
                          .outputs = {params.grad_input.data},
                          .maps = true},
        p_(params) {}

  [[nodiscard]] ENCODING_HOST_DEVICE Coefficients<Real> load(int64_t channel) const {
    Coefficients<Real> c{};
    c.dx_offset = p_.grad_mean(channel);
    c.dx_slope = p_.grad_mean_square(channel);
    return c;
  }

  ENCODING_HOST_DEVICE void prepare(Coefficients<Real>& c) const {
    const auto count = static_cast<Real>(this->geometry.per_channel());
    c.dx_offset /= count;
    c.dx_slope *= 2 / count;
  }

  template <typename Vec>
  ENCODING_HOST_DEVICE void map(const Coefficients<Vec>& c, const Vec* in, Vec* out) const {
    out[0] = multiply_add(in[0], c.dx_slope, c.dx_offset);
  }

 private:
  MomentsBackwardParams<T> p_;
};

}  // namespace encoding_ops::kernels::syncbn
