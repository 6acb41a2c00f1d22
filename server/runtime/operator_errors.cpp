// A package calls custom operators through this function of libtorch, and ignores the error code:
// after a failure it goes on with a null tensor, and crashes. The program's own definition comes
// first in the search for symbols, and turns the code into an exception, which a package does
// catch.
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <stdexcept>

namespace {

// A recent torch keeps the message. An older one prints it, and the model's caller reads that.
const char* message_of_last_error() {
  using Function = const char* (*)();
  static const auto kMessage =
      reinterpret_cast<Function>(dlsym(RTLD_NEXT, "torch_exception_get_what_without_backtrace"));
  return kMessage != nullptr ? kMessage() : "an operator failed";
}

}  // namespace

AOTITorchError aoti_torch_proxy_executor_call_function(AOTIProxyExecutorHandle proxy_executor,
                                                       int extern_node_index, int num_ints,
                                                       int64_t* flatten_int_args, int num_tensors,
                                                       AtenTensorHandle* flatten_tensor_args) {
  using Function = decltype(&aoti_torch_proxy_executor_call_function);
  static const auto kTorchs = reinterpret_cast<Function>(dlsym(RTLD_NEXT, __func__));
  if (kTorchs(proxy_executor, extern_node_index, num_ints, flatten_int_args, num_tensors,
              flatten_tensor_args) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(message_of_last_error());
  }
  return AOTI_TORCH_SUCCESS;
}
