#include <ATen/autocast_mode.h>

#include "encoding_ops/encoding_ops.h"
#include "on_each_device.h"

namespace encoding_ops {
namespace {

class Encoding : public OnEachDevice {};
RUN_ON_EACH_DEVICE(Encoding);

// One position halfway between two codewords, so each gets half of it.
TEST_P(Encoding, EncodesWithGradients) {
  const at::Tensor x = vector({1}).view({1, 1, 1}).requires_grad_();
  const at::Tensor codewords = column({0, 2}).requires_grad_();
  const at::Tensor scale = vector({-1, -1}).requires_grad_();
  const at::Tensor encoded = encode(x, codewords, scale);
  encoded.sum().backward();
  EXPECT_TRUE(near(encoded, {0.5, -0.5}));
  EXPECT_TRUE(near(x.grad(), {-1}));
  EXPECT_TRUE(near(codewords.grad(), {0.5, 0.5}));
  EXPECT_TRUE(near(scale.grad(), {0.5, -0.5}));
}

TEST_P(Encoding, MeasuresDistancesFarFromZero) {
  const at::Tensor x = vector({3000.5}).view({1, 1, 1}).requires_grad_();
  const at::Tensor logits = scaled_l2(x, column({3000, 3002}), vector({1, -2}));
  logits.sum().backward();
  EXPECT_TRUE(near(logits, {0.25, -4.5}));
  EXPECT_TRUE(near(x.grad(), {7}));
}

TEST_P(Encoding, Aggregates) {
  const at::Tensor assignments = vector({2, -1}).view({1, 2, 1}).requires_grad_();
  const at::Tensor encoded = aggregate(assignments, vector({4, 6}).view({1, 2, 1}), column({1}));
  encoded.sum().backward();
  EXPECT_TRUE(near(encoded, {1}));
  EXPECT_TRUE(near(assignments.grad(), {3, 5}));
}

TEST_P(Encoding, AutocastGivesFloat32) {
  const at::Tensor x = vector({1}).view({1, 1, 1}).to(at::kHalf).expand({1, 1, 70000});
  at::autocast::set_autocast_enabled(GetParam(), true);
  const at::Tensor encoded = encode(x, column({0}), vector({-1}));
  at::autocast::set_autocast_enabled(GetParam(), false);
  EXPECT_EQ(encoded.scalar_type(), at::kFloat);
  EXPECT_TRUE(near(encoded, {70000}));
}

TEST_P(Encoding, RectifiesTheBorder) {
  const at::Tensor output = vector({1, 2, 3}).view({1, 1, 1, 3}).requires_grad_();
  const at::Tensor result = rectify(output, {1, 3}, {.kernel_size = {1, 3}, .padding = {0, 1}});
  result.sum().backward();
  EXPECT_TRUE(near(result, {1.5, 2, 4.5}));
  EXPECT_TRUE(near(output.grad(), {1.5, 1, 1.5}));
  EXPECT_THROW(rectify(output, {1, 3}, {.kernel_size = {1, 3}}), c10::Error);
}

}  // namespace
}  // namespace encoding_ops
