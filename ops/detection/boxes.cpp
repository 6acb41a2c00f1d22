// The operators that compare boxes: nms, nms_mask, match_anchors, and the Soft-NMS of mmcv._ext.
#include <array>
#include <cmath>

#include "encoding_ops/detection.h"
#include "kernels/detection/matching.h"
#include "kernels/detection/nms.h"
#include "kernels/detection/soft_nms.h"
#include "ops/core/allocation.h"
#include "ops/core/checks.h"
#include "ops/core/operator.h"
#include "ops/core/views.h"

namespace encoding_ops::ops {
namespace {

namespace detection = kernels::detection;

// Checks a tensor of boxes, and returns its sizes without the last.
c10::SymIntArrayRef check_boxes(const Checks& check, std::string_view name, const Tensor& boxes,
                                int64_t rank) {
  check(name, boxes).floating().rank(rank);
  c10::SymDimVector sizes(boxes.sym_sizes());
  sizes.back() = 4;
  check(name, boxes).shape(sizes);
  check.require(boxes.sym_numel().maybe_as_int().value_or(0) / 4 < int64_t{1} << 31, name,
                "fewer than 2^31 boxes", "shape ", boxes.sym_sizes());
  return boxes.sym_sizes().slice(0, rank - 1);
}

// A tensor with one dimension fewer becomes a batch of one.
template <typename T, int kRank>
kernels::View<const T, kRank> batch_view(const Tensor& tensor) {
  if constexpr (kRank > 1) {
    if (tensor.dim() < kRank) {
      kernels::View<const T, kRank> result{data<const T>(tensor), {1}};
      std::ranges::copy(tensor.sizes(), result.sizes + 1);
      std::ranges::copy(tensor.strides(), result.strides + 1);
      return result;
    }
  }
  return view<const T, kRank>(tensor);
}

template <typename Narrow, typename Wide, int kRank>
detection::EitherWidth<Narrow, Wide, kRank> either_width(const OptionalTensor& given) {
  const Tensor tensor = given.value_or(Tensor());
  if (!tensor.defined()) return {};
  if (tensor.scalar_type() == kDtype<Narrow>) return {batch_view<Narrow, kRank>(tensor), {}};
  return {{}, batch_view<Wide, kRank>(tensor)};
}

// The arguments of nms, or with one more dimension those of nms_mask.
struct Suppression {
  Tensor boxes;
  Tensor scores;
  double iou_threshold;
  OptionalTensor labels;
  double offset;
  bool xywh = false;
  std::optional<double> score_threshold = std::nullopt;

  void check_for(const Checks& check, int64_t rank) const {
    const c10::SymIntArrayRef sizes = check_boxes(check, "boxes", boxes, rank);
    check("scores", scores).floating().device_of(boxes).shape(sizes);
    check("labels", labels).indices().device_of(boxes).shape(sizes);
    check.require(iou_threshold >= 0, "iou_threshold", "at least 0", iou_threshold);
    check.require(offset >= 0 && std::isfinite(offset), "offset", "finite and at least 0", offset);
  }

  [[nodiscard]] Tensor empty_like_scores(at::ScalarType dtype) const {
    return empty_output(scores.sym_sizes(), scores.options().dtype(dtype));
  }

