// The operator `_max_pool`. `optimize` calls it, and never while a graph is recorded.
#include "kernels/syncbn/max_pool.h"

#include <ATen/ops/zeros.h>

#include "ops/core/allocation.h"
#include "ops/core/checks.h"
#include "ops/core/composite.h"
#include "ops/core/operator.h"

namespace encoding_ops::ops {
namespace {

struct PoolWindow {
  int64_t size;
  int64_t stride;
  int64_t padding;

  // The shape of the result, after checking the window and the input's shape.
  [[nodiscard]] c10::SymDimVector pooled_shape(const Checks& check, std::string_view name,
                                               c10::SymIntArrayRef input_shape) const {
    constexpr int64_t kMaxSize = kernels::syncbn::PoolGeometry::kMaxSize;
    check.require(1 <= size && size <= kMaxSize, "size", "from 1 to 15", size);
    check.require(1 <= stride && stride <= size, "stride", "from 1 to the size", stride);
    check.require(0 <= padding && padding <= size / 2, "padding", "from 0 to half the size",
                  padding);
    c10::SymDimVector shape(input_shape.begin(), input_shape.end());
    const auto require = [&](bool holds, std::string_view expected) {
      check.require(holds, name, expected, "shape ", input_shape);
    };
    // Padding can add a row and a column.
    require(shape[1] * (shape[2] + 1) * (shape[3] + 1) < (1 << 30),
            "of images with fewer than 2^30 elements");
    for (c10::SymInt* side : {&shape[2], &shape[3]}) {
      require(*side >= std::max<int64_t>(size - 2 * padding, 1), "no smaller than the window");
      *side = (*side + 2 * padding - size) / stride + 1;
    }
    return shape;
  }

  [[nodiscard]] kernels::syncbn::PoolGeometry between(const Tensor& input,
                                                      const Tensor& output) const {
    const auto narrowed = [](int64_t value) { return static_cast<int>(value); };
    return {.size = narrowed(size),
            .stride = narrowed(stride),
            .padding = narrowed(padding),
            .images = input.size(0),
            .channels = narrowed(input.size(1)),
            .input = {narrowed(input.size(2)), narrowed(input.size(3))},
            .output = {narrowed(output.size(2)), narrowed(output.size(3))}};
  }
};

struct MaxPoolBackward {
  static constexpr std::string_view kSchema =
      "_max_pool_backward(Tensor grad_output, Tensor argmax, SymInt[2] input_size, int size, "
      "int stride, int padding) -> Tensor";
  static constexpr VmapRule kVmap = fold_into_batch;

  template <typename Backend>
  static Tensor run(const Tensor& grad_output, const Tensor& argmax, c10::SymIntArrayRef input_size,
                    int64_t size, int64_t stride, int64_t padding) {
    const Checks check(kNameOf<MaxPoolBackward>);
    const PoolWindow window{size, stride, padding};
    check("grad_output", grad_output).floating().rank(4);
    check.require(input_size.size() == 2 && input_size[0] > 0 && input_size[1] > 0, "input_size",
                  "a positive height and width", input_size);
    const c10::SymDimVector shape = input_shape(grad_output, input_size);
    check.countable("input_size", shape);
    const c10::SymDimVector pooled = window.pooled_shape(check, "input_size", shape);
    check("grad_output", grad_output).shape(pooled);
    check("argmax", argmax).device_of(grad_output).dtype(at::kByte).shape(pooled);

    Tensor grad_input = empty_output_channels_last(shape, grad_output.options());
    if constexpr (kComputes<Backend>) {
      if (grad_input.numel() == 0) return grad_input;
      const Backend backend(grad_output);
      const Tensor dy = grad_output.contiguous(at::MemoryFormat::ChannelsLast);
      const Tensor taps = argmax.contiguous(at::MemoryFormat::ChannelsLast);
      dispatch_floating(dy, [&]<typename T>() {
        kernels::syncbn::max_pool_backward<T>(backend.context(),
                                              {window.between(grad_input, dy), data<const T>(dy),
                                               data<const uint8_t>(taps), data<T>(grad_input)});
      });
    }
    return grad_input;
  }

  static c10::SymDimVector input_shape(const Tensor& output, c10::SymIntArrayRef input_size) {
    return {output.sym_size(0), output.sym_size(1), input_size[0], input_size[1]};
  }

  static Tensor scatter(const Tensor& grad_output, const Tensor& argmax,
                        c10::SymIntArrayRef input_size, int64_t size, int64_t stride,
                        int64_t padding) {
    const Tensor dy = composite::widened(grad_output);
    const Tensor zeros = at::zeros_symint(input_shape(dy, input_size), dy.options());
    const auto starts = [&](int64_t dim) {
      return composite::indices_along(argmax, dim, at::kLong) * stride - padding;
    };
    const composite::Pixels winners{starts(2) + argmax.div(size, "floor"),
                                    starts(3) + argmax.remainder(size)};
    return zeros.flatten(2)
        .scatter_add(2, winners.flat_in(zeros).flatten(2), dy.flatten(2))
        .view_symint(zeros.sym_sizes())
        .to(grad_output.scalar_type());
  }
  static constexpr auto kComposite = &scatter;
};

struct MaxPool {
  static constexpr std::string_view kSchema =
      "_max_pool(Tensor input, int size, int stride, int padding) "
      "-> (Tensor output, Tensor argmax)";

  template <typename Backend>
  static std::tuple<Tensor, Tensor> run(const Tensor& input, int64_t size, int64_t stride,
                                        int64_t padding) {
    const Checks check(kNameOf<MaxPool>);
    const PoolWindow window{size, stride, padding};
    check("input", input).floating().rank(4);
    const c10::SymDimVector shape = window.pooled_shape(check, "input", input.sym_sizes());

    Tensor output = empty_output_channels_last(shape, input.options());
    Tensor argmax = empty_output_channels_last(shape, input.options().dtype(at::kByte));
    if constexpr (kComputes<Backend>) {
      if (output.numel() == 0) return {output, argmax};
      const Backend backend(input);
      const Tensor x = input.contiguous(at::MemoryFormat::ChannelsLast);
      dispatch_floating(x, [&]<typename T>() {
        kernels::syncbn::max_pool<T>(
            backend.context(),
            {window.between(x, output), data<const T>(x), data<T>(output), data<uint8_t>(argmax)});
      });
    }
    return {output, argmax};
  }

  using Saved = Tape<Tensor, std::vector<c10::SymInt>, int64_t, int64_t, int64_t>;

  static std::tuple<Tensor, Tensor> forward(Saved tape, const Tensor& input, int64_t size,
                                            int64_t stride, int64_t padding) {
    const auto [output, argmax] = call<MaxPool>(input, size, stride, padding);
    tape.mark_non_differentiable(argmax);
    tape.skip_zero_gradients();
    tape.save(argmax, input.sym_sizes().slice(2).vec(), size, stride, padding);
    return {output, argmax};
  }

  static void backward(Gradients& gradients, const Tensor& argmax,
                       const std::vector<c10::SymInt>& input_size, int64_t size, int64_t stride,
                       int64_t padding) {
    if (!gradients.of_output().defined()) return;
    gradients[0] =
        call<MaxPoolBackward>(gradients.of_output(), argmax, input_size, size, stride, padding);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(encoding, library) { define<MaxPool, MaxPoolBackward>(library); }

}  // namespace encoding_ops::ops
