// torchvision's scripted detectors name two of its operators. Its library needs Python's, so ours
// stand in for them.
#include <ATen/core/dispatch/Dispatcher.h>
#include <encoding_ops/detection.h>
#include <torch/library.h>

TORCH_LIBRARY_FRAGMENT(torchvision, library) {
  if (c10::Dispatcher::singleton().findSchema({"torchvision::nms", ""})) return;  // LD_PRELOAD
  library.def("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
              [](const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold) {
                return encoding_ops::nms(boxes, scores, iou_threshold);
              });
  library.def(
      "roi_align(Tensor input, Tensor rois, float spatial_scale, int pooled_height, "
      "int pooled_width, int sampling_ratio, bool aligned) -> Tensor",
      &encoding_ops::roi_align);
}
