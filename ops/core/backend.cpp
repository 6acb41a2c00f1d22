#include "ops/core/backend.h"

#include <ATen/Context.h>

#include <charconv>
#include <climits>
#include <cstdlib>
#include <string_view>

#include "ops/core/allocation.h"
#include "ops/core/process_group.h"
#include "ops/core/torch_compat.h"

namespace encoding_ops::ops {
namespace {

bool portable_paths_requested() {
  static const bool kRequested = [] {
    const char* value = std::getenv("ENCODING_OPS_PORTABLE");
    return value != nullptr && std::string_view(value) == "1";
  }();
  return kRequested;
}

int max_shared_bytes() {
  static const int kBytes = [] {
    const char* value = std::getenv("ENCODING_OPS_SHARED_KB");
    if (value == nullptr) return INT_MAX;
    const std::string_view text(value);
    int kilobytes = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), kilobytes);
    TORCH_CHECK_VALUE(
        error == std::errc() && end == text.end() && 48 <= kilobytes && kilobytes <= 1024,
        "ENCODING_OPS_SHARED_KB must be a number from 48 to 1024, got '", text, "'");
    return kilobytes * 1024;
  }();
  return kBytes;
}

}  // namespace

void DeviceScope::fill(kernels::Context& context) {
  context.allocate = [this](size_t bytes) {
    const auto options = at::TensorOptions(guard_.current_device()).dtype(at::kByte);
    return scratch_.emplace_back(empty_output({static_cast<int64_t>(bytes)}, options)).data_ptr();
  };
  context.deterministic = at::globalContext().deterministicAlgorithms();
  context.portable = portable_paths_requested();
}

Cpu::Cpu(const Tensor& tensor) : DeviceScope(tensor) {
  fill(context_);
  context_.parallel_for = &parallel_for;
}

Cuda::Cuda(const Tensor& tensor) : DeviceScope(tensor) {
  fill(context_);
  context_.device = static_cast<unsigned char>(tensor.get_device());
  context_.stream = current_cuda_stream(context_.device);
  context_.max_shared_bytes = max_shared_bytes();
  context_.shares_gpu = &in_job_of_several_ranks;
}

}  // namespace encoding_ops::ops
