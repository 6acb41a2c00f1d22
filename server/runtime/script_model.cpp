// TorchScript files.
#include <torch/csrc/jit/serialization/import.h>

#include "runtime/isolated_forward.h"
#include "runtime/transfer.h"

namespace encoding_server {
namespace {

bool takes_a_tensor(const c10::Type& type) { return c10::TensorType::get()->isSubtypeOf(type); }

bool takes_none(const c10::Type& type) { return c10::NoneType::get()->isSubtypeOf(type); }

bool may_be_left_out(const c10::Argument& argument) {
  return argument.default_value() || takes_none(*argument.type());
}

// NOLINTBEGIN(misc-no-recursion): as deep as the model's types

// Adds the tensors and lists of tensors that make up the type. False if it holds anything else.
bool add_tensors(const c10::Type& type, const std::string& name, std::vector<TensorSpec>& specs) {
  const auto items = type.containedTypes();
  if (type.kind() == c10::TypeKind::TupleType) {
    for (size_t i = 0; i < items.size(); ++i) {
      if (!add_tensors(*items[i], concat(name, '.', i), specs)) return false;
    }
    return true;
  }
  const bool is_list = type.kind() == c10::TypeKind::ListType;
  specs.push_back({name, takes_none(type), is_list});
  return takes_a_tensor(is_list ? *items[0] : type);
}

// Takes the inputs that add_tensors added for the type.
c10::IValue build(const c10::TypePtr& type, Arguments::const_iterator& next, c10::Device device) {
  if (const auto tuple = type->cast<c10::TupleType>()) {
    std::vector<c10::IValue> items;
    for (const auto& item : tuple->elements()) items.push_back(build(item, next, device));
    return c10::ivalue::Tuple::createNamed(std::move(items), tuple);
  }
  const bool is_list = type->kind() == c10::TypeKind::ListType;
  const c10::impl::GenericList tensors(is_list ? type->containedType(0) : type);
  for (const Tensor* tensor : *next++) tensors.push_back(to_device(*tensor, device));
  if (is_list) return tensors;
  return tensors.empty() ? c10::IValue() : tensors.get(0);
}

void flatten(const c10::IValue& value, std::vector<Output>& outputs) {
  if (value.isTensor()) {
    outputs.push_back({output_name(outputs.size()), value.toTensor()});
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

// NOLINTEND(misc-no-recursion)

// None if the result holds a list, a dictionary or an optional, whose tensors only a run reveals.
std::vector<TensorSpec> outputs_of(const c10::Type& result) {
  std::vector<TensorSpec> outputs;
  if (!add_tensors(result, "", outputs)) return {};
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].is_list || outputs[i].is_optional) return {};
    outputs[i].name = output_name(i);
  }
  return outputs;
}

std::vector<Output> to_outputs(const c10::IValue& result) {
  static const auto kNamed = c10::DictType::create(c10::StringType::get(), c10::TensorType::get());
  std::vector<Output> outputs;
  if (result.isGenericDict() && result.type()->isSubtypeOf(*kNamed)) {
    for (const auto& item : result.toGenericDict()) {
      outputs.push_back({item.key().toStringRef(), item.value().toTensor()});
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
  ScriptModel(const torch::jit::Module& module, c10::Device device)
      : forward_(module), device_(device) {
    const c10::FunctionSchema& schema = module.get_method("forward").function().getSchema();
    signature_.platform = "pytorch_torchscript";
    signature_.outputs = outputs_of(*schema.returns().at(0).type());
    parameters_.assign(schema.arguments().begin() + 1, schema.arguments().end());  // after self
    for (const c10::Argument& parameter : parameters_) {
      if (!may_be_left_out(parameter)) {
        require(add_tensors(*parameter.type(), parameter.name(), signature_.inputs),
                "forward's argument '", parameter.name(), "' is ", parameter.type()->repr_str(),
                ", but must be a tensor, a list of tensors or a tuple of those, or have a default");
      } else if (takes_a_tensor(*parameter.type())) {
        signature_.inputs.push_back({parameter.name(), /*is_optional=*/true});
      }
    }
  }

  std::vector<Output> run(const Arguments& arguments) override {
    c10::IValue result;
    try {
      result = forward_([&](torch::jit::Stack& stack) { push_arguments(arguments, stack); });
    } catch (const std::exception& error) {
      throw std::runtime_error(std::string(without_traceback(error.what())));
    }
    return to_outputs(result);
  }

 private:
  void push_arguments(const Arguments& arguments, torch::jit::Stack& stack) const {
    auto next = arguments.begin();
    for (const c10::Argument& parameter : parameters_) {
      const bool is_input = takes_a_tensor(*parameter.type()) || !may_be_left_out(parameter);
      const c10::IValue given = is_input ? build(parameter.type(), next, device_) : c10::IValue();
      stack.push_back(given.isNone() ? parameter.default_value().value_or(given) : given);
    }
  }

  IsolatedForward forward_;
  c10::Device device_;
  std::vector<c10::Argument> parameters_;
};

}  // namespace

std::unique_ptr<Model> load_script(const std::string& path, c10::Device device) {
  torch::jit::Module module = torch::jit::load(path, device);
  module.eval();
  return std::make_unique<ScriptModel>(module, device);
}

}  // namespace encoding_server
