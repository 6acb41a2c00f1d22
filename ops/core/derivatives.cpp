#include "ops/core/derivatives.h"

#include <ATen/functorch/DynamicLayer.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <mutex>
#include <string>

#include "ops/core/torch_compat.h"

namespace encoding_ops::ops {
namespace {

namespace functorch = at::functorch;

using ArgumentSet = Gradients::ArgumentSet;
using Backward = std::function<void(Gradients&, const Tensors& saved)>;

bool is_defined(const Tensor& tensor) { return tensor.defined(); }

// torch::autograd::Function refuses torch.func and forward mode, which a plain node does not.
class DerivativeNode : public torch::autograd::Node {
 public:
  DerivativeNode(std::string_view op, Backward backward, bool fills_in_zeros)
      : op_(op), backward_(std::move(backward)), fills_in_zeros_(fills_in_zeros) {}

  // Call it once the outputs have their tangents, which are saved with them.
  void save(const Tensors& tensors) {
    for (const Tensor& tensor : tensors) {
      const bool is_output = tensor.defined() && tensor.grad_fn().get() == this;
      saved_.emplace_back(tensor, is_output);
    }
  }

  [[nodiscard]] std::string name() const override { return "GradientOf<encoding::" + op_ + ">"; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (torch::autograd::SavedVariable& variable : saved_) variable.reset_data();
  }

 protected:
  Tensors apply(Tensors&& given) override {
    Tensors incoming = std::move(given);
    if (std::ranges::none_of(incoming, is_defined)) return Tensors(num_outputs());
    for (size_t i = 0; fills_in_zeros_ && i < incoming.size(); ++i) {
      if (!incoming[i].defined()) incoming[i] = input_metadata(i).zeros_like();
    }
    ArgumentSet wanted;
    for (size_t i = 0; i < num_outputs(); ++i) wanted[i] = task_should_compute_output(i);
    Gradients gradients(incoming, num_outputs(), wanted);
    backward_(gradients, unpack());
    return std::move(gradients).release();
  }

 private:
  Tensors unpack() {
    const std::scoped_lock lock(mutex_);
    Tensors tensors;
    for (const auto& variable : saved_) tensors.push_back(variable.unpack(getptr()));
    return tensors;
  }

  std::string op_;
  Backward backward_;
  bool fills_in_zeros_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

// `tangents` may be shorter than `outputs`. An output that is undefined, or of integers, gets
// neither a tangent nor a history.
void attach(const BoxedCall& call, const Tensors& outputs, const Tensors& tangents,
            const Recording& recording, Backward backward) {
  const auto is_differentiable = [](const Tensor& output) {
    return output.defined() && output.is_floating_point();
  };
  for (size_t i = 0; i < std::min(outputs.size(), tangents.size()); ++i) {
    if (is_differentiable(outputs[i]) && tangents[i].defined())
      outputs[i]._set_fw_grad(tangents[i], /*level=*/0, /*is_inplace_op=*/false);
  }
  const Tensors inputs = call.tensors();
  if (!c10::GradMode::is_enabled() ||
      std::ranges::none_of(inputs, [](const Tensor& x) { return requires_grad(x); }))
    return;
  const auto node =
      make_node<DerivativeNode>(call.name(), std::move(backward), recording.fills_in_zeros);
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  for (const Tensor& output : outputs) {
    torch::autograd::set_history(is_differentiable(output) ? output : Tensor(), node);
  }
  node->save(recording.tensors);
}

// The tangents of dual tensors, each in its tensor's dtype, and the tensors without them.
struct Duals {
  explicit Duals(Tensors tensors) : primals(std::move(tensors)), tangents(primals.size()) {
    for (size_t i = 0; i < primals.size(); ++i) {
      if (!has_tangent(primals[i])) continue;
      tangents[i] = primals[i]._fw_grad(/*level=*/0).to(primals[i].scalar_type());
      primals[i] = primals[i]._fw_primal(/*level=*/0);
    }
  }

  Tensors primals;
  Tensors tangents;
};

// The product rule: the sum of the calls in which one linear argument is replaced by its direction.
// A backward operator's gradient of an argument does not depend on that argument.
Tensors along(const Tensors& directions, const BoxedCall& call, size_t linear_arguments,
              bool is_backward) {
  Tensors sums;
  for (size_t argument = 0, end = 0; argument < linear_arguments; ++argument) {
    const size_t begin = end;
    end += tensors_in(call.arguments[argument]).size();
    if (std::none_of(&directions[begin], directions.data() + end, is_defined)) continue;
    Tensors tensors = call.tensors();
    for (size_t i = begin; i < end; ++i) {
      tensors[i] = directions[i].defined() ? directions[i] : at::zeros_like(tensors[i]);
    }
    BoxedCall term = call.with(tensors);
    if (is_backward && argument > 0) {
      const c10::List<bool> wanted = term["wanted"].toBoolList().copy();
      wanted.set(argument - 1, false);
      term["wanted"] = wanted;
    }
    const Tensors results = tensors_in(term.run());
    sums.resize(results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].defined()) sums[i] = sums[i].defined() ? sums[i].add(results[i]) : results[i];
    }
  }
  return sums;
}

// Where an operator's derivatives come from.
struct Rule {
  size_t linear_arguments = 0;  // of the forward operator
  std::string forward;          // its name, if this is its backward operator

