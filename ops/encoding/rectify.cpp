// The operator `rectify`, and its in-place form for RFConv2d.
#include "kernels/encoding/rectify.h"

#include <ATen/ops/empty_permuted.h>

#include <limits>
#include <vector>

#include "encoding_ops/encoding.h"
#include "ops/core/allocation.h"
#include "ops/core/checks.h"
#include "ops/core/operator.h"
#include "ops/core/torch_compat.h"
#include "ops/core/views.h"

namespace encoding_ops::ops {
namespace {

namespace encoding = kernels::encoding;
using Ints = at::IntArrayRef;

constexpr Checks kCheck("rectify");

// The convolution whose output is rectified.
struct Convolution {
  c10::SymIntArrayRef input_size;
  Ints kernel_size;
  Ints stride;
  Ints padding;
  Ints dilation;
  bool average;

  void check(const Tensor& output) const {
    kCheck("output", output).floating();
    kCheck.require(output.dim() == 3 || output.dim() == 4, "output", "of 3 or 4 dimensions",
                   "shape ", output.sym_sizes());
    const auto is_positive = [](const c10::SymInt& size) {
      return expect(size.sym_gt(0)) && size.maybe_as_int().value_or(0) < (int64_t{1} << 62);
    };
    kCheck.require(input_size.size() == 2 && std::ranges::all_of(input_size, is_positive),
                   "input_size", "two positive sizes", input_size);
    check_setting("kernel_size", kernel_size, 1);
    check_setting("stride", stride, 1);
    check_setting("padding", padding, 0);
    check_setting("dilation", dilation, 1);

    c10::SymDimVector expected(output.sym_sizes().begin(), output.sym_sizes().end() - 2);
    expected.append({output_size(0), output_size(1)});
    kCheck("output", output).shape(expected);
  }

  [[nodiscard]] encoding::Window window() const {
    const auto axis = [&](int i) {
      return encoding::Axis(input_size[i].expect_int(), output_size(i).expect_int(), kernel_size[i],
                            stride[i], padding[i], dilation[i]);
    };
    return {axis(0), axis(1), average};
  }

 private:
  // The upper limit keeps products of two settings from overflowing.
  static void check_setting(std::string_view name, Ints values, int64_t least) {
    const auto in_range = [=](int64_t value) {
      return value >= least && value <= std::numeric_limits<int32_t>::max();
    };
    kCheck.require(
        values.size() == 2 && std::ranges::all_of(values, in_range), name,
        least == 0 ? "two integers from 0 to 2^31 - 1" : "two integers from 1 to 2^31 - 1", values);
  }

  [[nodiscard]] c10::SymInt output_size(int i) const {
    const c10::SymInt room =
        input_size[i] + 2 * padding[i] - dilation[i] * (kernel_size[i] - 1) - 1;
    // A plain integer divides towards zero, a symbolic one downwards.
    const int64_t known = room.maybe_as_int().value_or(0);
    return known < 0 ? 1 - kernels::ceil_div(-known, stride[i]) : room / stride[i] + 1;
  }
};

Tensor with_batch(const Tensor& tensor) { return tensor.dim() == 3 ? tensor.unsqueeze(0) : tensor; }

bool is_channels_last(const Tensor& output) {
  if (output.dim() == 4) return output.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
  return true_if_known(output.sym_stride(0).sym_lt(output.sym_stride(2)));
}

at::MemoryFormat format_of(const Tensor& output) {
  return is_channels_last(output) ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
}

// `source` and `result` are 4-D and dense in the same format.
template <typename Backend>
void scale_everything(const Convolution& convolution, const Tensor& source, const Tensor& result) {
  const Backend backend(source);
  dispatch_floating(source, [&]<typename T>() {
    encoding::rectify<T>(backend.context(), {.window = convolution.window(),
                                             .result = view<T, 4>(result),
                                             .source = data<const T>(source)});
  });
}

// The gradient of both forms is the rectified incoming gradient.
struct RectifyGradient {
  // The input's size, and all other settings in one list: each saved value costs host time.
  using Saved = Tape<c10::SymInt, c10::SymInt, std::vector<int64_t>>;

  static void save(const Saved& tape, const Convolution& c) {
    tape.save(c.input_size[0], c.input_size[1],
              {c.kernel_size[0], c.kernel_size[1], c.stride[0], c.stride[1], c.padding[0],
               c.padding[1], c.dilation[0], c.dilation[1], c.average ? 1 : 0});
  }

  static void backward(Gradients& gradients, const c10::SymInt& height, const c10::SymInt& width,
                       Ints settings);
};

struct Rectify : RectifyGradient {
  static constexpr std::string_view kSchema =
      "rectify(Tensor output, SymInt[2] input_size, int[2] kernel_size, int[2] stride, "
      "int[2] padding, int[2] dilation, bool average=False) -> Tensor";
  static constexpr size_t kLinearArguments = 1;
  static constexpr VmapRule kVmap = fold_into_batch;

