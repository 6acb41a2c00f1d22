// The operator `channelnorm`.
#include "kernels/correlation/channelnorm.h"

#include <array>

#include "encoding_ops/correlation.h"
#include "ops/core/allocation.h"
#include "ops/core/operator.h"
#include "ops/correlation/composites.h"
#include "ops/correlation/feature_map.h"

namespace encoding_ops::ops {
namespace {

namespace correlation = kernels::correlation;

constexpr Checks kCheck("channelnorm");

std::array<c10::SymInt, 4> checked_output_sizes(const Tensor& input, int64_t norm_deg) {
  check_feature_map(kCheck, "input", input);
  kCheck.require(norm_deg >= 1, "norm_deg", "at least 1", norm_deg);
  return {input.sym_size(0), 1, input.sym_size(2), input.sym_size(3)};
}

// (B, pixels)
template <typename T>
kernels::View<T, 2> norms_view(const EvenlySpaced& norms) {
  const auto [data, sizes, strides] = norms.flat_view<T>();
  return {data, {sizes[0], sizes[2]}, {strides[0], strides[2]}};
}

struct ChannelNormBackward {
  static constexpr std::string_view kSchema =
      "_channelnorm_backward(Tensor grad_output, Tensor input, int norm_deg) -> Tensor";

  template <typename Backend>
  static Tensor run(const Tensor& grad_output, const Tensor& input, int64_t norm_deg) {
    const auto sizes = checked_output_sizes(input, norm_deg);
    kCheck("grad_output", grad_output).device_of(input).dtype(input.scalar_type()).shape(sizes);
    Tensor grad_input = empty_output(input.sym_sizes(), input.options());
    if constexpr (kComputes<Backend>) {
      if (input.numel() == 0) return grad_input;
      const Backend backend(input);
      const EvenlySpaced incoming(grad_output);
      const EvenlySpaced values(input);
      dispatch_floating(input, [&]<typename T>() {
        correlation::channel_norm_backward<T>(
            backend.context(), {.degree = norm_deg,
                                .grad_output = norms_view<const T>(incoming),
                                .input = values.flat_view<const T>(),
                                .grad_input = EvenlySpaced(grad_input).flat_view<T>()});
      });
    }
    return grad_input;
  }
};

struct ChannelNorm {
  static constexpr std::string_view kSchema = "channelnorm(Tensor input, int norm_deg=2) -> Tensor";
  using Backward = ChannelNormBackward;
  static constexpr auto kComposite = &composite::channelnorm;
  static constexpr VmapRule kVmap = fold_into_batch;
  enum Argument : uint8_t { kInput };

  template <typename Backend>
  static Tensor run(const Tensor& input, int64_t norm_deg) {
    const auto sizes = checked_output_sizes(input, norm_deg);
    Tensor output = empty_output(sizes, input.options());
    if constexpr (kComputes<Backend>) {
      if (input.numel() == 0) return output.zero_();
      const Backend backend(input);
      const EvenlySpaced values(input);
      dispatch_floating(input, [&]<typename T>() {
        correlation::channel_norm<T>(backend.context(),
                                     {.degree = norm_deg,
                                      .input = values.flat_view<const T>(),
                                      .output = norms_view<T>(EvenlySpaced(output))});
      });
    }
    return output;
  }

  using Saved = Tape<Tensor, int64_t>;

  static Tensor forward(Saved tape, const Tensor& input, int64_t norm_deg) {
    tape.save(input, norm_deg);
    return call<ChannelNorm>(input, norm_deg);
  }

  static void backward(Gradients& gradients, const Tensor& input, int64_t norm_deg) {
    gradients[kInput] = call<ChannelNormBackward>(gradients.of_output(), input, norm_deg);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(encoding, library) { define<ChannelNorm>(library); }

}  // namespace encoding_ops::ops

at::Tensor encoding_ops::channelnorm(const at::Tensor& input, int64_t norm_deg) {
  return ops::call<ops::ChannelNorm>(input, norm_deg);
}