  [[nodiscard]] BoxedCall forward_call(const BoxedCall& call) const {
    return call.of(c10::Dispatcher::singleton().findSchemaOrThrow(forward.c_str(), ""));
  }

  // The leading outputs, from stock operators.
  [[nodiscard]] Tensors composite(const BoxedCall& call) const {
    if (const auto own = call.composite()) return tensors_in(own->run());
    const BoxedCall original = forward_call(call);
    const auto first_input = call.index(original.op.schema().arguments().front().name());
    const Tensors grad_outputs = tensors_in(at::ArrayRef(call.arguments).slice(0, first_input));
    const std::optional<size_t> mask = call.find("wanted");
    std::vector<size_t> places;  // of the arguments whose gradients are returned
    ArgumentSet wanted;
    for (const c10::Argument& result : call.op.schema().returns()) {
      const size_t i = places.size();
      const bool is_named = result.name().starts_with("grad_");
      places.push_back(is_named ? original.index(result.name().substr(5)) : i);
      wanted[places[i]] = !mask || call.arguments[*mask].toBoolList()[i];
    }
    const Tensors all =
        pull_back([&](const Tensors& tensors) { return Rule{}.composite(original.with(tensors)); },
                  original.tensors(), wanted, grad_outputs);
    Tensors gradients;
    for (const size_t place : places) gradients.push_back(all[place]);
    return gradients;
  }

  [[nodiscard]] Tensors tangents(const BoxedCall& call) const {
    if (!has_tangent(at::TensorList(call.tensors()))) return {};
    if (linear_arguments == 0) return Duals(composite(call)).tangents;
    const Duals duals(call.tensors());
    const bool is_backward = !forward.empty();
    return along(duals.tangents, call.with(duals.primals), linear_arguments + (is_backward ? 1 : 0),
                 is_backward);
  }

  [[nodiscard]] Tensors gradients(const BoxedCall& call, const Gradients& asked) const {
    if (linear_arguments > 0) return gradients_of_linear_backward(call, asked);
    // A node runs outside any kernel, perhaps under vmap. In a level of torch.func's own, autograd
    // can work on whatever the tensors are.
    std::optional<GradLevel> level;
    if (under_torch_func()) level.emplace();
    Tensors gradients =
        pull_back([&](const Tensors& tensors) { return composite(call.with(tensors)); },
                  call.tensors(), asked.wanted(), asked.of_outputs());
    level.reset();
    for (Tensor& gradient : gradients) {
      if (gradient.defined()) gradient = functorch::unwrapIfDead(gradient);
    }
    return gradients;
  }

 private:
  struct GradLevel {
    GradLevel() {
      functorch::initAndPushDynamicLayer(functorch::TransformType::Grad, std::nullopt, std::nullopt,
                                         /*prev_grad_mode=*/c10::GradMode::is_enabled());
    }
    GradLevel(const GradLevel&) = delete;
    GradLevel& operator=(const GradLevel&) = delete;
    ~GradLevel() { functorch::popDynamicLayerAndDeleteMetadata(); }
  };

