// TorchScript files.
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/serialization/import.h>

#include <string_view>

#include "runtime/model.h"
#include "runtime/transfer.h"

namespace encoding_server {
namespace {

bool takes_a_tensor(const c10::Argument& argument) {
  return c10::TensorType::get()->isSubtypeOf(*argument.type());
}

bool may_be_left_out(const c10::Argument& argument) {
  return argument.default_value() || c10::NoneType::get()->isSubtypeOf(*argument.type());
}

// Leaves out those of a list or a dictionary, which only a run reveals.
std::vector<TensorSpec> outputs_of(const c10::Type& result) {
  const auto is_tensor = [](const c10::TypePtr& type) {
    return type->kind() == c10::TypeKind::TensorType;
  };
  size_t count = result.kind() == c10::TypeKind::TensorType ? 1 : 0;
  if (result.kind() == c10::TypeKind::TupleType &&
      std::ranges::all_of(result.containedTypes(), is_tensor)) {
    count = result.containedTypes().size();
  }
  std::vector<TensorSpec> outputs;
  outputs.reserve(count);
  while (outputs.size() < count) outputs.push_back(TensorSpec::named(output_name(outputs.size())));
  return outputs;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the model's return type
void flatten(const c10::IValue& value, std::vector<Tensor>& outputs) {
  if (value.isTensor()) {
    outputs.push_back(to_host(output_name(outputs.size()), value.toTensor()));
  } else if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) flatten(item, outputs);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) flatten(item, outputs);
  } else if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) flatten(item.value(), outputs);
  } else if (!value.isNone()) {
    throw Refusal(Status::kInternalError, "the model returned a value of type ", value.tagKind(),
                  ", but the server sends only tensors");
  }
}

bool is_dictionary_of_tensors(const c10::IValue& value) {
  static const auto kType = c10::DictType::create(c10::StringType::get(), c10::TensorType::get());
  return value.isGenericDict() && value.type()->isSubtypeOf(*kType);
}

std::vector<Tensor> to_outputs(const c10::IValue& result) {
  std::vector<Tensor> outputs;
  if (is_dictionary_of_tensors(result)) {
    for (const auto& item : result.toGenericDict()) {
      outputs.push_back(to_host(item.key().toStringRef(), item.value().toTensor()));
    }
  } else {
    flatten(result, outputs);
  }
  return outputs;
}

// The interpreter puts the model's source before the error, and that is not for clients.
std::string_view without_traceback(std::string_view message) {
  message = message.substr(0, message.find_last_not_of('\n') + 1);
  const size_t start = message.rfind("\nRuntimeError: ");
  return message.substr((start == std::string_view::npos ? message.rfind('\n') : start) + 1);
}

class ScriptModel final : public Model {
 public:
  ScriptModel(const std::string& path, c10::Device device)
      : module_(torch::jit::load(path, device)), device_(device) {
    module_.eval();  // or requests would race to update the running statistics
    const c10::FunctionSchema& schema = module_.get_method("forward").function().getSchema();
    parameters_.assign(schema.arguments().begin() + 1, schema.arguments().end());  // after self

    signature_.platform = "pytorch_torchscript";
    signature_.outputs = outputs_of(*schema.returns().at(0).type());
    for (const c10::Argument& parameter : parameters_) {
      if (takes_a_tensor(parameter)) {
        signature_.inputs.push_back({parameter.name(), may_be_left_out(parameter), {}, {}});
      } else if (!may_be_left_out(parameter)) {
        throw std::runtime_error(concat("forward's argument '", parameter.name(), "' is ",
                                        parameter.type()->repr_str(),
                                        ", but must be a tensor or have a default"));
      }
    }
  }

  [[nodiscard]] const Signature& signature() const override { return signature_; }

  std::vector<Tensor> run(const Arguments& arguments) override {
    std::vector<c10::IValue> stack;
    auto next = arguments.begin();
    for (const c10::Argument& parameter : parameters_) {
      const Tensor* const given = takes_a_tensor(parameter) ? *next++ : nullptr;
      if (given != nullptr) {
        stack.emplace_back(to_device(*given, device_));
      } else {
        stack.push_back(parameter.default_value().value_or(c10::IValue()));
      }
    }
    return to_outputs(forward(std::move(stack)));
  }

 private:
  c10::IValue forward(std::vector<c10::IValue> stack) {
    // The optimizer would stall requests to compile for the sizes that it happens to see.
    const torch::jit::GraphOptimizerEnabledGuard unoptimized(false);
    try {
      return module_.forward(std::move(stack));
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(std::string(without_traceback(error.what())));
    }
  }

  torch::jit::Module module_;
  c10::Device device_;
  std::vector<c10::Argument> parameters_;
  Signature signature_;
};

}  // namespace

std::unique_ptr<Model> load_script(const std::string& path, c10::Device device) {
  return std::make_unique<ScriptModel>(path, device);
}

}  // namespace encoding_server