  template <typename Backend>
  static Tensor run(const Tensor& output, c10::SymIntArrayRef input_size, Ints kernel_size,
                    Ints stride, Ints padding, Ints dilation, bool average) {
    const Convolution convolution{input_size, kernel_size, stride, padding, dilation, average};
    convolution.check(output);
    const c10::SymIntArrayRef sizes = output.sym_sizes();
    const at::MemoryFormat format = format_of(output);
    Tensor result = output.dim() == 3 && format == at::MemoryFormat::ChannelsLast
                        ? at::empty_permuted_symint(sizes, {1, 2, 0}, output.options())
                        : empty_output(sizes, output.options(), format);
    if constexpr (kComputes<Backend>) {
      if (output.numel() == 0) return result;
      scale_everything<Backend>(convolution, with_batch(output).contiguous(format),
                                with_batch(result));
    }
    return result;
  }

  static Tensor forward(Saved tape, const Tensor& output, c10::SymIntArrayRef input_size,
                        Ints kernel_size, Ints stride, Ints padding, Ints dilation, bool average) {
    Tensor result =
        call<Rectify>(output, input_size, kernel_size, stride, padding, dilation, average);
    save(tape, {input_size, kernel_size, stride, padding, dilation, average});
    return result;
  }
};

void RectifyGradient::backward(Gradients& gradients, const c10::SymInt& height,
                               const c10::SymInt& width, Ints settings) {
  gradients[0] = call<Rectify>(gradients.of_output(), std::array{height, width},
                               settings.slice(0, 2), settings.slice(2, 2), settings.slice(4, 2),
                               settings.slice(6, 2), settings.back() != 0);
}

// It returns nothing: torch.compile cannot functionalize an operator that returns its input.
struct RectifyMemory {
  static constexpr std::string_view kSchema =
      "_rectify_inplace(Tensor(a!) output, SymInt[2] input_size, int[2] kernel_size, "
      "int[2] stride, int[2] padding, int[2] dilation, bool average) -> ()";

  template <typename Backend>
  static void run(const Tensor& output, c10::SymIntArrayRef input_size, Ints kernel_size,
                  Ints stride, Ints padding, Ints dilation, bool average) {
    const Convolution convolution{input_size, kernel_size, stride, padding, dilation, average};
    convolution.check(output);
    if constexpr (kComputes<Backend>) {
      kCheck("output", output).writable();
      if (output.numel() == 0) return;
      const Tensor batch = with_batch(output);
      if (average) {
        const Tensor dense = batch.contiguous(format_of(output));
        scale_everything<Backend>(convolution, dense, dense);
        if (!dense.is_same(batch)) batch.copy_(dense);
      } else {
        const Backend backend(output);
        dispatch_floating(output, [&]<typename T>() {
          encoding::rectify_border(backend.context(), convolution.window(), view<T, 4>(batch));
        });
      }
      announce_change(output);
    }
  }
};

struct RectifyInPlace : RectifyGradient {
  static constexpr std::string_view kSchema =
      "_rectify_(Tensor(a!) output, SymInt[2] input_size, int[2] kernel_size, int[2] stride, "
      "int[2] padding, int[2] dilation, bool average=False) -> Tensor(a!)";
  static constexpr bool kDecomposes = true;

  template <typename Backend>
  static Tensor& run(Tensor& output, c10::SymIntArrayRef input_size, Ints kernel_size, Ints stride,
                     Ints padding, Ints dilation, bool average) {
    RectifyMemory::run<Backend>(output, input_size, kernel_size, stride, padding, dilation,
                                average);
    return output;
  }

  static Tensor& forward(Saved tape, Tensor& output, c10::SymIntArrayRef input_size,
                         Ints kernel_size, Ints stride, Ints padding, Ints dilation, bool average) {
    kCheck("output", output).autograd_may_overwrite(records_gradient(output));
    call<RectifyMemory>(output, input_size, kernel_size, stride, padding, dilation, average);
    tape.mark_dirty(output);
    save(tape, {input_size, kernel_size, stride, padding, dilation, average});
    return output;
  }

  static Tensor& through_copy(Tensor& output, c10::SymIntArrayRef input_size, Ints kernel_size,
                              Ints stride, Ints padding, Ints dilation, bool average) {
    return output.copy_(
        call<Rectify>(output, input_size, kernel_size, stride, padding, dilation, average));
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(encoding, library) {
  define<Rectify, RectifyInPlace, RectifyMemory>(library);
}

}  // namespace encoding_ops::ops

at::Tensor encoding_ops::rectify(const at::Tensor& output, std::array<int64_t, 2> input_size,
                                 const RectifyOptions& options) {
  return ops::call<ops::Rectify>(output, c10::fromIntArrayRefSlow(input_size), options.kernel_size,
                                 options.stride, options.padding, options.dilation,
                                 options.average);
}
