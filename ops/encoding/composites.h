// encode, scaled_l2 and aggregate in stock operators (ops/core/composite.h), by matrix products.
//
// Their gradients are written out too. vmap cannot fold a sum over the batch, as the gradient of
// the codewords is, and autograd is not available inside a batching rule.
#pragma once

#include <ATen/ops/linear.h>

#include <tuple>

#include "ops/core/composite.h"

namespace encoding_ops::ops::composite {

// The (B, N, K, D) residuals x - c, which are never formed.
class Residuals {
 public:
  struct Gradients {
    Tensor x;
    Tensor codewords;
    Tensor other;  // of the scale or the assignments
  };

  // x is (B, N, D). Both are moved to the codewords' mean, or a common offset would cancel.
  Residuals(const Tensor& x, const Tensor& codewords) : codewords_(widened(codewords, x)) {
    const Tensor mean = codewords_.detach().sum(0) / codewords.sym_size(0).max(1);
    x_ = widened(x) - mean;
    codewords_ = codewords_ - mean;
  }

  // x is (B, D, *).
  static Residuals of_map(const Tensor& x, const Tensor& codewords) {
    return {x.flatten(2).transpose(1, 2), codewords};
  }

  [[nodiscard]] Tensor distances() const {
    return (x_ * x_).sum(2, /*keepdim=*/true) - at::linear(x_, codewords_) * 2 +
           (codewords_ * codewords_).sum(1);
  }

  [[nodiscard]] Tensor aggregate(const Tensor& assignments) const {
    return assignments.transpose(1, 2).bmm(x_) - assignments.sum(1).unsqueeze(2) * codewords_;
  }

  [[nodiscard]] Gradients scaled_l2_backward(const Tensor& grad, const Tensor& scale) const {
    const Tensor weights = grad * scale * 2;
    return {.x = weights.sum(2, /*keepdim=*/true) * x_ - weights.matmul(codewords_),
            .codewords = -aggregate(weights).sum(0),
            .other = (grad * distances()).sum(Dims{0, 1})};
  }

  [[nodiscard]] Gradients aggregate_backward(const Tensor& grad, const Tensor& assignments) const {
    return {.x = assignments.bmm(grad),
            .codewords = -(grad * assignments.sum(1).unsqueeze(2)).sum(0),
            .other = x_.bmm(grad.transpose(1, 2)) - (grad * codewords_).sum(2).unsqueeze(1)};
  }

 private:
  Tensor x_;
  Tensor codewords_;
};

inline Tensor as_result(const Tensor& result, const Tensor& x, bool wide) {
  return wide ? result : result.to(x.scalar_type());
}

inline std::tuple<Tensor, Tensor> encode_train(const Tensor& x, const Tensor& codewords,
                                               const Tensor& scale, bool wide) {
  const Residuals residuals = Residuals::of_map(x, codewords);
  const Tensor distances = residuals.distances();
  const Tensor assignments = (distances * widened(scale, x)).softmax(2);
  return {as_result(residuals.aggregate(assignments), x, wide), distances};
}

template <bool kWide>
Tensor encode(const Tensor& x, const Tensor& codewords, const Tensor& scale) {
  return std::get<0>(encode_train(x, codewords, scale, kWide));
}

template <bool kWide>
Tensor scaled_l2(const Tensor& x, const Tensor& codewords, const Tensor& scale) {
  return as_result(Residuals(x, codewords).distances() * widened(scale, x), x, kWide);
}

template <bool kWide>
Tensor aggregate(const Tensor& assignments, const Tensor& x, const Tensor& codewords) {
  return as_result(Residuals(x, codewords).aggregate(widened(assignments, x)), x, kWide);
}

// Each gradient in its argument's shape and dtype, or undefined if it is not wanted.
inline std::tuple<Tensor, Tensor, Tensor> as_gradients(const std::array<Tensor, 3>& gradients,
                                                       const std::array<Tensor, 3>& arguments,
                                                       std::array<bool, 3> wanted) {
  const auto one = [&](size_t i) {
    if (!wanted[i]) return Tensor();
    return gradients[i].reshape_symint(arguments[i].sym_sizes()).to(arguments[i].scalar_type());
  };
  return {one(0), one(1), one(2)};
}

inline auto encode_backward(const Tensor& grad_output, const Tensor& x, const Tensor& codewords,
                            const Tensor& scale, const Tensor& /*distances*/,
                            std::array<bool, 3> wanted) {
  const Residuals residuals = Residuals::of_map(x, codewords);
  const Tensor assignments = (residuals.distances() * widened(scale, x)).softmax(2);
  const auto outer = residuals.aggregate_backward(widened(grad_output, x), assignments);
  const Tensor of_logits =
      assignments * (outer.other - (assignments * outer.other).sum(2, /*keepdim=*/true));
  const auto inner = residuals.scaled_l2_backward(of_logits, widened(scale, x));
  return as_gradients(
      {(outer.x + inner.x).transpose(1, 2), outer.codewords + inner.codewords, inner.other},
      {x, codewords, scale}, wanted);
}

inline auto scaled_l2_backward(const Tensor& grad_output, const Tensor& x, const Tensor& codewords,
                               const Tensor& scale, std::array<bool, 3> wanted) {
  const auto of =
      Residuals(x, codewords).scaled_l2_backward(widened(grad_output, x), widened(scale, x));
  return as_gradients({of.x, of.codewords, of.other}, {x, codewords, scale}, wanted);
}

inline auto aggregate_backward(const Tensor& grad_output, const Tensor& assignments,
                               const Tensor& x, const Tensor& codewords,
                               std::array<bool, 3> wanted) {
  const auto of =
      Residuals(x, codewords).aggregate_backward(widened(grad_output, x), widened(assignments, x));
  return as_gradients({of.other, of.x, of.codewords}, {assignments, x, codewords}, wanted);
}

}  // namespace encoding_ops::ops::composite
