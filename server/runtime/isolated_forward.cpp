#include "runtime/isolated_forward.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/runtime/graph_iterator.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

namespace encoding_server {
namespace {

// torch leaves this key to other projects. Its copy-on-write storage would not do here: that copies
// for any kernel that asks for a mutable pointer, even to read.
constexpr auto kWriteBarrier = c10::DispatchKey::DeferredInit;

// The memory of all scripts' tensors. Each piece gets the next number from 1 up when a call first
// tries to write to it, so one reading of the count gives a call a consistent set to copy.
struct SharedMemory {
  std::unordered_map<const void*, std::atomic<size_t>> write_number;  // no new key once calls begin
  std::atomic<size_t> written_count = 0;
  std::mutex numbering;
} shared;

// The same for all views of a tensor.
const void* memory_of(const at::Tensor& tensor) {
  if (tensor.has_storage()) return tensor.storage().unsafeGetStorageImpl();
  return tensor.unsafeGetTensorImpl();
}

// Copies values for one call. What was one object, or one storage, is one in the copy too.
class Copier {
 public:
  // With no count, it copies no tensor but enters them all as shared.
  explicit Copier(std::optional<size_t> written_count) : written_count_(written_count) {}

  // NOLINTBEGIN(misc-no-recursion): as deep as the module
  c10::IValue copy(const c10::IValue& value) {
    if (value.isTensor()) {
      if (!written_count_) shared.write_number.try_emplace(memory_of(value.toTensor()), 0);
      const auto found = shared.write_number.find(memory_of(value.toTensor()));
      const size_t number = found == shared.write_number.end() ? 0 : found->second.load();
      if (number == 0 || number > written_count_) return value;
    } else if (!value.isObject() && !value.isList() && !value.isGenericDict() && !value.isTuple()) {
      return value;
    }
    c10::IValue& known = copies_[value.internalToPointer()];
    if (known.isNone()) known = value.isTensor() ? clone(value.toTensor()) : copy_container(value);
    return known;
  }

 private:
  c10::IValue copy_container(const c10::IValue& value) {
    if (value.isObject()) {
      auto object = value.toObjectRef().copy();
      for (size_t i = 0; const auto& slot : object->slots()) object->setSlot(i++, copy(slot));
      return object;
    }
    if (value.isList()) {
      const auto list = value.toList().copy();
      for (size_t i = 0; i < list.size(); ++i) list.set(i, copy(list.get(i)));
      return list;
    }
    if (value.isGenericDict()) {
      const auto dictionary = value.toGenericDict().copy();
      for (const auto& entry : dictionary) entry.setValue(copy(entry.value()));
      return dictionary;
    }
    std::vector<c10::IValue> items = value.toTupleRef().elements().vec();
    for (c10::IValue& item : items) item = copy(item);
    return c10::ivalue::Tuple::createNamed(std::move(items), value.toTupleRef().type());
  }
  // NOLINTEND(misc-no-recursion)

  at::Tensor clone(const at::Tensor& tensor) {
    if (!tensor.has_storage() || tensor.is_quantized() || tensor.is_conj() || tensor.is_neg()) {
      return tensor.clone();
    }
    c10::IValue& bytes = copies_[memory_of(tensor)];
    if (bytes.isNone()) {
      bytes = at::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage()).clone();
    }
    return at::empty({0}, tensor.options())
        .set_(bytes.toTensor().storage(), tensor.storage_offset(), tensor.sizes(),
              tensor.strides());
  }

