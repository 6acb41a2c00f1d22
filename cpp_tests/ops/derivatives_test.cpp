// Higher derivatives and forward mode need no Python.
#include <torch/csrc/autograd/autograd.h>

#include "encoding_ops/encoding_ops.h"
#include "on_each_device.h"

namespace encoding_ops {
namespace {

class Derivatives : public OnEachDevice {
 protected:
  static at::Tensor gradient(const at::Tensor& output, const at::Tensor& input) {
    return torch::autograd::grad({output.sum()}, {input}, {}, true, /*create_graph=*/true).front();
  }

  static at::Tensor pixel(const std::vector<float>& channels) {
    return vector(channels).view({1, -1, 1, 1}).requires_grad_();
  }
};
RUN_ON_EACH_DEVICE(Derivatives);

// The Hessian of |x| is (I - x x^T / |x|^2) / |x|.
TEST_P(Derivatives, SecondFromAComposite) {
  const at::Tensor x = pixel({3, 4});
  EXPECT_TRUE(near(gradient(gradient(channelnorm(x), x).select(1, 0), x), {0.128, -0.096}));
}

TEST_P(Derivatives, SecondFromTheKernelsOfABilinearOperator) {
  const at::Tensor first = pixel({1, 2});
  const at::Tensor second = pixel({3, 4});
  const at::Tensor slope = gradient(correlation(first, second), first);
  EXPECT_TRUE(near(gradient(slope.square(), second), {6, 8}));
}

// Two values a apart become -f(a) and f(a), where f(a) = a / sqrt(a^2 + 4 eps).
TEST_P(Derivatives, SecondThroughBatchStatistics) {
  const at::Tensor x = column({0, 1}).requires_grad_();
  const at::Tensor y = syncbn_forward(x, {}, {}, {}, {}, {.eps = 0.75});
  EXPECT_TRUE(near(gradient(gradient(y[1], x)[1], x), {0.28125, -0.28125}));
}

TEST_P(Derivatives, ForwardMode) {
  const uint64_t level = torch::autograd::forward_ad::enter_dual_level();
  const auto in_level = static_cast<int64_t>(level);
  const at::Tensor dual = at::_make_dual(pixel({3, 4}).detach(), pixel({1, 0}).detach(), in_level);
  const at::Tensor tangent = channelnorm(dual)._fw_grad(level);
  torch::autograd::forward_ad::exit_dual_level(level);
  EXPECT_TRUE(near(tangent, {0.6}));
}

}  // namespace
}  // namespace encoding_ops