  template <typename Backend>
  void launch(const detection::NmsOutputs& outputs) const {
    const Backend backend(boxes);
    const Tensor wide_boxes = boxes.to(compute_dtype(boxes));
    const Tensor wide_scores = scores.to(compute_dtype(scores));
    const double least = score_threshold.value_or(0);
    dispatch_real(wide_boxes, [&]<typename Real>() {
      const detection::NmsInputs<Real> inputs{
          .boxes = batch_view<Real, 3>(wide_boxes),
          .scores = either_width<float, double, 2>(wide_scores),
          .labels = either_width<int32_t, int64_t, 2>(labels),
          .rule = {static_cast<Real>(iou_threshold), static_cast<Real>(offset)},
          .xywh = xywh,
          .has_score_threshold = score_threshold.has_value(),
          .score_threshold =
              scores.scalar_type() == at::kDouble ? least : static_cast<float>(least)};
      detection::suppress(backend.context(), inputs, outputs);
    });
  }
};

struct NmsMask {
  static constexpr std::string_view kSchema =
      "nms_mask(Tensor boxes, Tensor scores, float iou_threshold, Tensor? labels=None, "
      "float offset=0.0, bool xywh=False, float? score_threshold=None) "
      "-> (Tensor mask, Tensor order)";
  static constexpr VmapRule kVmap = fold_into_batch;
  static constexpr bool kDetaches = true;

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& boxes, const Tensor& scores,
                                        double iou_threshold, const OptionalTensor& labels,
                                        double offset, bool xywh,
                                        std::optional<double> score_threshold) {
    const Suppression problem{boxes, scores, iou_threshold, labels, offset, xywh, score_threshold};
    problem.check_for(Checks("nms_mask"), 3);
    const Tensor mask = problem.empty_like_scores(at::kBool);
    const Tensor order = problem.empty_like_scores(at::kLong);
    if constexpr (kComputes<Backend>) {
      if (mask.numel() > 0) {
        problem.launch<Backend>({.order = data<int64_t>(order), .mask = data<bool>(mask)});
      }
    }
    return {mask, order};
  }
};

struct Nms {
  static constexpr std::string_view kSchema =
      "nms(Tensor boxes, Tensor scores, float iou_threshold, Tensor? labels=None, "
      "float offset=0.0) -> Tensor";
  static constexpr bool kDetaches = true;

  template <typename Backend>
  static Tensor run(const Tensor& boxes, const Tensor& scores, double iou_threshold,
                    const OptionalTensor& labels, double offset) {
    const Suppression problem{boxes, scores, iou_threshold, labels, offset};
    problem.check_for(Checks("nms"), 2);
    Tensor kept = problem.empty_like_scores(at::kLong);
    if constexpr (kComputes<Backend>) {
      if (kept.numel() == 0) return kept;
      const Tensor order = problem.empty_like_scores(at::kLong);
      const Tensor count = at::empty({}, kept.options());
      problem.launch<Backend>({.order = data<int64_t>(order),
                               .kept = data<int64_t>(kept),
                               .kept_count = data<int64_t>(count)});
      kept.resize_({count.item<int64_t>()});
    }
    return kept;
  }

  static Tensor with_fixed_shapes(const Tensor& boxes, const Tensor& scores, double iou_threshold,
                                  const OptionalTensor& labels, double offset) {
    Suppression{boxes, scores, iou_threshold, labels, offset}.check_for(Checks("nms"), 2);
    const Tensor given = labels.value_or(Tensor());
    const OptionalTensor batched = given.defined() ? given.unsqueeze(0) : OptionalTensor();
    const auto [mask, order] = call<NmsMask>(boxes.unsqueeze(0), scores.unsqueeze(0), iou_threshold,
                                             batched, offset, false, std::nullopt);
    return order.masked_select(mask);
  }
};

// Both results have a place for every box. After those that are kept come -1 and 0.
struct SoftNms {
  static constexpr std::string_view kSchema =
      "_soft_nms(Tensor boxes, Tensor scores, float iou_threshold, float sigma, float min_score, "
      "int method, float offset) -> (Tensor kept, Tensor lowered)";
  static constexpr bool kDetaches = true;

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& boxes, const Tensor& scores,
                                        double iou_threshold, double sigma, double min_score,
                                        int64_t method, double offset) {
    constexpr Checks kCheck("_soft_nms");
    Suppression{boxes, scores, iou_threshold, {}, offset}.check_for(kCheck, 2);
    kCheck.require(method >= 0 && method <= 2, "method", "0, 1 or 2", method);
    const auto decay = static_cast<detection::Decay>(method);
    kCheck.require(decay != detection::Decay::kGaussian || sigma > 0, "sigma", "positive", sigma);

    const at::ScalarType wide = compute_dtype(boxes);
    const at::Device device = kComputes<Backend> ? at::Device(at::kCPU) : boxes.device();
    const auto options = boxes.options().device(device);
    const Tensor kept = empty_output(scores.sym_sizes(), options.dtype(at::kLong));
    const Tensor lowered = empty_output(scores.sym_sizes(), options.dtype(wide));
    if constexpr (kComputes<Backend>) {
      const Tensor host_boxes = boxes.to(device, wide);
      const Tensor host_scores = scores.to(device, wide);
      const Cpu backend(host_boxes);
      dispatch_real(host_boxes, [&]<typename Real>() {
        detection::suppress_softly<Real>(backend.context(),
                                         {.boxes = view<const Real, 2>(host_boxes),
                                          .scores = view<const Real, 1>(host_scores),
                                          .decay = decay,
                                          .iou_threshold = static_cast<Real>(iou_threshold),
                                          .sigma = static_cast<Real>(sigma),
                                          .min_score = static_cast<Real>(min_score),
                                          .offset = static_cast<Real>(offset)},
                                         data<int64_t>(kept.fill_(-1)),
                                         data<Real>(lowered.zero_()));
      });
    }
    return {kept.to(boxes.device()), lowered.to(boxes.device())};
  }
};

