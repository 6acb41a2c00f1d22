// What encode, scaled_l2 and aggregate share: checks, allocation and the call of their kernel.
#pragma once

#include <array>

#include "kernels/core/integer.h"
#include "kernels/encoding/encoding.h"
#include "ops/core/allocation.h"
#include "ops/core/backend.h"
#include "ops/core/checks.h"
#include "ops/core/torch_compat.h"
#include "ops/core/views.h"

namespace encoding_ops::ops::encoding {

using kernels::encoding::Task;
using Wanted = std::array<bool, 3>;  // the gradients, in the order of the arguments

// Named as in kernels::encoding::Params. Any may be undefined.
struct Inputs {
  Tensor scale{};
  Tensor given_table{};
  Tensor grad_encoded{};
};
struct Results {
  Tensor result_table{};
  Tensor encoded{};
  Tensor grad_x{};
  Tensor grad_codewords{};
  Tensor grad_scale{};
};

enum class Features : uint8_t {
  kSecond,  // x is (B, D, *)
  kLast,    // x is (B, N, D)
};

// Checked x and codewords.
class Problem {
 public:
  Problem(Checks check, Features features, const Tensor& x, const Tensor& codewords)
      : check_(check), features_last_(features == Features::kLast), x_(x), codewords_(codewords) {
    features_last_ ? check("x", x).floating().rank(3) : check("x", x).floating().min_rank(3);
    check("codewords", codewords).parameter_for(x).rank(2);
    check("codewords", codewords).shape({count(), x.sym_size(features_last_ ? 2 : 1)});
    second_innermost_ = true_if_known(x.sym_stride(1).sym_lt(x.sym_stride(-1)));
  }

  [[nodiscard]] std::array<c10::SymInt, 3> table_sizes() const {
    const c10::SymIntArrayRef positions =
        features_last_ ? x_.sym_sizes().slice(1, 1) : x_.sym_sizes().slice(2);
    return {x_.sym_size(0), c10::multiply_integers(positions), count()};
  }
  [[nodiscard]] std::array<c10::SymInt, 3> encoded_sizes() const {
    return {x_.sym_size(0), count(), codewords_.sym_size(1)};
  }

  void check_scale(const Tensor& scale) const { check("scale", scale, {count()}); }
  void check(std::string_view name, const Tensor& tensor, c10::SymIntArrayRef sizes) const {
    check_(name, tensor).parameter_for(x_).shape(sizes);
  }

  // Of x's dtype, or with `wide` of the one that x is computed in.
  [[nodiscard]] Tensor empty(c10::SymIntArrayRef sizes, bool wide) const {
    check_.countable("the output", sizes);
    return empty_output(sizes, x_.options().dtype(wide ? compute_dtype(x_) : x_.scalar_type()));
  }
  [[nodiscard]] Tensor gradient_for_x(bool wanted) const {
    if (!wanted || !second_innermost_) return gradient_for(x_, wanted);
    return empty_output_channels_last(x_.sym_sizes(), x_.options());
  }
  [[nodiscard]] static Tensor gradient_for(const Tensor& tensor, bool wanted) {
    return wanted ? empty_output(tensor.sym_sizes(), tensor.options()) : Tensor();
  }
  [[nodiscard]] Results gradients_with(const Tensor& scale, Wanted wanted) const {
    return {.grad_x = gradient_for_x(wanted[0]),
            .grad_codewords = gradient_for(codewords_, wanted[1]),
            .grad_scale = gradient_for(scale, wanted[2])};
  }

  template <typename Backend>
  void solve(Task task, const Inputs& inputs, const Results& results) const {
    if constexpr (kComputes<Backend>) {
      const std::array all{&results.result_table, &results.encoded, &results.grad_x,
                           &results.grad_codewords, &results.grad_scale};
      if (std::ranges::none_of(all, [](const Tensor* result) { return result->defined(); })) return;
      if (x_.numel() == 0 || codewords_.numel() == 0) {  // every result is an empty sum
        for (const Tensor* result : all) {
          if (result->defined()) result->zero_();
        }
        return;
      }
      const Backend backend(x_);
      const Tensor x = second_innermost_ ? x_.movedim(1, -1).contiguous() : x_.contiguous();
      const Tensor codewords = aligned(codewords_);
      Inputs dense = inputs;
      if (dense.grad_encoded.defined()) dense.grad_encoded = aligned(dense.grad_encoded);
      dispatch_floating(x, [&]<typename T>() {
        kernels::encoding::run(backend.context(), params<T>(task, x, codewords, dense, results));
      });
    }
  }

 private:
  // A parameter may be a view into a flat buffer, and the kernels need it aligned.
  static Tensor aligned(const Tensor& small) {
    return kernels::is_aligned(small.const_data_ptr()) ? small.contiguous()
                                                       : small.clone(at::MemoryFormat::Contiguous);
  }

  [[nodiscard]] c10::SymInt count() const { return codewords_.sym_size(0); }

  template <typename T>
  [[nodiscard]] kernels::encoding::Params<T> params(Task task, const Tensor& dense_x,
                                                    const Tensor& dense_codewords,
                                                    const Inputs& inputs,
                                                    const Results& results) const {
    const int64_t images = x_.size(0);
    const int64_t features = codewords_.size(1);
    const int64_t positions = x_.numel() / images / features;
    const bool planar = features_last_ == second_innermost_;
    const auto like_x = [&]<typename Element>(Element* data) {
      return kernels::View<Element, 3>{
          .data = data,
          .sizes = {images, positions, features},
          .strides = {positions * features, planar ? 1 : features, planar ? positions : 1}};
    };
    return {.task = task,
            .sizes = {images, positions, features, codewords_.size(0)},
            .x = like_x(data<const T>(dense_x)),
            .codewords = mixed_view<const T, 2>(dense_codewords),
            .scale = mixed_view<const T, 1>(inputs.scale),
            .given_table = mixed_view<const T, 3>(inputs.given_table),
            .grad_encoded = mixed_view<const T, 3>(inputs.grad_encoded),
            .result_table = mixed_view<T, 3>(results.result_table),
            .encoded = mixed_view<T, 3>(results.encoded),
            .grad_x = like_x(results.grad_x.defined() ? data<T>(results.grad_x) : nullptr),
            .grad_codewords = mixed_view<T, 2>(results.grad_codewords),
            .grad_scale = mixed_view<T, 1>(results.grad_scale)};
  }

  Checks check_;
  bool features_last_;
  const Tensor& x_;
  const Tensor& codewords_;
  bool second_innermost_;
};

}  // namespace encoding_ops::ops::encoding
