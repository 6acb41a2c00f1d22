#include "ops/core/allocation.h"

#include <ATen/ops/empty_strided.h>
#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <utility>

namespace encoding_ops::ops {
namespace {

// Faulting new memory in 4 KB at a time takes longer than most kernels take to fill it. This is
// only advice, and the system's setting for transparent huge pages has the last word.
Tensor with_huge_pages(Tensor tensor) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (!tensor.is_cpu()) return tensor;
  void* data = tensor.mutable_data_ptr();
  size_t bytes = tensor.nbytes();
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr) {
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return tensor;
}

}  // namespace

Tensor empty_output(c10::SymIntArrayRef sizes, const at::TensorOptions& options,
                    at::MemoryFormat format) {
  return with_huge_pages(at::empty_symint(sizes, options, format));
}

Tensor empty_output_channels_last(c10::SymIntArrayRef sizes, const at::TensorOptions& options) {
  c10::SymDimVector strides(sizes.size(), 1);
  c10::SymInt stride = sizes[1].max(1);
  for (size_t dim = sizes.size() - 1; dim > 1; --dim) {
    strides[dim] = stride;
    stride *= sizes[dim].max(1);
  }
  strides[0] = std::move(stride);
  return with_huge_pages(at::empty_strided_symint(sizes, strides, options));
}

}  // namespace encoding_ops::ops