struct MatchAnchors {
  static constexpr std::string_view kSchema =
      "match_anchors(Tensor boxes, Tensor labels, Tensor offsets, Tensor anchors, "
      "float iou_threshold=0.5) -> (Tensor target_boxes, Tensor target_labels)";
  static constexpr bool kDetaches = true;

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& boxes, const Tensor& labels,
                                        const Tensor& offsets, const Tensor& anchors,
                                        double iou_threshold) {
    constexpr Checks kCheck("match_anchors");
    const c10::SymIntArrayRef box_count = check_boxes(kCheck, "boxes", boxes, 2);
    check_boxes(kCheck, "anchors", anchors, 2);
    kCheck("boxes", boxes).device_of(anchors);
    kCheck("labels", labels).indices().device_of(anchors).shape(box_count);
    kCheck("offsets", offsets).indices().device_of(anchors).rank(1);
    kCheck.require(expect(offsets.sym_size(0).sym_gt(0)), "offsets", "of at least 1 element",
                   "shape ", offsets.sym_sizes());
    kCheck.require(iou_threshold >= 0 && iou_threshold <= 1, "iou_threshold", "from 0 to 1",
                   iou_threshold);

    const c10::SymInt images = offsets.sym_size(0) - 1;
    const std::array<c10::SymInt, 3> sizes{images, anchors.sym_size(0), 4};
    kCheck.countable("the output", sizes);
    const at::ScalarType wide = compute_dtype(anchors);
    const Tensor target_boxes = empty_output(sizes, anchors.options().dtype(wide));
    const Tensor target_labels =
        empty_output({images, anchors.sym_size(0)}, anchors.options().dtype(at::kLong));
    if constexpr (kComputes<Backend>) {
      if (target_labels.numel() > 0) {
        const Backend backend(anchors);
        const Tensor wide_boxes = boxes.to(wide);
        const Tensor wide_anchors = anchors.to(wide);
        dispatch_real(wide_anchors, [&]<typename Real>() {
          detection::match_anchors<Real>(backend.context(),
                                         {.boxes = view<const Real, 2>(wide_boxes),
                                          .labels = either_width<int32_t, int64_t, 1>(labels),
                                          .offsets = either_width<int32_t, int64_t, 1>(offsets),
                                          .anchors = view<const Real, 2>(wide_anchors),
                                          .iou_threshold = static_cast<Real>(iou_threshold),
                                          .target_boxes = view<Real, 3>(target_boxes),
                                          .target_labels = view<int64_t, 2>(target_labels)});
        });
      }
    }
    return {target_boxes.to(anchors.scalar_type()), target_labels};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(encoding, library) { define<Nms, NmsMask, SoftNms, MatchAnchors>(library); }

}  // namespace encoding_ops::ops

at::Tensor encoding_ops::nms(const at::Tensor& boxes, const at::Tensor& scores,
                             double iou_threshold, const std::optional<at::Tensor>& labels,
                             double offset) {
  return ops::call<ops::Nms>(boxes, scores, iou_threshold, labels, offset);
}

std::tuple<at::Tensor, at::Tensor> encoding_ops::nms_mask(const at::Tensor& boxes,
                                                          const at::Tensor& scores,
                                                          double iou_threshold,
                                                          const std::optional<at::Tensor>& labels,
                                                          double offset, bool xywh,
                                                          std::optional<double> score_threshold) {
  return ops::call<ops::NmsMask>(boxes, scores, iou_threshold, labels, offset, xywh,
                                 score_threshold);
}

std::tuple<at::Tensor, at::Tensor> encoding_ops::match_anchors(const at::Tensor& boxes,
                                                               const at::Tensor& labels,
                                                               const at::Tensor& offsets,
                                                               const at::Tensor& anchors,
                                                               double iou_threshold) {
  return ops::call<ops::MatchAnchors>(boxes, labels, offsets, anchors, iou_threshold);
}
