// Brings (N, C, *) tensors into one of the two dense layouts that this family's kernels read,
// or into the rows of its composites.
#pragma once

#include "ops/core/allocation.h"
#include "ops/core/composite.h"
#include "ops/core/views.h"

namespace encoding_ops::ops {

class ChannelLayout {
 public:
  // Channels-last if `input` is, or is a slice of such a tensor; else contiguous.
  explicit ChannelLayout(const Tensor& input) : format_(input.suggest_memory_format()) {}

  [[nodiscard]] Tensor empty_like(const Tensor& tensor) const {
    return empty_output(tensor.sym_sizes(), tensor.options(), format_);
  }

  // Copies only if it must. An absent tensor becomes an undefined one.
  [[nodiscard]] Tensor dense(const OptionalTensor& tensor) const {
    return tensor && tensor->defined() ? tensor->contiguous(format_) : Tensor();
  }

  // (N, C, L) of a tensor from empty_like() or dense().
  template <typename T>
  [[nodiscard]] kernels::View<T, 3> view(const Tensor& tensor) const {
    if (!tensor.defined()) return {};
    const int64_t channels = tensor.size(1);
    const int64_t length = c10::multiply_integers(tensor.sizes().slice(2));
    const bool nchw = format_ == at::MemoryFormat::Contiguous;
    return {.data = data<T>(tensor),
            .sizes = {tensor.size(0), channels, length},
            .strides = {channels * length, nchw ? length : 1, nchw ? 1 : channels}};
  }

 private:
  at::MemoryFormat format_;
};

// For composites: (N, C, L) in the compute dtype, against which a (C, 1) tensor broadcasts.
inline Tensor as_rows(const Tensor& tensor) {
  return composite::widened(tensor).unsqueeze(-1).flatten(2);
}

inline Tensor channel_sums(const Tensor& rows) { return rows.sum(composite::Dims{0, 2}); }

// An uninitialised tensor of the dtype in which `input` is computed.
inline Tensor empty_statistics(c10::SymIntArrayRef sizes, const Tensor& input) {
  return at::empty_symint(sizes, input.options().dtype(compute_dtype(input)));
}

}  // namespace encoding_ops::ops
