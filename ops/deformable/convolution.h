// The operator `deform_conv2d`.
#pragma once

#include <ATen/ops/sum.h>

#include "ops/core/operator.h"
#include "ops/deformable/chunked_gemm.h"
#include "ops/deformable/composites.h"
#include "ops/deformable/tensor_core_gemm.h"

namespace encoding_ops::ops::deformable {

// Calls use(a TensorCoreGemm or a ChunkedGemm). Only the latter's gradients are deterministic.
template <typename Backend, typename Use>
void with_gemm(const Convolution& c, bool is_backward, const Use& use) {
  if constexpr (std::is_same_v<Backend, Cuda>) {
    const Cuda backend(c.input);
    if (!(is_backward && backend.context().deterministic) && suits_tensor_cores(c, backend)) {
      return dispatch_floating(c.input, [&]<typename T>() {
        if constexpr (!std::is_same_v<T, double>) use(TensorCoreGemm<T>(c, backend));
      });
    }
  }
  dispatch_real(c.input, [&]<typename Real>() { use(ChunkedGemm<Backend, Real>(c)); });
}

// All images share the weight and the bias. If vmap's samples have their own, or each want their
// own gradient of them, they become groups of one convolution instead.
inline Fold fold_convolution(VmapCall& call) {
  const size_t weight = call.stacked.index("weight");
  const size_t bias = call.stacked.index("bias");
  const std::optional<size_t> mask = call.stacked.find("wanted");
  // A backward operator's first argument has no place among its results.
  const auto varies = [&](size_t index) {
    return call.batched[index] || (mask && call.stacked.arguments[*mask].toBoolList()[index - 1]);
  };
  if (!varies(weight) && !varies(bias)) {
    call.shared.set(weight).set(bias);
    return Fold::kIntoBatch;
  }
  call.by_outputs.set(weight);
  if (mask) call.results_by_outputs.set(weight - 1);
  return Fold::kIntoChannels;
}

struct DeformConv2dBackward {
  static constexpr std::string_view kSchema =
      "_deform_conv2d_backward(Tensor grad_output, Tensor input, Tensor offset, Tensor weight, "
      "Tensor? bias, int[2] stride, int[2] padding, int[2] dilation, Tensor? mask, bool[5] wanted) "
      "-> (Tensor grad_input, Tensor grad_offset, Tensor grad_weight, Tensor grad_bias, "
      "Tensor grad_mask)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> run(
      const Tensor& grad_output, const Tensor& input, const Tensor& offset, const Tensor& weight,
      const OptionalTensor& bias, Pair stride, Pair padding, Pair dilation,
      const OptionalTensor& mask, std::array<bool, 5> asked) {
    const Convolution c{input,  offset,  weight,   bias.value_or(Tensor()),
                        stride, padding, dilation, mask.value_or(Tensor())};
    c.check();
    Convolution::kCheck("grad_output", grad_output)
        .device_of(input)
        .dtype(input.scalar_type())
        .shape(c.output_sizes());
    const WantedGradients wanted{asked[0], asked[1], asked[2], asked[4] && c.mask.defined()};
    Tensor grad_bias = empty_gradient(c.bias, asked[3] && c.bias.defined());
    if constexpr (kComputes<Backend>) {
      if (grad_bias.defined()) at::sum_out(grad_bias, grad_output, at::IntArrayRef{0, 2, 3});
      if (c.has_terms()) {
        ConvolutionGradients of;
        with_gemm<Backend>(c, /*is_backward=*/true,
                           [&](auto gemm) { of = std::move(gemm).backward(grad_output, wanted); });
        return {of.input, of.offset, of.weight, grad_bias, of.mask};
      }
    }
    const ConvolutionGradients of{
        gradient_like(input, wanted.input), gradient_like(offset, wanted.offset),
        gradient_like(weight, wanted.weight), gradient_like(mask, wanted.mask)};
    if constexpr (kComputes<Backend>) need_kernel(true, of.input, of.offset, of.weight, of.mask);
    return {of.input, of.offset, of.weight, grad_bias, of.mask};
  }
};

struct DeformConv2d {
  static constexpr std::string_view kSchema =
      "deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? bias=None, "
      "int[2] stride=1, int[2] padding=0, int[2] dilation=1, Tensor? mask=None) -> Tensor";
  using Backward = DeformConv2dBackward;
  static constexpr auto kComposite = &composite::deform_conv2d;
  static constexpr VmapRule kVmap = fold_convolution;
  enum Argument : uint8_t { kInput = 0, kOffset = 1, kWeight = 2, kBias = 3, kMask = 7 };

  template <typename Backend>
  static Tensor run(const Tensor& input, const Tensor& offset, const Tensor& weight,
                    const OptionalTensor& bias, Pair stride, Pair padding, Pair dilation,
                    const OptionalTensor& mask) {
    const Convolution c{input,  offset,  weight,   bias.value_or(Tensor()),
                        stride, padding, dilation, mask.value_or(Tensor())};
    c.check();
    Tensor output = empty_output(c.output_sizes(), input.options(), input.suggest_memory_format());
    if constexpr (kComputes<Backend>) {
      if (c.has_terms()) {
        with_gemm<Backend>(c, /*is_backward=*/false,
                           [&](const auto& gemm) { gemm.forward(output); });
      } else {
        c.bias.defined() ? output.copy_(c.bias.view({-1, 1, 1})) : output.zero_();
      }
    }
    return output;
  }

  // As for conv2d, except that the offset and the mask keep their precision.
  static Tensor autocast(const Tensor& input, const Tensor& offset, const Tensor& weight,
                         const OptionalTensor& bias, Pair stride, Pair padding, Pair dilation,
                         const OptionalTensor& mask) {
    const auto narrowed = [](const Tensor& tensor) {
      const bool is_cast =
          tensor.defined() && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
      return is_cast ? tensor.to(autocast_dtype(tensor.is_cpu() ? at::kCPU : at::kCUDA)) : tensor;
    };
    return call<DeformConv2d>(narrowed(input), offset, narrowed(weight),
                              bias ? OptionalTensor(narrowed(*bias)) : std::nullopt, stride,
                              padding, dilation, mask);
  }

  // The three settings are one list: each saved value costs host time.
  using Saved = Tape<Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor, std::vector<int64_t>>;

  static Tensor forward(Saved tape, const Tensor& input, const Tensor& offset, const Tensor& weight,
                        const OptionalTensor& bias, Pair stride, Pair padding, Pair dilation,
                        const OptionalTensor& mask) {
    Tensor output =
        call<DeformConv2d>(input, offset, weight, bias, stride, padding, dilation, mask);
    tape.save(input, offset, weight, bias, mask,
              {stride[0], stride[1], padding[0], padding[1], dilation[0], dilation[1]});
    return output;
  }

  static void backward(Gradients& gradients, const Tensor& input, const Tensor& offset,
                       const Tensor& weight, const OptionalTensor& bias, const OptionalTensor& mask,
                       const std::vector<int64_t>& settings) {
    const std::array wanted{gradients.wanted(kInput), gradients.wanted(kOffset),
                            gradients.wanted(kWeight), gradients.wanted(kBias),
                            gradients.wanted(kMask)};
    const Pair all(settings);
    std::tie(gradients[kInput], gradients[kOffset], gradients[kWeight], gradients[kBias],
             gradients[kMask]) =
        call<Backward>(gradients.of_output(), input, offset, weight, bias, all.slice(0, 2),
                       all.slice(2, 2), all.slice(4, 2), mask, wanted);
  }
};

}  // namespace encoding_ops::ops::deformable
