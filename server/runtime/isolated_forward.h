#pragma once

#include <torch/csrc/jit/api/module.h>

namespace encoding_server {

// A script's `forward`, each call of which starts from the module as it was loaded.
//
// A call gets its own copy of the module's objects, lists and dictionaries if it may change one. It
// shares the tensors. An operator that is about to write to a shared tensor is stopped, and the
// call starts again. From then on, every call copies that tensor too.
class IsolatedForward {
 public:
  // Construct all before any is called, and outside inference mode.
  explicit IsolatedForward(const torch::jit::Module& module);

  // Needs inference mode. `push_arguments` is called for each attempt, and must make new tensors.
  c10::IValue operator()(const std::function<void(torch::jit::Stack&)>& push_arguments);

 private:
  c10::IValue self_;
  std::vector<c10::IValue> constants_;  // the graph's tensors, which it now takes as last arguments
  torch::jit::GraphExecutor executor_;
  bool changes_containers_ = false;
};

}  // namespace encoding_server
