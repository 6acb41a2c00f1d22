#include "encoding_ops/encoding_ops.h"
#include "on_each_device.h"

namespace encoding_ops {
namespace {

class Deformable : public OnEachDevice {};
RUN_ON_EACH_DEVICE(Deformable);

// One sample halfway between the two pixels of a row.
TEST_P(Deformable, AttendsWithGradients) {
  const at::Tensor value = vector({1, 5}).view({1, 2, 1, 1}).requires_grad_();
  const at::Tensor locations = vector({0.5, 0.5}).view({1, 1, 1, 1, 1, 2}).requires_grad_();
  const at::Tensor weights = vector({2}).view({1, 1, 1, 1, 1}).requires_grad_();
  const at::Tensor output = ms_deform_attn(value, vector({1, 2}).view({1, 2}).to(at::kLong),
                                           vector({0}).to(at::kLong), locations, weights);
  output.sum().backward();
  EXPECT_TRUE(near(output, {6}));
  EXPECT_TRUE(near(value.grad(), {1, 1}));
  EXPECT_TRUE(near(locations.grad(), {16, -6}));
  EXPECT_TRUE(near(weights.grad(), {3}));
}

// A hundred queries sample the centre of one pixel. A GPU has a kernel for so few 16-bit samples.
TEST_P(Deformable, AttendsWithFewQueries) {
  const at::Tensor value =
      at::zeros({1, 512, 1, 40}, at::device(GetParam()).dtype(at::kBFloat16)).requires_grad_();
  const at::Tensor locations =
      vector({2.5 / 32, 1.5 / 16}).to(at::kFloat).repeat({1, 100, 1, 1, 1, 1});
  ms_deform_attn(value, vector({16, 32}).view({1, 2}).to(at::kLong), vector({0}).to(at::kLong),
                 locations, at::ones_like(locations.select(5, 0)))
      .sum()
      .backward();
  const at::Tensor expected = at::zeros_like(value);
  expected.select(1, 34).fill_(100);
  EXPECT_TRUE(value.grad().equal(expected));
}

// Both pixels sample half a pixel to their right, where the second finds the edge.
TEST_P(Deformable, ConvolvesWithGradients) {
  const at::Tensor input = vector({1, 5}).view({1, 1, 1, 2}).requires_grad_();
  const at::Tensor offset = vector({0, 0, 0.5, 0.5}).view({1, 2, 1, 2}).requires_grad_();
  const at::Tensor weight = vector({2}).view({1, 1, 1, 1}).requires_grad_();
  const at::Tensor output = deform_conv2d(input, offset, weight, vector({10}));
  output.sum().backward();
  EXPECT_TRUE(near(output, {16, 15}));
  EXPECT_TRUE(near(input.grad(), {1, 2}));
  EXPECT_TRUE(near(offset.grad(), {-6, -5, 8, -10}));
  EXPECT_TRUE(near(weight.grad(), {5.5}));
  EXPECT_THROW(deform_conv2d(input, offset, weight, std::nullopt, {1, 2}), c10::Error);
}

}  // namespace
}  // namespace encoding_ops
