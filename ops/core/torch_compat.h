// The calls into torch whose form depends on its version or on how it was built.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "kernels/core/context.h"
#include "ops/core/torch_headers.h"

namespace encoding_ops::ops {

// Why this library must not be used with the torch that the process has loaded, if it must not.
std::optional<std::string> torch_mismatch();

// False also where a compiler cannot tell, because the sizes depend on data.
bool true_if_known(const c10::SymBool& condition);

// A node of the autograd graph, held as this torch holds them.
template <typename Node, typename... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
  } else {
    // deleteNode() frees a long chain of nodes without recursion.
    return std::shared_ptr<Node>(new Node(std::forward<Args>(args)...),
                                 [](Node* node) { deleteNode(node); });
  }
}

// While it lives, no product is narrowed to 16 bits. Turning autocast off is not enough, since each
// level of torch.func turns it back on for the next, so its dtype becomes float32 as well.
class WithoutAutocast {
 public:
  WithoutAutocast();
  WithoutAutocast(const WithoutAutocast&) = delete;
  WithoutAutocast& operator=(const WithoutAutocast&) = delete;
  ~WithoutAutocast();

 private:
  c10::impl::ExcludeDispatchKeyGuard off_{c10::autocast_dispatch_keyset};
  at::ScalarType cpu_dtype_;
  at::ScalarType cuda_dtype_;
};

at::ScalarType autocast_dtype(at::DeviceType device);

// Whether the user lets float32 matrix products on CUDA round their operands to TF32.
bool allows_tf32_products();

// On torch's intra-op threads. An exception from `body` reaches the caller.
void parallel_for(int64_t count, int64_t grain, const kernels::CpuContext::Range& body);

CUstream_st* current_cuda_stream(int device);

// Sums in place over the group. On CUDA the current stream waits for the result, not the host.
void all_reduce_sum_(const Tensor& tensor, const std::string& group);
// The same as torch's functional collective, which is the form that compilers understand.
Tensor all_reduce_sum(const Tensor& tensor, const std::string& group);

}  // namespace encoding_ops::ops
