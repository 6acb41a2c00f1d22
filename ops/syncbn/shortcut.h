// Lets a batch norm add up the two gradients of its result as it reads them.
//
// A ResNet block's result goes into the next block's first convolution, and is also the residual of
// that block's last norm. Autograd would add the two gradients in a kernel of its own. Instead, the
// later norm's node *hands over* the residual's gradient to the earlier one's, and gives autograd
// none. It does so only where nobody could tell.
#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include "ops/core/autograd.h"

namespace encoding_ops::ops::syncbn {

// `Ops` are the operators whose backward calls take(). Their last tensor argument is the residual.
template <typename... Ops>
class Shortcut {
  using Node = torch::autograd::Node;

 public:
  // If this returns true, the running node must give its residual no gradient.
  static bool hand_over(const Tensor& gradient) {
    const auto sender = torch::autograd::get_current_node();
    if (values_of(sender.get()) == nullptr || !sender->post_hooks().empty()) return false;
    // autograd.grad() may be after this very gradient, and a kept graph may run on several threads.
    if (!torch::autograd::get_current_graph_task_exec_info()->empty() ||
        torch::autograd::get_current_graph_task_keep_graph()) {
      return false;
    }
    Node* const receiver = sender->next_edges().back().function.get();
    SavedValues* const values = values_of(receiver);
    if (values == nullptr || values->count(kGradientKey) > 0 || is_observed(*receiver) ||
        receiver->stream() != sender->stream()) {
      return false;
    }
    (*values)[kGradientKey] = gradient;
    (*values)[kTaskKey] = torch::autograd::get_current_graph_task_id();
    return true;
  }

  // What was handed over to the running node, or an undefined tensor.
  static Tensor take() {
    const auto receiver = torch::autograd::get_current_node();
    SavedValues* const values = values_of(receiver.get());
    if (values == nullptr || values->count(kGradientKey) == 0) return {};
    Tensor gradient = std::move(values->at(kGradientKey)).toTensor();
    values->erase(kGradientKey);
    // A backward pass that ended in an error may have left it.
    const bool is_stale =
        values->at(kTaskKey).toInt() != torch::autograd::get_current_graph_task_id();
    return is_stale ? Tensor() : gradient;
  }

 private:
  static constexpr const char* kGradientKey = "shortcut";
  static constexpr const char* kTaskKey = "task";

  // Null unless the node is of one of `Ops`.
  static SavedValues* values_of(Node* node) {
    SavedValues* values = nullptr;
    const auto look = [&]<typename Op>() {
      auto* const ours = dynamic_cast<torch::autograd::CppNode<GradientOf<Op>>*>(node);
      if (ours != nullptr) values = &ours->ctx_.saved_data;
      return ours != nullptr;
    };
    return (look.template operator()<Ops>() || ...) ? values : nullptr;
  }

  // Whether anything but the node itself sees its incoming gradient.
  static bool is_observed(Node& node) {
    return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
           !node.pre_hooks().empty() || !node.post_hooks().empty();
  }
};

}  // namespace encoding_ops::ops::syncbn
