#include "ops/core/vmap.h"

#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/_remove_batch_dim.h>
#include <ATen/ops/stack.h>
// After functorch's headers, in which its names would be ambiguous.
#include <ATen/LegacyBatchedTensorImpl.h>

#include "ops/core/checks.h"

namespace encoding_ops::ops {
namespace {

namespace functorch = at::functorch;

// Of one sample that has this many dimensions.
int64_t folded_dim(Fold fold, int64_t rank) {
  return fold == Fold::kIntoChannels && rank > 1 ? 1 : 0;
}

Tensor folded(Fold fold, const Tensor& stacked) {
  if (stacked.dim() == 1) return stacked;  // of scalars, which the operator will refuse
  const int64_t dim = folded_dim(fold, stacked.dim() - 1);
  return stacked.movedim(0, dim).flatten(dim, dim + 1);
}

Tensor unfolded(Fold fold, const Tensor& tensor, const c10::SymInt& size) {
  const int64_t dim = folded_dim(fold, tensor.dim());
  return tensor.unflatten_symint(dim, {size, tensor.sym_size(dim) / size}).movedim(dim, 0);
}

// The innermost vmap of torch.func.
struct Level {
  int64_t id;
  c10::SymInt size;

  // With vmap's dimension first, or undefined if the tensor has none.
  [[nodiscard]] Tensor unwrap(const Tensor& tensor) const {
    const auto [value, dim] = functorch::unwrapTensorAtLevel(tensor, id);
    return dim ? value.movedim(*dim, 0) : Tensor();
  }

  [[nodiscard]] Tensor wrap(const Tensor& stacked) const {
    return functorch::makeBatched(stacked, std::optional(int64_t{0}), id);
  }
};

// The same for the older vmap that autograd uses for batched gradients.
struct LegacyLevel {
  int64_t id = -1;
  c10::SymInt size;

  explicit LegacyLevel(const Tensors& tensors) {
    for (const Tensor& tensor : tensors) {
      const at::BatchedTensorImpl* const batched = at::maybeGetBatchedImpl(tensor);
      if (batched == nullptr || batched->bdims().back().level() <= id) continue;
      id = batched->bdims().back().level();
      size = batched->value().size(batched->bdims().back().dim());
    }
  }

  [[nodiscard]] Tensor unwrap(const Tensor& tensor) const {
    const at::BatchedTensorImpl* const batched = at::maybeGetBatchedImpl(tensor);
    if (batched == nullptr || batched->bdims().back().level() != id) return {};
    return at::_remove_batch_dim(tensor, id, size.expect_int(), 0);
  }

