// The operator `moments`.
#include "kernels/syncbn/moments.h"

#include "encoding_ops/syncbn.h"
#include "ops/core/checks.h"
#include "ops/core/composite.h"
#include "ops/core/operator.h"
#include "ops/syncbn/layout.h"

namespace encoding_ops::ops {
namespace {

namespace syncbn = kernels::syncbn;

std::tuple<Tensor, Tensor> composite_moments(const Tensor& input) {
  const Tensor rows = as_rows(input);
  const c10::SymInt count = (rows.sym_size(0) * rows.sym_size(2)).max(1);
  return {channel_sums(rows) / count, channel_sums(rows * rows) / count};
}

struct MomentsBackward {
  static constexpr std::string_view kSchema =
      "_moments_backward(Tensor grad_mean, Tensor grad_mean_square, Tensor input) -> Tensor";

  template <typename Backend>
  static Tensor run(const Tensor& grad_mean, const Tensor& grad_mean_square, const Tensor& input) {
    const Checks check(kNameOf<MomentsBackward>);
    check("input", input).floating().min_rank(2);
    check("grad_mean", grad_mean)
        .device_of(input)
        .dtype(compute_dtype(input))
        .shape({input.sym_size(1)});
    check("grad_mean_square", grad_mean_square).like(grad_mean);

    const ChannelLayout layout(input);
    Tensor grad_input = layout.empty_like(input);
    if constexpr (kComputes<Backend>) {
      const Backend backend(input);
      const Tensor x = layout.dense(input);
      dispatch_floating(input, [&]<typename T>() {
        using Real = kernels::Compute<T>;
        syncbn::moments_backward<T>(backend.context(),
                                    {.grad_mean = view<const Real, 1>(grad_mean),
                                     .grad_mean_square = view<const Real, 1>(grad_mean_square),
                                     .input = layout.view<const T>(x),
                                     .grad_input = layout.view<T>(grad_input)});
      });
    }
    return grad_input;
  }
};

struct Moments {
  static constexpr std::string_view kSchema = "moments(Tensor input) -> (Tensor, Tensor)";
  using Backward = MomentsBackward;
  static constexpr auto kComposite = &composite_moments;
  static constexpr VmapRule kVmap = fold_into_channels;
  enum Argument : uint8_t { kInput };

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& input) {
    const Checks check(kNameOf<Moments>);
    check("input", input).floating().min_rank(2);

    Tensor mean = empty_statistics({input.sym_size(1)}, input);
    Tensor mean_square = empty_statistics({input.sym_size(1)}, input);
    if constexpr (kComputes<Backend>) {
      const Backend backend(input);
      const ChannelLayout layout(input);
      const Tensor x = layout.dense(input);
      dispatch_floating(input, [&]<typename T>() {
        using Real = kernels::Compute<T>;
        syncbn::moments<T>(backend.context(), {.input = layout.view<const T>(x),
                                               .mean = view<Real, 1>(mean),
                                               .mean_square = view<Real, 1>(mean_square)});
      });
    }
    return {mean, mean_square};
  }

  using Saved = Tape<Tensor>;

  static std::tuple<Tensor, Tensor> forward(Saved tape, const Tensor& input) {
    tape.save(input);
    return call<Moments>(input);
  }

  static void backward(Gradients& gradients, const Tensor& input) {
    gradients[kInput] =
        call<MomentsBackward>(gradients.of_output(0), gradients.of_output(1), input);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(encoding, library) { define<Moments>(library); }

}  // namespace encoding_ops::ops

std::tuple<at::Tensor, at::Tensor> encoding_ops::moments(const at::Tensor& input) {
  return ops::call<ops::Moments>(input);
}
