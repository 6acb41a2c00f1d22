#include "ops/core/torch_compat.h"

#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

namespace encoding_ops::ops {
namespace {

c10::OperatorHandle find_collective(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("_c10d_functional::" + name).c_str(), "");
}

// Boxed, because the type of the group argument differs between torch versions.
Tensor sum_and_wait(const c10::OperatorHandle& all_reduce, const Tensor& tensor,
                    const std::string& group) {
  static const auto kWait = find_collective("wait_tensor");
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  torch::jit::Stack stack{tensor, "sum", group};
  all_reduce.callBoxed(stack);
  kWait.callBoxed(stack);
  return stack.back().toTensor();
}

}  // namespace

// at::parallel_for is inline, and silently serial unless we link torch's own OpenMP runtime.
void parallel_for(int64_t count, int64_t grain, const kernels::CpuContext::Range& body) {
  struct Job {
    const kernels::CpuContext::Range* body;
    std::atomic_flag failed;
    std::exception_ptr error;  // torch_parallel_for would swallow it
  } job{.body = &body, .failed = {}, .error = {}};

  const auto run = [](int64_t begin, int64_t end, void* erased) {
    Job& job = *static_cast<Job*>(erased);
    try {
      (*job.body)(begin, end);
    } catch (...) {
      if (!job.failed.test_and_set()) job.error = std::current_exception();
    }
  };
  const AOTITorchError status = torch_parallel_for(0, count, grain, run, &job);
  if (job.error) std::rethrow_exception(job.error);
  TORCH_CHECK(status == AOTI_TORCH_SUCCESS, "encoding-ops: torch could not run a parallel loop");
}

// Looked up at run time so that one binary loads under CPU and CUDA builds of torch. Python loads
// torch's libraries with local scope, which hides them from a plain dlsym.
CUstream_st* current_cuda_stream(int device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto kGetStream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOLOAD | RTLD_LAZY);
    void* symbol =
        library != nullptr ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    TORCH_CHECK(symbol != nullptr,
                "encoding-ops: got a CUDA tensor, but libtorch_cuda.so is not loaded");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream = nullptr;
  TORCH_CHECK(kGetStream(device, &stream) == AOTI_TORCH_SUCCESS,
              "encoding-ops: torch has no current stream for cuda:", device);
  return static_cast<CUstream_st*>(stream);
}

bool process_group_exists(const std::string& name) {
  try {
    return c10d::resolve_process_group(name) != nullptr;
  } catch (const c10::Error&) {
    return false;
  }
}

void all_reduce_sum_(const Tensor& tensor, const std::string& group) {
  static const auto kAllReduce = find_collective("all_reduce_");
  sum_and_wait(kAllReduce, tensor, group);
}

Tensor all_reduce_sum(const Tensor& tensor, const std::string& group) {
  static const auto kAllReduce = find_collective("all_reduce");
  return sum_and_wait(kAllReduce, tensor, group);
}

}  // namespace encoding_ops::ops
