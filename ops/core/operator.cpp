#include "ops/core/operator.h"

namespace encoding_ops::ops {
namespace {

void refuse_cuda(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(false, op.operator_name().name,
              ": got a CUDA tensor, but this encoding-ops was built without CUDA. "
              "Build it again with nvcc on PATH and ENCODING_OPS_CUDA=ON.");
}

}  // namespace

torch::CppFunction missing_cuda_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&refuse_cuda>();
}

}  // namespace encoding_ops::ops
