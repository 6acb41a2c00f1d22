#include "ops/core/allocation.h"

#include <sys/mman.h>

#include <cstddef>
#include <memory>

namespace encoding_ops::ops {
namespace {

// Faulting new memory in 4 KB at a time takes longer than most kernels take to fill it. This is
// only advice, and the system's setting for transparent huge pages has the last word.
void advise_huge_pages(void* data, size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr) {
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

}  // namespace

Tensor empty_output(c10::SymIntArrayRef sizes, const at::TensorOptions& options,
                    at::MemoryFormat format) {
  Tensor output = at::empty_symint(sizes, options, format);
  if (output.is_cpu()) advise_huge_pages(output.mutable_data_ptr(), output.nbytes());
  return output;
}

}  // namespace encoding_ops::ops