  // Backward is J^T g. Along v, its gradient for g is the forward tangent J v. Those for the inputs
  // are a Hessian's product with v, and a Hessian is symmetric: they are backward's own tangents.
  [[nodiscard]] Tensors gradients_of_linear_backward(BoxedCall call, const Gradients& asked) const {
    Tensors directions = asked.of_outputs();
    Tensors of_grad_output;
    if (asked.wanted(0)) {
      of_grad_output = along(directions, forward_call(call), linear_arguments, false);
    }
    of_grad_output.resize(1);
    std::vector<bool> wanted;
    for (size_t i = 1; i <= linear_arguments; ++i) wanted.push_back(asked.wanted(i));
    call["wanted"] = wanted;
    directions.insert(directions.begin(), Tensor());
    Tensors gradients = along(directions, call, linear_arguments + 1, true);
    gradients.insert(gradients.begin(), of_grad_output.front());
    return gradients;
  }
};

// For an operator that has no tape: it saves all its arguments.
class DerivativeKernel : public c10::OperatorKernel {
 public:
  explicit DerivativeKernel(Rule rule) : rule_(std::move(rule)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    const auto is_tracked = [](const c10::IValue& value) {
      return value.isTensor() && (has_tangent(value.toTensor()) ||
                                  (c10::GradMode::is_enabled() && requires_grad(value.toTensor())));
    };
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    std::optional<BoxedCall> call;
    if (std::ranges::any_of(arguments, is_tracked)) call = {op, arguments.vec()};
    {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
    if (call) attach_to(*call, tensors_in(torch::jit::last(*stack, op.schema().returns().size())));
  }

 private:
  void attach_to(const BoxedCall& call, Tensors outputs) const {
    // Further outputs only serve the backward operator.
    if (const auto own = call.composite()) outputs.resize(own->op.schema().returns().size());
    Recording recording;
    recording.tensors = call.tensors();
    recording.fills_in_zeros = false;
    // A composite reads nothing that the operator changes, and the next call would change it again.
    for (size_t i = 0; i < recording.tensors.size(); ++i) {
      const c10::AliasInfo* const alias = call.op.schema().arguments()[i].alias_info();
      if (alias != nullptr && alias->isWrite()) recording.tensors[i] = Tensor();
    }
    const BoxedCall without_tensors = call.with(Tensors(recording.tensors.size()));
    attach(call, outputs, rule_.tangents(call), recording,
           [rule = rule_, without_tensors](Gradients& gradients, const Tensors& saved) {
             Tensors results = rule.gradients(without_tensors.with(saved), gradients);
             for (size_t i = 0; i < results.size(); ++i) gradients[i] = std::move(results[i]);
           });
  }

  Rule rule_;
};

// torch::autograd::grad() refuses a caller that holds Python's lock, as a compiler's kernels do,
// since the engine's threads might wait for it. On the caller's thread alone, nothing can.
Tensors differentiate(const Tensors& outputs, const Tensors& grad_outputs, const Tensors& inputs,
                      bool creates_graph) {
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&state, before = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(before);
  });
  state.set_multithreading_enabled(false);
  return torch::autograd::Engine::get_default_engine().torch::autograd::Engine::execute(
      torch::autograd::collect_next_edges(outputs), grad_outputs, /*keep_graph=*/creates_graph,
      creates_graph, /*accumulate_grad=*/false, torch::autograd::collect_next_edges(inputs));
}

}  // namespace

void refuse_transform(std::string_view op) {
  C10_THROW_ERROR(NotImplementedError,
                  c10::str(op,
                           ": torch.func and forward-mode AD cannot follow this in-place "
                           "operator. Use the form that is not in place."));
}

Tensors pull_back(const std::function<Tensors(const Tensors&)>& function, Tensors primals,
                  ArgumentSet wanted, const Tensors& grad_outputs) {
  const bool creates_graph = c10::GradMode::is_enabled();
  const c10::AutoGradMode with_gradients(true);
  const WithoutAutocast as_given;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (i >= primals.size() || !primals[i].defined()) wanted.reset(i);
  }
  // Copies make these partial derivatives, even if one argument was computed from another. Unlike
  // detach(), a copy keeps the graph and the tangent for the next order.
  Tensors variables;
  for (size_t i = 0; i < primals.size(); ++i) {
    if (!wanted[i]) continue;
    variables.push_back(primals[i] = primals[i].clone());
    if (!primals[i].requires_grad()) primals[i].set_requires_grad(true);
  }
  const Tensors outputs = function(primals);
  Tensors roots;
  Tensors seeds;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!requires_grad(outputs[i]) || !grad_outputs[i].defined()) continue;
    roots.push_back(outputs[i]);
    seeds.push_back(grad_outputs[i]);
  }
  Tensors gradients(primals.size());
  if (roots.empty() || variables.empty()) return gradients;
  const Tensors found = differentiate(roots, seeds, variables, creates_graph);
  for (size_t i = 0, next = 0; i < primals.size(); ++i) {
    if (wanted[i]) gradients[i] = found[next++];
  }
  return gradients;
}

void attach_derivatives(const BoxedCall& call, const Tensors& outputs, size_t linear_arguments,
                        Recording recording, RecordedBackward backward) {
  Backward with_values = [backward, values = std::move(recording.values)](Gradients& gradients,
                                                                          const Tensors& saved) {
    backward(gradients, saved, values);
  };
  attach(call, outputs, Rule{linear_arguments, {}}.tangents(call), recording,
         std::move(with_values));
}

torch::CppFunction composite_derivatives() {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<DerivativeKernel>(Rule{}));
}

torch::CppFunction backward_derivatives(std::string_view forward, size_t linear_arguments) {
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<DerivativeKernel>(Rule{linear_arguments, c10::str("encoding::", forward)}));
}

}  // namespace encoding_ops::ops
