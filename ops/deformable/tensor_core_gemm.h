// The convolution through the kernels of implicit_gemm.h.
#pragma once

#include <ATen/ops/empty_strided.h>

#include "kernels/deformable/implicit_gemm.h"
#include "ops/core/backend.h"
#include "ops/core/gradients.h"
#include "ops/core/torch_compat.h"
#include "ops/deformable/convolution_problem.h"

namespace encoding_ops::ops::deformable {

// With one group, the weight can be padded as the heads are. With several, nothing may be padded.
inline bool suits_tensor_cores(const Convolution& c, const Cuda& backend) {
  const int64_t head_channels = c.input.size(1) / c.heads();
  const int64_t padded_elements =
      c.input.numel() / head_channels * kernels::round_up(head_channels, kRowMultiple);
  return c.input.scalar_type() != at::kDouble &&
         (c.groups() == 1 ||
          (head_channels % kRowMultiple == 0 && c.weight.size(1) % kRowMultiple == 0)) &&
         c.offset.numel() / c.offset.size(1) < int64_t{1} << 30 &&
         padded_elements < int64_t{1} << 34 && has_implicit_gemm(backend.context());
}

template <typename T>
class TensorCoreGemm {
 public:
  TensorCoreGemm(const Convolution& convolution, const Cuda& backend)
      : c_(convolution), context_(backend.context()) {}

  void forward(const Tensor& output) const {
    const Tensor bias = c_.bias.defined() ? c_.bias.contiguous() : Tensor();
    convolve(context_, gemm(), view<const T, 1>(bias), view<T, 4>(output));
  }

  // Each copy is dropped before the next is made, to keep the peak low.
  [[nodiscard]] ConvolutionGradients backward(const Tensor& grad_output,
                                              WantedGradients wanted) && {
    ConvolutionGradients gradients;
    if (wanted.weight) {
      const Tensor sums = zeros_like(weight_);
      add_weight_gradient(context_, gemm(), view<const T, 4>(to_map(grad_output, c_.groups())),
                          data<float>(sums));
      gradients.weight = to_image(sums, c_.weight);
    }
    if (!wanted.input && !wanted.of_samples()) return gradients;

    const Tensor sums = wanted.input ? zeros_like(map_) : Tensor();
    const ImplicitGemm<T> plain = gemm();
    const bool adds = !stores_whole_samples(plain.map.sizes[3], plain.weight.sizes[3]);
    const auto allocate = [&](const Tensor& of, bool is_wanted) {
      return is_wanted && adds ? empty_output(of.sym_sizes(), of.options().dtype(at::kFloat),
                                              of.suggest_memory_format())
                                     .zero_()
                               : gradient_like(of, is_wanted);
    };
    gradients.offset = allocate(c_.offset, wanted.offset);
    gradients.mask = allocate(c_.mask, wanted.mask);
    add_input_gradients(context_, gemm(gradients), view<const T, 4>(grad_output),
                        view<float, 4>(sums));
    map_ = weight_ = Tensor();
    if (wanted.offset) gradients.offset = gradients.offset.to(c_.offset.scalar_type());
    if (wanted.mask) gradients.mask = gradients.mask.to(c_.mask.scalar_type());
    if (wanted.input) gradients.input = to_image(sums, c_.input);
    return gradients;
  }

 private:
  static Tensor zeros_like(const Tensor& map) {
    return at::empty_strided(map.sizes(), map.strides(), map.options().dtype(at::kFloat)).zero_();
  }

  // As as_map() and as_image(), which transpose at half the speed.
  [[nodiscard]] Tensor to_map(const Tensor& image, int64_t heads, bool head_major = false) const {
    if (image.stride(1) == 1) return as_map(image, heads, kDtype<T>);
    const int64_t pixels = image.size(2) * image.size(3);
    const int64_t channels = image.size(1) / heads;
    Tensor map =
        head_major
            ? empty_rows({image.size(0), heads, pixels, channels}, image.options()).transpose(1, 2)
            : empty_rows({image.size(0), pixels, heads, channels}, image.options());
    copy_to_map(context_, view<const T, 4>(image), view<T, 4>(map));
    return map;
  }

  [[nodiscard]] Tensor to_image(const Tensor& sums, const Tensor& image) const {
    if (image.stride(1) == 1) return as_image(sums, image);
    Tensor result = gradient_like(image, true);
    copy_to_image(context_, view<const float, 4>(sums), view<T, 4>(result));
    return result;
  }

  [[nodiscard]] ImplicitGemm<T> gemm(const ConvolutionGradients& gradients = {}) const {
    const Tensor weight =
        weight_.view({c_.groups(), weight_.size(0) / c_.groups(), c_.points(), -1});
    return {.samples = c_.samples<float>(0, c_.offset, c_.mask, gradients.offset, gradients.mask),
            .map = view<const T, 4>(map_),
            .weight = view<const T, 4>(weight),
            .allows_tf32 = allows_tf32_products()};
  }

  const Convolution& c_;
  const kernels::CudaContext& context_;
  // Small heads go head-major, so that neighbouring pixels share their cache lines.
  Tensor map_ =
      to_map(c_.input, c_.heads(), c_.input.size(1) / c_.heads() <= int64_t{2} * kRowMultiple);
  Tensor weight_ = to_map(c_.weight, c_.groups() == 1 ? c_.heads() : 1);
};

}  // namespace encoding_ops::ops::deformable
