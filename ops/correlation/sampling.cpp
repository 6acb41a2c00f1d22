// The operators that read a map at real positions: `local_correlation` and `resample2d`.
#include <array>
#include <limits>

#include "encoding_ops/correlation.h"
#include "kernels/correlation/local.h"
#include "kernels/correlation/resample.h"
#include "ops/core/gradients.h"
#include "ops/core/operator.h"
#include "ops/correlation/composites.h"
#include "ops/correlation/feature_map.h"

namespace encoding_ops::ops {
namespace {

namespace correlation = kernels::correlation;

// A checked flow or coords. It may have any floating dtype, of which the kernels take two.
class Positions {
 public:
  Positions(const Checks& check, std::string_view name, const Tensor& given, const Tensor& map)
      : given_(given) {
    check(name, given)
        .floating()
        .device_of(map)
        .shape({map.sym_size(0), 2, map.sym_size(2), map.sym_size(3)});
    dtype_ = given.scalar_type() == map.scalar_type() ? map.scalar_type() : compute_dtype(map);
  }

  [[nodiscard]] Tensor for_kernel() const {
    if (given_.scalar_type() != at::kDouble || dtype_ == at::kDouble) return given_.to(dtype_);
    // A far position is valid and an infinite one is not, so none may overflow.
    constexpr double kLargest = std::numeric_limits<float>::max();
    return given_.where(given_.isinf(), given_.clamp(-kLargest, kLargest)).to(dtype_);
  }

  // Calls fill(tensor) with `gradient`, or with a stand-in that has the kernel's dtype.
  template <typename Fill>
  void fill_gradient(const Tensor& gradient, const Fill& fill) const {
    if (!gradient.defined() || gradient.scalar_type() == dtype_) return fill(gradient);
    const Tensor stand_in = empty_output(gradient.sym_sizes(), gradient.options().dtype(dtype_));
    fill(stand_in);
    gradient.copy_(stand_in);
  }

 private:
  const Tensor& given_;
  at::ScalarType dtype_;
};

// The inner operators report errors under the name that the user called.
constexpr Checks kCheckLocal("local_correlation");
constexpr Checks kCheckResample("resample2d");

Positions check_local(const Tensor& fmap1, const Tensor& fmap2, const Tensor& coords,
                      int64_t radius) {
  check_feature_map(kCheckLocal, "fmap1", fmap1);
  check_feature_map(kCheckLocal, "fmap2", fmap2);
  kCheckLocal("fmap2", fmap2)
      .device_of(fmap1)
      .dtype(fmap1.scalar_type())
      .shape({fmap1.sym_size(0), fmap1.sym_size(1), fmap2.sym_size(2), fmap2.sym_size(3)});
  check_range(kCheckLocal, "radius", radius, 0, correlation::kMaxRadius);
  return {kCheckLocal, "coords", coords, fmap1};
}

std::array<c10::SymInt, 4> local_output_sizes(const Tensor& fmap1, int64_t radius) {
  const int64_t diameter = 2 * radius + 1;
  std::array<c10::SymInt, 4> sizes{fmap1.sym_size(0), diameter * diameter, fmap1.sym_size(2),
                                   fmap1.sym_size(3)};
  kCheckLocal.countable("the output", sizes);
  return sizes;
}

// Calls launch(context, LocalInputs<T>).
template <typename Backend, typename Launch>
void launch_local(const Tensor& fmap1, const Tensor& fmap2, const Positions& positions,
                  int64_t radius, const Launch& launch) {
  const Backend backend(fmap1);
  const EvenlySpaced first(fmap1);
  const EvenlySpaced second(fmap2);
  const Tensor coords = positions.for_kernel();
  dispatch_floating(fmap1, [&]<typename T>() {
    launch(backend.context(), correlation::LocalInputs<T>{.first = first.view<const T>(),
                                                          .second = second.view<const T>(),
                                                          .coords = mixed_view<const T, 4>(coords),
                                                          .radius = static_cast<int>(radius)});
  });
}

struct LocalCorrelationBackward {
  static constexpr std::string_view kSchema =
      "_local_correlation_backward(Tensor grad_output, Tensor fmap1, Tensor fmap2, Tensor coords, "
      "int radius, bool[3] wanted) -> (Tensor, Tensor, Tensor)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor, Tensor> run(const Tensor& grad_output, const Tensor& fmap1,
                                                const Tensor& fmap2, const Tensor& coords,
                                                int64_t radius, std::array<bool, 3> wanted) {
    const Positions positions = check_local(fmap1, fmap2, coords, radius);
    kCheckLocal("grad_output", grad_output)
        .device_of(fmap1)
        .dtype(fmap1.scalar_type())
        .shape(local_output_sizes(fmap1, radius));

    const Tensor grad_first = empty_gradient(fmap1, wanted[0]);
    const Tensor grad_second = empty_gradient(fmap2, wanted[1]);
    const Tensor grad_coords = empty_gradient(coords, wanted[2]);
    if constexpr (kComputes<Backend>) {
      const bool empty = fmap1.numel() == 0 || fmap2.numel() == 0;
      if (need_kernel(empty, grad_first, grad_second, grad_coords)) {
        positions.fill_gradient(grad_coords, [&](const Tensor& of_coords) {
          launch_local<Backend>(
              fmap1, fmap2, positions, radius,
              [&]<typename T>(const auto& context, const correlation::LocalInputs<T>& inputs) {
                correlation::look_up_backward<T>(context, inputs,
                                                 {.of_output = view<const T, 4>(grad_output),
                                                  .of_first = view<T, 4>(grad_first),
                                                  .of_second = view<T, 4>(grad_second),
                                                  .of_coords = mixed_view<T, 4>(of_coords)});
              });
        });
      }
    }
    return {grad_first, grad_second, grad_coords};
  }
};

struct LocalCorrelation {
  static constexpr std::string_view kSchema =
      "local_correlation(Tensor fmap1, Tensor fmap2, Tensor coords, int radius) -> Tensor";
  using Backward = LocalCorrelationBackward;
  static constexpr auto kComposite = &composite::local_correlation;
  static constexpr VmapRule kVmap = fold_into_batch;
  enum Argument : uint8_t { kFmap1, kFmap2, kCoords };