  [[nodiscard]] Tensor wrap(const Tensor& stacked) const { return at::addBatchDim(stacked, id, 0); }
};

VmapCall stack_samples(const BoxedCall& given, const auto& level) {
  Checks(given.name())
      .require(level.size.maybe_as_int() != 0, "the dimension of vmap", "at least 1 long", 0);
  VmapCall call{.stacked = given,
                .size = level.size,
                .batched = {},
                .shared = {},
                .updated = {},
                .by_outputs = {},
                .results_by_outputs = {}};
  for (size_t i = 0; i < given.arguments.size(); ++i) {
    call.stacked.arguments[i] = map_tensors(given.arguments[i], [&](const Tensor& tensor) {
      if (Tensor stacked = level.unwrap(tensor); stacked.defined()) {
        call.batched.set(i);
        return stacked;
      }
      c10::SymDimVector sizes{level.size};
      sizes.append(tensor.sym_sizes().begin(), tensor.sym_sizes().end());
      return tensor.expand_symint(sizes);
    });
  }
  return call;
}

Stack run_folded(const BoxedCall& given, const VmapCall& call, Fold fold, const auto& level) {
  BoxedCall whole = given;
  for (size_t i = 0; i < whole.arguments.size(); ++i) {
    if (call.shared[i]) continue;
    whole.arguments[i] = map_tensors(call.stacked.arguments[i], [&](const Tensor& stacked) {
      // An expanded tensor has one element in several places, so it cannot be written to.
      const Tensor one = folded(call.by_outputs[i] ? Fold::kIntoBatch : fold, stacked);
      return call.updated[i] ? one.contiguous() : one;
    });
  }
  Stack results = whole.arguments;
  whole.op.callBoxed(results);

  for (size_t i = 0; i < whole.arguments.size(); ++i) {
    if (!call.updated[i]) continue;
    const Tensor& target = call.stacked.arguments[i].toTensor();
    if (target.is_contiguous()) continue;  // the operator wrote to a view of it
    const Tensor values = unfolded(fold, whole.arguments[i].toTensor(), call.size);
    call.batched[i] ? target.copy_(values) : given.arguments[i].toTensor().copy_(values[0]);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = map_tensors(results[i], [&](const Tensor& tensor) {
      const Fold own = call.results_by_outputs[i] ? Fold::kIntoBatch : fold;
      return level.wrap(unfolded(own, tensor, call.size));
    });
  }
  return results;
}

// For an operator that changes no argument, and returns no list.
Stack run_each(const BoxedCall& given, const VmapCall& call, const Level& level) {
  std::vector<Tensors> samples(given.op.schema().returns().size());
  for (int64_t sample = 0, size = call.size.guard_int(__FILE__, __LINE__); sample < size;
       ++sample) {
    Stack stack = call.stacked.arguments;
    for (c10::IValue& argument : stack) {
      argument = map_tensors(argument, [&](const Tensor& all) { return all.select(0, sample); });
    }
    given.op.callBoxed(stack);
    for (size_t i = 0; i < samples.size(); ++i) samples[i].push_back(stack[i].toTensor());
  }
  Stack results;
  for (const Tensors& each : samples) {
    results.emplace_back(each.front().defined() ? level.wrap(at::stack(each)) : Tensor());
  }
  return results;
}

// By the Meta kernel, called directly so that no tracer records it.
void check_one_sample(BoxedCall call) {
  for (c10::IValue& argument : call.arguments) {
    argument = map_tensors(argument, [](const Tensor& tensor) {
      return at::empty_symint(tensor.sym_sizes(), tensor.options().device(at::kMeta));
    });
  }
  call.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &call.arguments);
}

class VmapKernel : public c10::OperatorKernel {
 public:
  explicit VmapKernel(VmapRule rule) : rule_(rule) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    // Autocast may choose another operator, whose result a composite has to match.
    if (keys.has_any(c10::autocast_dispatch_keyset)) {
      op.redispatchBoxed(keys.remove(c10::DispatchKey::FuncTorchBatched), stack);
      return;
    }
    std::ranges::move(run(BoxedCall::pop(op, *stack)), std::back_inserter(*stack));
  }

 private:
  [[nodiscard]] Stack run(const BoxedCall& given) const {
    const std::optional<functorch::DynamicLayer> layer = functorch::maybeCurrentDynamicLayer();
    if (!layer) Checks(given.name()).fail("the tensors of vmap", "used inside it", "one outside");
    const Level level{layer->layerId(), layer->batchSize()};
    {
      const c10::impl::ExcludeDispatchKeyGuard next_level(c10::DispatchKey::FuncTorchBatched);
      VmapCall call = stack_samples(given, level);
      if (call.batched.none()) {
        Stack results = given.arguments;
        given.op.callBoxed(results);
        return results;
      }
      const Fold fold = rule_(call);
      if (fold == Fold::kLoop) return run_each(given, call, level);
      try {
        if (fold != Fold::kNone) return run_folded(given, call, fold, level);
      } catch (const c10::Error&) {
        check_one_sample(given);  // for a message in the shapes that the caller knows
        throw;
      }
      check_one_sample(given);  // a composite checks nothing
    }
    const std::optional<BoxedCall> composite = given.composite();
    if (!composite) C10_THROW_ERROR(Error, c10::str(given.name(), " has no composite"));
    return composite->run();
  }

  VmapRule rule_;
};

class LegacyVmapKernel : public c10::OperatorKernel {
 public:
  explicit LegacyVmapKernel(VmapRule rule) : rule_(rule) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) const {
    const BoxedCall given = BoxedCall::pop(op, *stack);
    const LegacyLevel level(given.tensors());
    VmapCall call = stack_samples(given, level);
    const Fold fold = rule_(call);
    TORCH_INTERNAL_ASSERT(fold == Fold::kIntoBatch || fold == Fold::kIntoChannels);
    std::ranges::move(run_folded(given, call, fold, level), std::back_inserter(*stack));
  }

 private:
  VmapRule rule_;
};

}  // namespace

torch::CppFunction legacy_vmap_kernel(VmapRule rule) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<LegacyVmapKernel>(rule));
}

torch::CppFunction vmap_kernel(VmapRule rule) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<VmapKernel>(rule));
}

}  // namespace encoding_ops::ops
