#pragma once

#include "ops/core/torch_headers.h"

namespace encoding_ops::ops {

// An uninitialised tensor that a kernel is about to fill completely.
Tensor empty_output(c10::SymIntArrayRef sizes, const at::TensorOptions& options,
                    at::MemoryFormat format);

}  // namespace encoding_ops::ops
