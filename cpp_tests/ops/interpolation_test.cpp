#include <ATen/autocast_mode.h>

#include <limits>

#include "encoding_ops/encoding_ops.h"
#include "on_each_device.h"

namespace encoding_ops {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

class Interpolation : public OnEachDevice {
 protected:
  static at::Tensor ones(at::IntArrayRef sizes) { return at::ones(sizes, at::device(GetParam())); }

  // One image that is one pixel high, with the values of each channel in turn.
  static at::Tensor strip(const std::vector<float>& values, int64_t channels = 1) {
    return vector(values).view({1, channels, 1, -1}).requires_grad_();
  }

  static at::Tensor sideways(std::vector<float> u) {
    u.resize(2 * u.size());
    return strip(u, 2);
  }

  static at::Tensor u_of(const at::Tensor& flow) { return flow.select(1, 0); }
};
RUN_ON_EACH_DEVICE(Interpolation);

TEST_P(Interpolation, ProjectsWithVotesThatCountInFull) {
  const at::Tensor flow = sideways({1.25, kNaN, 1e30, 9});
  const at::Tensor result = flow_projection(flow);
  result.sum().backward();
  EXPECT_TRUE(near(u_of(result), {0, -1.25, -1.25, 0}));
  EXPECT_TRUE(near(u_of(flow.grad()), {-2, 0, 0, 0}));
  EXPECT_TRUE(near(u_of(flow_projection(flow, /*fill_holes=*/true)), {-1.25, -1.25, -1.25, -1.25}));
}

TEST_P(Interpolation, WeighsVotesByInverseDepth) {
  const at::Tensor flow = sideways({2, 9, 0.5, 9});
  const at::Tensor inv_depth = strip({1, 9, 3, 9});
  const at::Tensor result = depth_flow_projection(flow, inv_depth);
  result.sum().backward();
  EXPECT_TRUE(near(u_of(result), {0, 0, -0.875, -0.875}));
  EXPECT_TRUE(near(u_of(flow.grad()), {-0.5, 0, -1.5, 0}));
  EXPECT_TRUE(near(inv_depth.grad(), {-0.5625, 0, 0.1875, 0}));
}

TEST_P(Interpolation, NearestSurfaceWinsAndDonorsGetTheGradientOfHoles) {
  const at::Tensor flow = sideways({2.5, 1.25, 0, 2, -4, 0.5});
  const at::Tensor inv_depth = strip({2, 2, 1, 0, 3, 9});
  EXPECT_TRUE(near(u_of(min_depth_flow_projection(flow, inv_depth)), {4, 0, -2.5, 0, 0, 0}));
  const at::Tensor filled = min_depth_flow_projection(flow, inv_depth, /*fill_holes=*/true);
  filled.sum().backward();
  EXPECT_TRUE(near(u_of(filled), {4, 0.75, -2.5, -2.5, -2.5, -2.5}));
  EXPECT_TRUE(near(u_of(flow.grad()), {-4.5, 0, 0, 0, -1.5, 0}));
  EXPECT_TRUE(near(inv_depth.grad(), {0, 0, 0, 0, 0, 0}));
}

TEST_P(Interpolation, FiltersActivePixelsAndCopiesTheOthers) {
  const at::Tensor input = strip({10, 20, 40});
  const at::Tensor flow = sideways({0.25, kNaN, -1.5});
  const at::Tensor filter = (2 * ones({1, 4, 1, 3})).requires_grad_();
  const at::Tensor result = filter_interpolation(input, flow, filter);
  result.sum().backward();
  EXPECT_TRUE(near(result, {25, 20, 40}));
  EXPECT_TRUE(near(input.grad(), {1.5, 1.5, 1}));
  EXPECT_TRUE(near(u_of(flow.grad()), {20, 0, 0}));
  EXPECT_TRUE(near(filter.grad(), {7.5, 0, 0, 5, 0, 0, 0, 0, 0, 0, 0, 0}));
}

TEST_P(Interpolation, WarpsWithALopsidedBorder) {
  const at::Tensor input = strip({10, 20, 40});
  const at::Tensor flow = sideways({-0.5, 0.5, 0.5});
  const at::Tensor result = flow_warp(input, flow);
  result.sum().backward();
  EXPECT_TRUE(near(result, {0, 30, 40}));
  EXPECT_TRUE(near(input.grad(), {0, 0.5, 1.5}));
  EXPECT_TRUE(near(flow.grad(), {0, 20, 0, 0, 0, 0}));
}

TEST_P(Interpolation, ConvolvesWithoutAFlip) {
  const at::Tensor input = vector({1, 2, 3, 4}).view({1, 1, 2, 2}).requires_grad_();
  const at::Tensor vertical = strip({1, 10}, 2);
  const at::Tensor horizontal = strip({1, 100}, 2);
  const at::Tensor result = separable_conv(input, vertical, horizontal);
  result.sum().backward();
  EXPECT_TRUE(near(result, {4231}));
  EXPECT_TRUE(near(input.grad(), {1, 100, 10, 1000}));
  EXPECT_TRUE(near(vertical.grad(), {201, 403}));
  EXPECT_TRUE(near(horizontal.grad(), {31, 42}));
}

TEST_P(Interpolation, MarksAFilterThatHasNoCentroid) {
  const at::Tensor vertical = strip({1, 2, -3}, 3);
  const at::Tensor horizontal = strip({0, 0, 2}, 3);
  const at::Tensor flow = separable_conv_flow(vertical, horizontal);
  flow.sum().backward();
  EXPECT_TRUE(near(flow, {1, -2000}));
  EXPECT_TRUE(near(vertical.grad(), {0, 0, 0}));
  EXPECT_TRUE(near(horizontal.grad(), {-1, -0.5, 0}));
}

TEST_P(Interpolation, SplatsInEachMode) {
  const at::Tensor input = strip({10, 20, 30});
  const at::Tensor flow = sideways({1, 0.5, 9});
  const at::Tensor metric = strip({1, 6, 1});
  EXPECT_TRUE(near(softsplat(input, flow), {0, 20, 10}));
  EXPECT_TRUE(near(softsplat(input, flow, {}, "avg"), {0, 13.3333, 20}));
  EXPECT_TRUE(near(softsplat(input, flow, metric.log(), "soft"), {0, 17.5, 20}));
  const at::Tensor result = softsplat(input, flow, metric, "linear");
  result.sum().backward();
  EXPECT_TRUE(near(result, {0, 17.5, 20}));
  EXPECT_TRUE(near(input.grad(), {0.25, 1.75, 0}));
  EXPECT_TRUE(near(metric.grad(), {-1.875, 0.3125, 0}));
}

TEST_P(Interpolation, AutocastCastsNothing) {
  const at::Tensor narrow = strip({0, 1024}).to(at::kBFloat16);
  const at::Tensor flow = sideways({1 + 1.0F / 1024, -1 + 1.0F / 1024});
  at::autocast::set_autocast_enabled(GetParam(), true);
  const at::Tensor result = flow_warp(narrow, flow);
  at::autocast::set_autocast_enabled(GetParam(), false);
  EXPECT_EQ(result.scalar_type(), at::kBFloat16);
  EXPECT_TRUE(near(result, {1024, 1}));
}

TEST_P(Interpolation, RefusesBadArguments) {
  const at::Tensor flow = ones({1, 2, 4, 4});
  const at::Tensor image = ones({1, 3, 4, 4});
  EXPECT_THROW(flow_projection(image), c10::Error);
  EXPECT_THROW(depth_flow_projection(flow, flow), c10::Error);
  EXPECT_THROW(min_depth_flow_projection(flow, ones({1, 1, 4, 5})), c10::Error);
  EXPECT_THROW(filter_interpolation(image, flow, image), c10::Error);
  EXPECT_THROW(flow_warp(image, flow.to(at::kDouble)), c10::Error);
  EXPECT_THROW(separable_conv(image, flow, flow), c10::Error);
  EXPECT_THROW(separable_conv_flow(flow, image), c10::Error);
  EXPECT_THROW(softsplat(image, flow, {}, "soft"), c10::Error);
  EXPECT_THROW(softsplat(image, flow, {}, "max"), c10::Error);
}

}  // namespace
}  // namespace encoding_ops
