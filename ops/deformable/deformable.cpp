// Registers the family. Its operators share one file, since each takes long to compile.
#include "encoding_ops/deformable.h"

#include "ops/deformable/attention.h"
#include "ops/deformable/convolution.h"

namespace encoding_ops::ops::deformable {

TORCH_LIBRARY_FRAGMENT(encoding, library) { define<MsDeformAttn, DeformConv2d>(library); }

}  // namespace encoding_ops::ops::deformable

at::Tensor encoding_ops::ms_deform_attn(const at::Tensor& value, const at::Tensor& spatial_shapes,
                                        const at::Tensor& level_start_index,
                                        const at::Tensor& sampling_locations,
                                        const at::Tensor& attention_weights) {
  return ops::call<ops::deformable::MsDeformAttn>(value, spatial_shapes, level_start_index,
                                                  sampling_locations, attention_weights);
}

at::Tensor encoding_ops::deform_conv2d(const at::Tensor& input, const at::Tensor& offset,
                                       const at::Tensor& weight,
                                       const std::optional<at::Tensor>& bias,
                                       at::IntArrayRef stride, at::IntArrayRef padding,
                                       at::IntArrayRef dilation,
                                       const std::optional<at::Tensor>& mask) {
  return ops::call<ops::deformable::DeformConv2d>(input, offset, weight, bias, stride, padding,
                                                  dilation, mask);
}
