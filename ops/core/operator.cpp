#include "ops/core/operator.h"

#include <cstdio>

#include "ops/core/torch_compat.h"

namespace encoding_ops::ops {
namespace {

void refuse_cuda(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(false, op.operator_name().name,
              ": got a CUDA tensor, but this encoding-ops was built without CUDA. "
              "Build it again with nvcc on PATH and ENCODING_OPS_CUDA=ON.");
}

void resolve_negation(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  struct Written {
    Tensor given;
    Tensor resolved;
  };
  std::vector<Written> written;
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    c10::IValue& value = torch::jit::peek(*stack, i, arguments.size());
    if (value.isTensorList()) {
      std::vector<Tensor> tensors = value.toTensorVector();
      for (Tensor& tensor : tensors) tensor = tensor.resolve_neg();
      value = tensors;
    } else if (value.isTensor() && value.toTensor().is_neg()) {
      const Tensor given = value.toTensor();
      value = given.resolve_neg();
      const c10::AliasInfo* const alias = arguments[i].alias_info();
      if (alias != nullptr && alias->isWrite()) written.push_back({given, value.toTensor()});
    }
  }
  op.callBoxed(stack);
  for (const auto& [given, resolved] : written) {
    given.copy_(resolved);
    announce_change(given);
    if (!op.schema().returns().empty() && stack->back().isSameIdentity(resolved))
      stack->back() = given;
  }
}

}  // namespace

// This runs while the library loads, where an exception would abort the process. So would defining
// an operator twice.
bool detail::may_define_operators() {
  static const bool kMayDefine = [] {
    if (const auto mismatch = torch_mismatch()) {
      std::fprintf(stderr, "%s\n", mismatch->c_str());
      return false;
    }
    // A copy of the library that is already loaded serves this one's callers too.
    return !c10::Dispatcher::singleton().findSchema({"encoding::syncbn_forward", ""}).has_value();
  }();
  return kMayDefine;
}

void detail::define_composite(std::string_view schema, size_t outputs,
                              const std::function<torch::CppFunction()>& make_kernel) {
  static torch::Library library(torch::Library::FRAGMENT, kCompositeNamespace, std::nullopt,
                                __FILE__, __LINE__);
  const c10::FunctionSchema original = torch::schema(std::string(schema).c_str());
  // A composite changes no argument, so these leave out what the operator writes to.
  std::vector<c10::Argument> arguments;
  for (const c10::Argument& argument : original.arguments()) {
    arguments.emplace_back(argument.name(), argument.type(), argument.real_type(), argument.N(),
                           argument.default_value());
  }
  const std::vector<c10::Argument> results(outputs, c10::Argument("", c10::TensorType::get()));
  library.def(c10::FunctionSchema(original.name(), "", std::move(arguments), results));
  for (const auto key :
       {c10::DispatchKey::CompositeImplicitAutograd, c10::DispatchKey::FuncTorchBatched}) {
    library.impl(original.name().c_str(), torch::dispatch(key, make_kernel()));
  }
}

torch::CppFunction negation_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&resolve_negation>();
}

torch::CppFunction missing_cuda_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&refuse_cuda>();
}

}  // namespace encoding_ops::ops
