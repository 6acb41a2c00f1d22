// The gradients of forward_pass.h, as a sweep (sweep.h). With g = dy * f'(z), x̂ = (x − μ) / σ and
// n values in a channel, it sums Σg and Σg(x − μ), and then
//
//   d bias = Σg      d weight = Σgx̂      d residual = g
//   dx = weight / σ * (g − Σg / n − x̂ * Σgx̂ / n)      in evaluation, weight / σ * g
//
// In a process group, dx takes n and the sums over all ranks. The gradients of weight and bias take
// this rank's sums alone.
#pragma once

#include "kernels/syncbn/sweep.h"
#include "kernels/syncbn/syncbn.h"

namespace encoding_ops::kernels::syncbn {

template <typename T>
class BackwardPass : public Sweep<T, 3, 3, 2> {
  static constexpr int kGradOutput = 0;
  static constexpr int kInput = 1;
  static constexpr int kOutputOrResidual = 2;
  static constexpr int kGradInput = 0;
  static constexpr int kGradResidual = 1;

 public:
  using Real = Compute<T>;
  template <typename Number>
  using Total = Sums<Number>;

  explicit BackwardPass(const BackwardParams<T>& params)
      : Sweep<T, 3, 3, 2>{.geometry = Geometry::of(params.input),
                          .inputs = {params.grad_output.data, params.input.data,
                                     params.output ? params.output.data : params.residual.data},
                          .outputs = {params.grad_input.data, params.grad_residual.data},
                          .sums = needs_sums(params),
                          .maps = params.layer.phase != Phase::kBeforeExchange &&
                                  (params.grad_input || params.grad_residual)},
        p_(params) {}

  template <typename Loop>
  ENCODING_HOST_DEVICE void unswitch(const Loop& loop) const {
    const bool no_residual = !p_.output && !p_.residual &&
                             this->inputs[kOutputOrResidual] == nullptr &&
                             this->outputs[kGradResidual] == nullptr;
    const bool has_input = this->inputs[kInput] != nullptr && this->outputs[kGradInput] != nullptr;
    p_.layer.activation.unswitch(
        no_residual && has_input && p_.layer.training && !p_.layer.in_place, loop);
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Coefficients<Real> load(int64_t channel) const {
    Coefficients<Real> c{};
    c.centre = p_.statistics(kMeanRow, channel);
    c.inverse_std = p_.statistics(kInverseStdRow, channel);
    c.scale = p_.layer.weight.get_or(1, channel);
    c.bias = p_.layer.bias.get(channel);
    return c;
  }

  ENCODING_HOST_DEVICE void prepare(Coefficients<Real>& c) const {
    const Real weight = p_.layer.effective_weight(c.scale);
    c.scale = weight * c.inverse_std;
    if (p_.layer.in_place) {  // x was overwritten, so x̂ is computed as (z − bias) / weight
      c.centre = c.bias;
      c.inverse_std = 1 / weight;
    }
  }

  // a is g, and b is the centred input.
  template <typename Vec>
  [[nodiscard]] ENCODING_HOST_DEVICE Factors<Vec> factors(const Coefficients<Vec>& c,
                                                          const Vec* in) const {
    const Activation<Real>& activation = p_.layer.activation;
    if (p_.layer.in_place) {
      return {activation.backward_from_output(in[kGradOutput], in[kInput]),
              activation.template invert<T>(in[kInput]) - c.centre};
    }
    const Vec centred = in[kInput] - c.centre;
    if (p_.output) {
      return {activation.backward_from_output(in[kGradOutput], in[kOutputOrResidual]), centred};
    }
    // The same operations as in forward, so that z falls on the same side of zero.
    Vec z = multiply_add(centred, c.scale, c.bias);
    if (p_.residual) z = z + in[kOutputOrResidual];
    return {activation.backward(in[kGradOutput], z), centred};
  }

  [[nodiscard]] ENCODING_HOST_DEVICE Sums<Real> given_total(int64_t channel,
                                                            const Coefficients<Real>& /*c*/) const {
    return exchanged() ? p_.layer.exchange.sums(channel) : Sums<Real>{};
  }

  ENCODING_HOST_DEVICE void finish(Coefficients<Real>& c, const Sums<Real>& total) const {
    const Real count = exchanged()
                           ? static_cast<Real>(p_.layer.exchange.count(Direction::kBackward))
                           : static_cast<Real>(this->geometry.per_channel());
    const Real factor = -c.scale / count;
    c.dx_offset = factor * total.sum_a;
    c.dx_slope = factor * (total.sum_ab * c.inverse_std) * c.inverse_std;
  }

  ENCODING_HOST_DEVICE void record(int64_t channel, const Coefficients<Real>& c,
                                   const Sums<Real>& total) const {
    if (!this->sums) return p_.layer.exchange.remember_mismatch(Direction::kBackward);
    const int64_t count = this->geometry.per_channel();
    // An empty rank's gradient is 0 even if another rank made σ NaN.
    p_.grad_weight.set(count == 0 ? 0 : total.sum_ab * c.inverse_std, channel);
    p_.grad_bias.set(total.sum_a, channel);
    if (p_.layer.phase == Phase::kBeforeExchange) p_.layer.exchange.put(channel, count, total);
  }

  template <typename Vec>
  ENCODING_HOST_DEVICE void map(const Coefficients<Vec>& c, const Vec* in, Vec* out) const {
    const auto [g, centred] = factors(c, in);
    out[kGradInput] = p_.layer.training
                          ? multiply_add(g, c.scale, multiply_add(centred, c.dx_slope, c.dx_offset))
                          : g * c.scale;
    out[kGradResidual] = g;
  }

 private:
  static bool needs_sums(const BackwardParams<T>& params) {
    if (params.layer.phase != Phase::kWhole) return params.layer.phase == Phase::kBeforeExchange;
    return params.grad_weight || params.grad_bias || (params.layer.training && params.grad_input);
  }

  [[nodiscard]] ENCODING_HOST_DEVICE bool exchanged() const {
    return p_.layer.phase == Phase::kAfterExchange;
  }

  BackwardParams<T> p_;
};

}  // namespace encoding_ops::kernels::syncbn
