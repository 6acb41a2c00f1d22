#include "ops/core/torch_compat.h"

#include <ATen/Context.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/version.h>

#include <atomic>
#include <exception>

#define TORCH_IS_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

#if TORCH_IS_AT_LEAST(2, 10)
#include <torch/csrc/stable/c/shim.h>
#else
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include "kernels/core/integer.h"
#endif

// Null under a torch that is too old to have it.
extern "C" __attribute__((weak)) uint64_t
aoti_torch_abi_version();  // NOLINT(readability-redundant-declaration)

// Their header includes all of ATen.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API void set_autocast_dtype(DeviceType device_type, ScalarType dtype);
}  // namespace at::autocast

namespace encoding_ops::ops {
namespace {

c10::OperatorHandle find_collective(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("_c10d_functional::" + name).c_str(), "");
}

// Boxed, because torch versions differ in the arguments' types, and add optional ones at the end.
void call_with_defaults(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  while (stack.size() < arguments.size()) {
    stack.push_back(arguments[stack.size()].default_value().value_or(c10::IValue()));
  }
  op.callBoxed(stack);
}

Tensor sum_and_wait(const c10::OperatorHandle& all_reduce, const Tensor& tensor,
                    const std::string& group) {
  static const auto kWait = find_collective("wait_tensor");
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  torch::jit::Stack stack{tensor, "sum", group};
  call_with_defaults(all_reduce, stack);
  call_with_defaults(kWait, stack);
  return stack.back().toTensor();
}

}  // namespace

std::optional<std::string> torch_mismatch() {
  std::string loaded = "an older one";
  if (&aoti_torch_abi_version != nullptr) {
    const uint64_t major = aoti_torch_abi_version() >> 56;
    const uint64_t minor = aoti_torch_abi_version() >> 48 & 0xff;
    if (major == TORCH_VERSION_MAJOR && minor == TORCH_VERSION_MINOR) return {};
    loaded = "torch " + std::to_string(major) + "." + std::to_string(minor);
  } else if (!TORCH_IS_AT_LEAST(2, 10)) {
    return {};
  }
  return "encoding-ops was built for torch " TORCH_VERSION ", but this process has loaded " +
         loaded + ". Its operators are not registered. Build it again for that torch.";
}

bool true_if_known(const c10::SymBool& condition) {
#ifdef TORCH_GUARD_OR_FALSE
  return TORCH_GUARD_OR_FALSE(condition);
#else
  return condition.has_hint() && condition.guard_bool(__FILE__, __LINE__);
#endif
}

WithoutAutocast::WithoutAutocast()
    : cpu_dtype_(at::autocast::get_autocast_dtype(at::kCPU)),
      cuda_dtype_(at::autocast::get_autocast_dtype(at::kCUDA)) {
  at::autocast::set_autocast_dtype(at::kCPU, at::kFloat);
  at::autocast::set_autocast_dtype(at::kCUDA, at::kFloat);
}

WithoutAutocast::~WithoutAutocast() {
  at::autocast::set_autocast_dtype(at::kCPU, cpu_dtype_);
  at::autocast::set_autocast_dtype(at::kCUDA, cuda_dtype_);
}

at::ScalarType autocast_dtype(at::DeviceType device) {
  return at::autocast::get_autocast_dtype(device);
}

// From 2.9 on, the older query throws if the user has set the newer option.
bool allows_tf32_products() {
#if TORCH_IS_AT_LEAST(2, 10)
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
#elif TORCH_IS_AT_LEAST(2, 9)
  return at::globalContext().float32Precision("cuda", "matmul") == "tf32";
#else
  return at::globalContext().allowTF32CuBLAS();
#endif
}

// at::parallel_for is inline, and silently serial unless we link torch's own OpenMP runtime. Both
// forms below run the loop inside torch instead.
#if TORCH_IS_AT_LEAST(2, 10)
void parallel_for(int64_t count, int64_t grain, const kernels::CpuContext::Range& body) {
  if (0 < count && count <= grain) {
    body(0, count);
    return;
  }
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
#else
void parallel_for(int64_t count, int64_t grain, const kernels::CpuContext::Range& body) {
  if (count <= 0) return;
  const int64_t parts = std::min<int64_t>(at::get_num_threads(),
                                          kernels::ceil_div(count, std::max<int64_t>(grain, 1)));
  if (parts == 1) return body(0, count);
  // An element's address tells which part of the range it stands for.
  const Tensor tokens = at::empty({parts}, at::kByte);
  const auto* const first_token = static_cast<const char*>(tokens.const_data_ptr());
  const auto run = [&](char** data, const int64_t* /*strides*/, int64_t columns, int64_t rows) {
    const int64_t part = data[0] - first_token;
    body(count * part / parts, count * (part + columns * rows) / parts);
  };
  at::TensorIteratorConfig().add_const_input(tokens).build().for_each(run, /*grain_size=*/1);
}
#endif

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

void all_reduce_sum_(const Tensor& tensor, const std::string& group) {
  static const auto kAllReduce = find_collective("all_reduce_");
  sum_and_wait(kAllReduce, tensor, group);
}

Tensor all_reduce_sum(const Tensor& tensor, const std::string& group) {
  static const auto kAllReduce = find_collective("all_reduce");
  return sum_and_wait(kAllReduce, tensor, group);
}

}  // namespace encoding_ops::ops