  template <typename Backend>
  static Tensor run(const Tensor& fmap1, const Tensor& fmap2, const Tensor& coords,
                    int64_t radius) {
    const Positions positions = check_local(fmap1, fmap2, coords, radius);
    Tensor output = empty_output(local_output_sizes(fmap1, radius), fmap1.options());
    if constexpr (kComputes<Backend>) {
      if (output.numel() == 0) return output;
      // Empty maps need the kernel too: a position that is not finite still gives NaN.
      launch_local<Backend>(
          fmap1, fmap2, positions, radius,
          [&]<typename T>(const auto& context, const correlation::LocalInputs<T>& inputs) {
            correlation::look_up(context, inputs, view<T, 4>(output));
          });
    }
    return output;
  }

  using Saved = Tape<Tensor, Tensor, Tensor, int64_t>;

  static Tensor forward(Saved tape, const Tensor& fmap1, const Tensor& fmap2, const Tensor& coords,
                        int64_t radius) {
    tape.save(fmap1, fmap2, coords, radius);
    return call<LocalCorrelation>(fmap1, fmap2, coords, radius);
  }

  static void backward(Gradients& gradients, const Tensor& fmap1, const Tensor& fmap2,
                       const Tensor& coords, int64_t radius) {
    const std::array wanted{gradients.wanted(kFmap1), gradients.wanted(kFmap2),
                            gradients.wanted(kCoords)};
    std::tie(gradients[kFmap1], gradients[kFmap2], gradients[kCoords]) =
        call<LocalCorrelationBackward>(gradients.of_output(), fmap1, fmap2, coords, radius, wanted);
  }

