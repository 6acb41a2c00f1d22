#pragma once

#include "ops/core/torch_headers.h"

namespace encoding_ops::ops {

// An uninitialised tensor that a kernel is about to fill completely.
Tensor empty_output(c10::SymIntArrayRef sizes, const at::TensorOptions& options,
                    at::MemoryFormat format = at::MemoryFormat::Contiguous);
// The same with dimension 1 innermost, which is channels-last at any rank.
Tensor empty_output_channels_last(c10::SymIntArrayRef sizes, const at::TensorOptions& options);

}  // namespace encoding_ops::ops
