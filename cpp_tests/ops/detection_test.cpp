#include <limits>
#include <optional>

#include "encoding_ops/encoding_ops.h"
#include "on_each_device.h"

namespace encoding_ops {
namespace {

class Detection : public OnEachDevice {
 protected:
  // One image with one channel, row by row.
  static at::Tensor plane(const std::vector<float>& values, int64_t height) {
    return vector(values).view({1, 1, height, -1});
  }

  static at::Tensor filled(int64_t side, float value) {
    return at::full({1, 1, side, side}, value, at::device(GetParam()).dtype(at::kFloat));
  }

  // 5 * row + column.
  static at::Tensor ramp() {
    return at::arange(25, at::device(GetParam()).dtype(at::kFloat)).view({1, 1, 5, 5});
  }

  static at::Tensor rois(const std::vector<float>& values) { return vector(values).view({-1, 5}); }
  static at::Tensor boxes(const std::vector<float>& values) { return vector(values).view({-1, 4}); }
  static at::Tensor integers(const std::vector<float>& values) {
    return vector(values).to(at::kLong);
  }
};
RUN_ON_EACH_DEVICE(Detection);

TEST_P(Detection, AlignsWithAndWithoutTheHalfPixelShift) {
  const at::Tensor input = ramp().requires_grad_();
  const at::Tensor roi = rois({0, 1, 1, 3, 3});
  const at::Tensor pooled = roi_align(input, roi, 1, 2, 2, /*sampling_ratio=*/2, /*aligned=*/true);
  pooled.sum().backward();
  EXPECT_EQ(pooled.sizes(), at::IntArrayRef({1, 1, 2, 2}));
  EXPECT_TRUE(near(pooled, {6, 7, 11, 12}));
  EXPECT_TRUE(near(input.grad().sum(2), {0.25, 1.75, 1.75, 0.25, 0}));
  EXPECT_TRUE(near(roi_align(input, roi, 1, 2, 2, /*sampling_ratio=*/2), {9, 10, 14, 15}));
}

TEST_P(Detection, VoidRoisGiveZerosAndNoGradient) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const at::Tensor input = ramp().requires_grad_();
  const at::Tensor mostly_void =
      rois({-1, 1, 1, 3, 3, 1, 1, 1, 3, 3, 0, 1, kNan, 3, 3, 0, 1, 1, 3, 3});
  const at::Tensor pooled = roi_align(input, mostly_void, 1, 1, 1);
  pooled.sum().backward();
  EXPECT_TRUE(near(pooled, {0, 0, 0, 12}));
  EXPECT_TRUE(near(input.grad().sum(), {1}));
}

TEST_P(Detection, CanonicalSideReadsTheCoarserLevel) {
  const at::Tensor fine = filled(32, 10).requires_grad_();
  const at::Tensor coarse = filled(16, 20).requires_grad_();
  const at::Tensor squares = rois({0, 0, 0, 224, 224, 0, 0, 0, 223, 223, 0, 0, 0, 16, 16});
  const at::Tensor pooled =
      multiscale_roi_align({fine, coarse}, squares, {1.0 / 8, 1.0 / 16}, 1, 1);
  pooled.sum().backward();
  EXPECT_TRUE(near(pooled, {20, 10, 10}));
  EXPECT_TRUE(near(fine.grad().sum(), {2}));
  EXPECT_TRUE(near(coarse.grad().sum(), {1}));
}

TEST_P(Detection, SampleExtrapolatesPastTheLastPixel) {
  const at::Tensor input = plane({0, 10, 20, 30}, 2).requires_grad_();
  const at::Tensor sampled = roi_sample(input, rois({0, 0, 0, 0.5, 0}), 1, 2, 2);
  sampled.sum().backward();
  EXPECT_TRUE(near(sampled, {0, 15, 20, 35}));
  EXPECT_TRUE(near(input.grad(), {0.5, 1.5, 0.5, 1.5}));
}

TEST_P(Detection, PoolTakesTheFirstMaximum) {
  const at::Tensor input = plane({1, 5, 2, 2, 3, 4, 0, 1}, 2).requires_grad_();
  const auto [maxima, argmax] = roi_pool(input, rois({0, 0, 0, 3, 1}), 1, 1, 2);
  maxima.sum().backward();
  EXPECT_EQ(argmax.scalar_type(), at::kInt);
  EXPECT_TRUE(near(maxima, {5, 2}));
  EXPECT_TRUE(near(argmax, {1, 2}));
  EXPECT_TRUE(near(input.grad(), {0, 1, 1, 0, 0, 0, 0, 0}));
}

TEST_P(Detection, CropTakesYBeforeX) {
  const at::Tensor input = plane({0, 10, 20, 30}, 2).requires_grad_();
  const at::Tensor grid = vector({0, -0.5}).view({1, 1, 1, 2}).requires_grad_();
  const at::Tensor crop = roi_crop(input, grid);
  crop.sum().backward();
  EXPECT_TRUE(near(crop, {12.5}));
  EXPECT_TRUE(near(input.grad(), {0.375, 0.125, 0.375, 0.125}));
  EXPECT_TRUE(near(grid.grad(), {10, 5}));
}

TEST_P(Detection, SuppressesWithinALabel) {
  const at::Tensor found = boxes({0, 0, 10, 10, 1, 1, 11, 11, 20, 20, 30, 30});
  const at::Tensor scores = vector({0.6, 0.9, 0.7});
  EXPECT_TRUE(nms(found, scores, 0.5).equal(integers({1, 2})));
  EXPECT_TRUE(nms(found, scores, 0.5, integers({0, 1, 0})).equal(integers({1, 2, 0})));
}

TEST_P(Detection, OffsetMakesTouchingBoxesOverlap) {
  const at::Tensor touching = boxes({0, 0, 1, 1, 1, 0, 2, 1});
  const at::Tensor scores = vector({0.9, 0.8});
  EXPECT_TRUE(nms(touching, scores, 0.3).equal(integers({0, 1})));
  EXPECT_TRUE(nms(touching, scores, 0.3, std::nullopt, /*offset=*/1).equal(integers({0})));
}

TEST_P(Detection, MaskIsIndexedByRank) {
  const at::Tensor found = boxes({0, 0, 10, 10, 1, 1, 11, 11, 20, 20, 30, 30}).repeat({2, 1, 1});
  const at::Tensor scores = vector({0.8, 0.9, 0.7, 0.9, 0.1, 0.2}).view({2, 3});
  const auto [mask, order] = nms_mask(found, scores, 0.5, std::nullopt, /*offset=*/0,
                                      /*xywh=*/false, /*score_threshold=*/0.5);
  EXPECT_EQ(mask.scalar_type(), at::kBool);
  EXPECT_TRUE(near(order, {1, 0, 2, 0, 2, 1}));
  EXPECT_TRUE(near(mask, {1, 0, 1, 1, 0, 0}));
}

TEST_P(Detection, EveryBoxClaimsAnAnchor) {
  const at::Tensor anchors = boxes({0, 0, 2, 2, 4, 0, 6, 2, 8, 0, 10, 2});
  // Their IoUs with the first two anchors are 2/3 and 1/7. The second image has no boxes.
  const at::Tensor truth = boxes({0, 0, 2, 3, 5, 1, 7, 3});
  const auto [targets, labels] =
      match_anchors(truth, integers({7, 9}), integers({0, 2, 2}), anchors);
  EXPECT_TRUE(near(labels, {7, 9, 0, 0, 0, 0}));
  EXPECT_TRUE(near(targets[0], {1, 1.5, 2, 3, 6, 2, 2, 2, 9, 1, 2, 2}));
  EXPECT_TRUE(near(targets[1], {1, 1, 2, 2, 5, 1, 2, 2, 9, 1, 2, 2}));
}

TEST_P(Detection, RefusesBadArguments) {
  const at::Tensor map = ramp();
  const at::Tensor roi = rois({0, 1, 1, 3, 3});
  const at::Tensor box = boxes({1, 1, 3, 3});
  EXPECT_THROW(roi_align(map, box, 1, 2, 2), c10::Error);
  EXPECT_THROW(multiscale_roi_align({map, map}, roi, {0.5, 0.3}, 2, 2), c10::Error);
  EXPECT_THROW(roi_sample(map, roi, 1, 1, 2), c10::Error);
  EXPECT_THROW(roi_pool(map, roi, /*spatial_scale=*/0, 2, 2), c10::Error);
  EXPECT_THROW(roi_crop(map, map), c10::Error);
  EXPECT_THROW(nms(box, vector({1, 2}), 0.5), c10::Error);
  EXPECT_THROW(nms_mask(box, vector({1}), 0.5), c10::Error);
  EXPECT_THROW(match_anchors(box, integers({1}), integers({0, 1}), box, /*iou_threshold=*/2),
               c10::Error);
}

}  // namespace
}  // namespace encoding_ops