  static Tensor autocast(const Tensor& fmap1, const Tensor& fmap2, const Tensor& coords,
                         int64_t radius) {
    return call<LocalCorrelation>(promoted(fmap1, fmap2), promoted(fmap2, fmap1), coords, radius);
  }
};

Positions check_resample(const Tensor& input, const Tensor& flow, int64_t kernel_size) {
  // Each output reads the square of this many pixels, however small the frame is.
  constexpr int64_t kLargestKernel = 1024;
  check_feature_map(kCheckResample, "input", input);
  check_range(kCheckResample, "kernel_size", kernel_size, 1, kLargestKernel);
  return {kCheckResample, "flow", flow, input};
}

// Of a tensor that is dense in the input's format, with one set of strides for each format.
template <typename T>
kernels::View<T, 4> dense_view(const Tensor& tensor) {
  return tensor.defined() ? EvenlySpaced(tensor).view<T>() : kernels::View<T, 4>{};
}

// Calls launch(context, ResampleInputs<T>).
template <typename Backend, typename Launch>
void launch_resample(const Tensor& input, const Positions& positions, int64_t kernel_size,
                     bool bilinear, const Launch& launch) {
  const Backend backend(input);
  const Tensor dense = input.contiguous(input.suggest_memory_format());
  const Tensor flow = positions.for_kernel();
  dispatch_floating(input, [&]<typename T>() {
    launch(backend.context(), correlation::ResampleInputs<T>{
                                  .input = dense_view<const T>(dense),
                                  .flow = mixed_view<const T, 4>(flow),
                                  .kernel_size = bilinear ? static_cast<int>(kernel_size) : 1,
                                  .bilinear = bilinear});
  });
}

struct Resample2dBackward {
  static constexpr std::string_view kSchema =
      "_resample2d_backward(Tensor grad_output, Tensor input, Tensor flow, int kernel_size, "
      "bool bilinear, bool[2] wanted) -> (Tensor, Tensor)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& grad_output, const Tensor& input,
                                        const Tensor& flow, int64_t kernel_size, bool bilinear,
                                        std::array<bool, 2> wanted) {
    const Positions positions = check_resample(input, flow, kernel_size);
    kCheckResample("grad_output", grad_output).like(input);

    const Tensor grad_input = gradient_like(input, wanted[0]);
    const Tensor grad_flow = empty_gradient(flow, wanted[1]);
    if constexpr (kComputes<Backend>) {
      if (need_kernel(input.numel() == 0, grad_input, grad_flow)) {
        positions.fill_gradient(grad_flow, [&](const Tensor& of_flow) {
          launch_resample<Backend>(
              input, positions, kernel_size, bilinear,
              [&]<typename T>(const auto& context, const correlation::ResampleInputs<T>& inputs) {
                correlation::resample_backward<T>(context, inputs,
                                                  {.of_output = view<const T, 4>(grad_output),
                                                   .of_input = dense_view<T>(grad_input),
                                                   .of_flow = mixed_view<T, 4>(of_flow)});
              });
        });
      }
    }
    return {grad_input, grad_flow};
  }
};

struct Resample2d {
  static constexpr std::string_view kSchema =
      "resample2d(Tensor input, Tensor flow, int kernel_size=1, bool bilinear=True) -> Tensor";
  using Backward = Resample2dBackward;
  static constexpr auto kComposite = &composite::resample2d;
  static constexpr VmapRule kVmap = fold_into_batch;
  enum Argument : uint8_t { kInput, kFlow };

  template <typename Backend>
  static Tensor run(const Tensor& input, const Tensor& flow, int64_t kernel_size, bool bilinear) {
    const Positions positions = check_resample(input, flow, kernel_size);
    Tensor output = empty_output(input.sym_sizes(), input.options(), input.suggest_memory_format());
    if constexpr (kComputes<Backend>) {
      if (output.numel() == 0) return output;
      launch_resample<Backend>(
          input, positions, kernel_size, bilinear,
          [&]<typename T>(const auto& context, const correlation::ResampleInputs<T>& inputs) {
            correlation::resample(context, inputs, dense_view<T>(output));
          });
    }
    return output;
  }

  using Saved = Tape<Tensor, Tensor, int64_t, bool>;

  static Tensor forward(Saved tape, const Tensor& input, const Tensor& flow, int64_t kernel_size,
                        bool bilinear) {
    tape.save(input, flow, kernel_size, bilinear);
    return call<Resample2d>(input, flow, kernel_size, bilinear);
  }

  static void backward(Gradients& gradients, const Tensor& input, const Tensor& flow,
                       int64_t kernel_size, bool bilinear) {
    const std::array wanted{gradients.wanted(kInput), gradients.wanted(kFlow)};
    std::tie(gradients[kInput], gradients[kFlow]) =
        call<Resample2dBackward>(gradients.of_output(), input, flow, kernel_size, bilinear, wanted);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(encoding, library) { define<LocalCorrelation, Resample2d>(library); }

}  // namespace encoding_ops::ops

at::Tensor encoding_ops::local_correlation(const at::Tensor& fmap1, const at::Tensor& fmap2,
                                           const at::Tensor& coords, int64_t radius) {
  return ops::call<ops::LocalCorrelation>(fmap1, fmap2, coords, radius);
}

at::Tensor encoding_ops::resample2d(const at::Tensor& input, const at::Tensor& flow,
                                    int64_t kernel_size, bool bilinear) {
  return ops::call<ops::Resample2d>(input, flow, kernel_size, bilinear);
}