  std::optional<size_t> written_count_;
  std::unordered_map<const void*, c10::IValue> copies_;
};

// A norm's schema does not tell when it updates its statistics: torch's never say so, ours always.
bool is_written(const c10::FunctionSchema& schema, size_t index,
                c10::ArrayRef<c10::IValue> values) {
  const c10::Argument& argument = schema.arguments()[index];
  if (!argument.name().starts_with("running_")) {
    return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
  }
  auto flag = schema.argumentIndexWithName("training");
  if (!flag) flag = schema.argumentIndexWithName("use_input_stats");
  return !flag || values[*flag].toBool();
}

// Whether the value is a tensor that calls share. If so, later calls will copy it.
bool mark_if_shared(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return false;
  const auto found = shared.write_number.find(memory_of(value.toTensor()));
  // A forked function's constants are not entered, but only loaded tensors are not inference ones.
  if (found == shared.write_number.end()) return !value.toTensor().is_inference();
  const std::scoped_lock lock(shared.numbering);
  if (found->second == 0) {
    found->second = shared.written_count + 1;
    ++shared.written_count;
  }
  return true;
}

void stop_shared_writes(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(kWriteBarrier);
  const auto values = torch::jit::last(*stack, op.schema().arguments().size());
  bool is_shared = false;
  for (size_t i = 0; i < values.size(); ++i) {
    if (!is_written(op.schema(), i, values)) continue;
    for (const auto& value : values[i].isList() ? values[i].toListRef() : values.slice(i, 1)) {
      is_shared |= mark_if_shared(value);
    }
  }
  TORCH_CHECK(!is_shared, op.schema().name(), " would write to a constant that requests share");
  op.callBoxed(stack);
}

// Whether the node may change an object, a list or a dictionary. A call that was not inlined may.
bool may_change_containers(const torch::jit::Node& node) {
  const auto is_changed = [](const c10::Argument& argument) {
    return argument.alias_info() != nullptr && argument.alias_info()->isWrite() &&
           !argument.type()->isSubtypeOf(*c10::OptionalType::ofTensor());
  };
  const c10::FunctionSchema* const schema = node.maybeSchema();
  if (schema != nullptr && std::ranges::any_of(schema->arguments(), is_changed)) return true;
  const c10::Symbol kind = node.kind();
  return kind == c10::prim::SetAttr || kind == c10::prim::CallMethod ||
         kind == c10::prim::CallFunction || node.hasAttribute(c10::attr::Subgraph);
}

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&stop_shared_writes>());
}

}  // namespace

IsolatedForward::IsolatedForward(const torch::jit::Module& module) : self_(module._ivalue()) {
  const torch::jit::Method method = module.get_method("forward");
  auto graph = method.graph()->copy();
  torch::jit::Inline(*graph);
  // A traced model keeps plain tensor attributes as constants, and may write to them as well.
  torch::jit::DepthFirstGraphNodeIterator nodes(graph);
  while (torch::jit::Node* const node = nodes.next()) {
    changes_containers_ |= may_change_containers(*node);
    if (node->kind() != c10::prim::Constant) continue;
    const auto constant = torch::jit::toIValue(node->output());
    if (!constant || !(constant->isTensor() || constant->isTensorList())) continue;
    node->output()->replaceAllUsesWith(graph->addInput()->setType(node->output()->type()));
    constants_.push_back(*constant);
  }
  executor_ = torch::jit::GraphExecutor(graph, "forward");

  Copier loading(std::nullopt);
  loading.copy(self_);
  for (const c10::IValue& constant : constants_) loading.copy(constant);
  for (const c10::Argument& argument : method.function().getSchema().arguments()) {
    loading.copy(argument.default_value().value_or(c10::IValue()));
  }
}

c10::IValue IsolatedForward::operator()(
    const std::function<void(torch::jit::Stack&)>& push_arguments) {
  // The optimizer would stall requests to compile for the sizes that it happens to see.
  const torch::jit::GraphOptimizerEnabledGuard unoptimized(false);
  while (true) {
    const size_t written_count = shared.written_count;
    torch::jit::Stack stack{self_};
    push_arguments(stack);
    stack.insert(stack.end(), constants_.begin(), constants_.end());
    if (changes_containers_ || written_count > 0) {
      Copier copier(written_count);
      for (c10::IValue& value : stack) value = copier.copy(value);
    }
    try {
      const c10::impl::IncludeDispatchKeyGuard barrier(kWriteBarrier);
      // A fork runs here too: on another thread it would not be on this thread's stream.
      return executor_.runAsync(stack, [](const std::function<void()>& task) { task(); })->value();
    } catch (const std::exception&) {
      if (shared.written_count == written_count) throw;
    }
  }
}

}  // namespace encoding_server
