// The forward pass of batch normalization, as a sweep (sweep.h):
//
//   z = (x − μ) * weight / σ + bias + residual,   σ = sqrt(variance + eps)
//   y = f(z)
//
// In training, μ and the variance are those of the batch, over all ranks of a process group. In
// evaluation they are the running statistics, and nothing is summed.
#pragma once

#include <cmath>

#include "kernels/syncbn/sweep.h"
#include "kernels/syncbn/syncbn.h"

namespace encoding_ops::kernels::syncbn {

template <typename T>
class ForwardPass : public Sweep<T, 2, 1, 1> {
  static constexpr int kInput = 0;
  static constexpr int kResidual = 1;

 public:
  using Real = Compute<T>;
  template <typename Number>
  using Total = CentralMoments<Number>;

  explicit ForwardPass(const ForwardParams<T>& params)
      : Sweep<T, 2, 1, 1>{
            .geometry = Geometry::of(params.input),
            .inputs = {params.input.data, params.residual.data},
            .outputs = {params.output.data},
            .sums = params.layer.training && params.layer.phase != Phase::kAfterExchange,
            .maps = params.layer.phase != Phase::kBeforeExchange},
        p_(params) {}

  template <typename Loop>
  ENCODING_HOST_DEVICE void unswitch(const Loop& loop) const {
    p_.layer.activation.unswitch(this->inputs[kResidual] == nullptr && this->outputs[0] != nullptr,
                                 loop);
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Coefficients<Real> load(int64_t channel) const {
    Coefficients<Real> c{};
    c.scale = p_.layer.weight.get_or(1, channel);
    c.bias = p_.layer.bias.get(channel);
    c.running_mean = p_.running_mean.get(channel);
    c.running_var = p_.running_var.get(channel);
    return c;
  }

  template <typename Vec>
  [[nodiscard]] ENCODING_HOST_DEVICE Factors<Vec> factors(const Coefficients<Vec>& c,
                                                          const Vec* in) const {
    const Vec centred = in[kInput] - c.centre;
    return {centred, centred};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE CentralMoments<Real> given_total(
      int64_t channel, const Coefficients<Real>& c) const {
    if (p_.layer.training) return p_.layer.exchange.moments(channel);
    return {1, c.running_mean, c.running_var};
  }

  ENCODING_HOST_DEVICE void finish(Coefficients<Real>& c, const CentralMoments<Real>& total) const {
    c.centre = total.mean;
    c.inverse_std = total.count == 0 ? 0 : 1 / std::sqrt(total.m2 / total.count + p_.eps);
    c.scale = p_.layer.effective_weight(c.scale) * c.inverse_std;
  }

  ENCODING_HOST_DEVICE void record(int64_t channel, const Coefficients<Real>& c,
                                   const CentralMoments<Real>& total) const {
    if (p_.layer.phase == Phase::kBeforeExchange) {
      p_.layer.exchange.put(channel, this->geometry.per_channel(), total);
      return;
    }
    p_.statistics(kMeanRow, channel) = c.centre;
    p_.statistics(kInverseStdRow, channel) = c.inverse_std;
    p_.layer.exchange.remember_mismatch(Direction::kForward);
    // Unsigned, so that no value of the count can overflow.
    if (channel == 0 && p_.num_batches_tracked != nullptr)
      ++*reinterpret_cast<uint64_t*>(p_.num_batches_tracked);
    // The count is NaN if the ranks are out of step.
    if (!p_.layer.training || !p_.running_mean || !(total.count > 0)) return;

    const Real divisor = p_.unbiased && total.count > 1 ? total.count - 1 : total.count;
    p_.running_mean.set(blend(c.running_mean, total.mean), channel);
    p_.running_var.set(blend(c.running_var, total.m2 / divisor), channel);
  }

  template <typename Vec>
  ENCODING_HOST_DEVICE void map(const Coefficients<Vec>& c, const Vec* in, Vec* out) const {
    Vec z = multiply_add(in[kInput] - c.centre, c.scale, c.bias);
    if (this->inputs[kResidual] != nullptr) z = z + in[kResidual];
    out[0] = p_.layer.activation.apply(z);
  }

 private:
  [[nodiscard]] ENCODING_HOST_DEVICE Real blend(Real running, Real batch) const {
    return (1 - p_.momentum) * running + p_.momentum * batch;
  }

  ForwardParams<T> p_;
};

}  // namespace encoding_ops::kernels::syncbn
