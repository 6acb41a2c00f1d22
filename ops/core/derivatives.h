// The derivatives beyond a plain backward pass: forward mode, higher orders and torch.func.
//
// Outputs and first gradients always come from the kernels. The rest has one of two sources:
//
//   - An operator that is linear in each of its leading arguments is its own derivative. Its
//     tangent is a sum of calls of itself, and so are the derivatives of its backward operator.
//   - Any other has a composite, the same function in stock operators, for autograd to
//     differentiate. Its backward operator stands for the gradient of that composite. So what
//     forward merely computed ahead for backward, such as distances, needs no graph.
//
// torch.func nests its transforms by passing through an Autograd kernel once for each. Everything
// here therefore serves one level, and reaches the next through the dispatcher.
#pragma once

#include <functional>

#include "ops/core/boxed_call.h"
#include "ops/core/tape.h"

namespace encoding_ops::ops {

inline bool under_torch_func() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

inline bool requires_grad(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad();
}
inline bool requires_grad(const OptionalTensor& tensor) { return tensor && requires_grad(*tensor); }

template <typename Value>
bool has_tangent(const Value& value) {
  if constexpr (std::is_same_v<Value, Tensor>) {
    return value.defined() && value._fw_grad(/*level=*/0).defined();
  }
  if constexpr (std::is_same_v<Value, OptionalTensor>) return value && has_tangent(*value);
  if constexpr (std::is_same_v<Value, at::TensorList>) {
    return std::ranges::any_of(value, has_tangent<Tensor>);
  }
  return false;
}

// Whether a call is under torch.func or in forward mode.
template <typename... Args>
bool is_transformed(const Args&... args) {
  return under_torch_func() || (has_tangent(args) || ...);
}

[[noreturn]] void refuse_transform(std::string_view op);

// The wanted gradients of function(primals), with a graph if gradients are on. Only for an Autograd
// kernel, or a composite that one calls: elsewhere the tensors may be those of vmap.
Tensors pull_back(const std::function<Tensors(const Tensors&)>& function, Tensors primals,
                  Gradients::ArgumentSet wanted, const Tensors& grad_outputs);

using RecordedBackward = void (*)(Gradients&, const Tensors&, const SavedValues&);

// Gives the outputs of a transformed call their tangents and their node in the graph.
void attach_derivatives(const BoxedCall& call, const Tensors& outputs, size_t linear_arguments,
                        Recording recording, RecordedBackward backward);

// The Autograd kernel of an operator that has a composite, but no backward().
torch::CppFunction composite_derivatives();

// The Autograd kernel of the backward operator of `forward`. It takes the outputs' gradients first,
// then by name the arguments of `forward`, and returns the gradients of the leading ones. Or it
// names each result grad_ARGUMENT.
torch::CppFunction backward_derivatives(std::string_view forward, size_t linear_arguments);

}  // namespace encoding_ops::ops
