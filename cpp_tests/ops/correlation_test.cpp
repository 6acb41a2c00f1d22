#include <ATen/autocast_mode.h>

#include <limits>

#include "encoding_ops/encoding_ops.h"
#include "on_each_device.h"

namespace encoding_ops {
namespace {

class Correlation : public OnEachDevice {
 protected:
  static at::Tensor ones(at::IntArrayRef sizes) { return at::ones(sizes, at::device(GetParam())); }

  // One image that is one pixel high, with the values of each channel in turn.
  static at::Tensor strip(const std::vector<float>& values, int64_t channels = 1) {
    return vector(values).view({1, channels, 1, -1});
  }
};
RUN_ON_EACH_DEVICE(Correlation);

TEST_P(Correlation, CorrelatesWithGradients) {
  const at::Tensor first = strip({1, 2, 3}).requires_grad_();
  const at::Tensor second = strip({10, 20, 30}).requires_grad_();
  const at::Tensor volume = correlation(first, second, {.patch_size = {1, 3}});
  volume.sum().backward();
  EXPECT_EQ(volume.sizes(), at::IntArrayRef({1, 1, 3, 1, 3}));
  EXPECT_TRUE(near(volume, {0, 20, 60, 10, 40, 90, 20, 60, 0}));
  EXPECT_TRUE(near(first.grad(), {30, 60, 50}));
  EXPECT_TRUE(near(second.grad(), {3, 6, 5}));
}

TEST_P(Correlation, SumsOverTheKernel) {
  const at::Tensor map = ones({1, 1, 3, 3});
  EXPECT_TRUE(near(correlation(map, map, {.kernel_size = {3, 3}, .padding = {1, 1}}),
                   {4, 6, 4, 6, 9, 6, 4, 6, 4}));
}

TEST_P(Correlation, FlowNetTakesTheMeanBeforeRounding) {
  const at::Tensor map = (20 * ones({1, 256, 1, 1})).to(at::kHalf).requires_grad_();
  const at::Tensor volume = flownet_correlation(map, map, {.pad_size = 1, .max_displacement = 1});
  volume.sum().backward();
  EXPECT_TRUE(near(volume, {0, 0, 0, 0, 400, 0, 0, 0, 0}));
  EXPECT_TRUE(near(map.grad().sum(), {40}));
}

TEST_P(Correlation, AutocastPromotesMapsOfTwoDtypes) {
  const at::Tensor wide = strip({3});
  const at::Tensor narrow = strip({2}).to(at::kBFloat16);
  EXPECT_THROW(correlation(narrow, wide), c10::Error);
  at::autocast::set_autocast_enabled(GetParam(), true);
  const at::Tensor mixed = correlation(narrow, wide);
  const at::Tensor alike = correlation(narrow, narrow);
  at::autocast::set_autocast_enabled(GetParam(), false);
  EXPECT_EQ(mixed.scalar_type(), at::kFloat);
  EXPECT_EQ(alike.scalar_type(), at::kBFloat16);
  EXPECT_TRUE(near(mixed, {6}));
}

TEST_P(Correlation, LooksUpBetweenPixels) {
  const at::Tensor first = strip({2}).requires_grad_();
  const at::Tensor second = strip({10, 30}).requires_grad_();
  const at::Tensor coords = strip({0.25, 0}, 2).requires_grad_();
  const at::Tensor result = local_correlation(first, second, coords, /*radius=*/0);
  result.sum().backward();
  EXPECT_TRUE(near(result, {30}));
  EXPECT_TRUE(near(first.grad(), {15}));
  EXPECT_TRUE(near(second.grad(), {1.5, 0.5}));
  EXPECT_TRUE(near(coords.grad(), {40, -30}));
}

TEST_P(Correlation, LookUpHasTheHorizontalOffsetSlow) {
  EXPECT_TRUE(near(local_correlation(strip({1}), strip({1, 2, 3}), strip({1, 0}, 2), /*radius=*/1),
                   {0, 1, 0, 0, 2, 0, 0, 3, 0}));
}

TEST_P(Correlation, ResamplesAndReplicatesTheBorder) {
  const at::Tensor input = strip({10, 20, 40}).requires_grad_();
  const at::Tensor flow = strip({-3, 0.5, 1e30, 0, 0, 0}, 2).requires_grad_();
  const at::Tensor result = resample2d(input, flow);
  result.sum().backward();
  EXPECT_TRUE(near(result, {10, 30, 40}));
  EXPECT_TRUE(near(input.grad(), {1, 0.5, 1.5}));
  EXPECT_TRUE(near(flow.grad(), {0, 20, 0, 0, 0, 0}));
  EXPECT_TRUE(near(resample2d(input, flow, /*kernel_size=*/1, /*bilinear=*/false), {10, 40, 40}));
}

TEST_P(Correlation, FlowBeyondTheRangeOfFloatStaysFinite) {
  const at::Tensor flow = strip({1, -1, 0, 0}, 2).to(at::kDouble);
  EXPECT_TRUE(near(resample2d(strip({1, 2}), flow * std::numeric_limits<double>::max()), {2, 1}));
}

TEST_P(Correlation, NormHasNoGradientAtZero) {
  const at::Tensor input = strip({3, 0, -4, 0}, 2).requires_grad_();
  const at::Tensor norm = channelnorm(input);
  norm.sum().backward();
  EXPECT_TRUE(near(norm, {5, 0}));
  EXPECT_TRUE(near(input.grad(), {0.6, 0, -0.8, 0}));
  EXPECT_TRUE(near(channelnorm(input, /*norm_deg=*/1), {7, 0}));
}

TEST_P(Correlation, RefusesBadArguments) {
  const at::Tensor map = ones({1, 2, 4, 4});
  EXPECT_THROW(correlation(map, ones({1, 2, 4, 5})), c10::Error);
  EXPECT_THROW(correlation(map, map, {.kernel_size = {5, 1}}), c10::Error);
  EXPECT_THROW(flownet_correlation(map, map, {.kernel_size = 0}), c10::Error);
  EXPECT_THROW(local_correlation(map, map, map, /*radius=*/-1), c10::Error);
  EXPECT_THROW(resample2d(map, ones({1, 3, 4, 4})), c10::Error);
  EXPECT_THROW(channelnorm(map, /*norm_deg=*/0), c10::Error);
}

}  // namespace
}  // namespace encoding_ops
