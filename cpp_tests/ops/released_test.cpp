// The scripted models of every release, each of which calls every operator that it had. They are
// found from the repository's root, and py_tests/released/README.md describes them.
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <malloc.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <barrier>
#include <filesystem>
#include <fstream>
#include <future>
#include <iterator>
#include <map>
#include <set>
#include <string>

#include "on_each_device.h"

namespace encoding_ops {
namespace {

using Tensors = std::map<std::string, at::Tensor>;

Tensors by_name(const c10::IValue& dictionary, c10::Device device) {
  Tensors tensors;
  for (const auto& item : dictionary.toGenericDict()) {
    tensors[item.key().toStringRef()] = item.value().toTensor().to(device);
  }
  return tensors;
}

Tensors run(const torch::jit::Method& method, const Tensors& inputs) {
  // The optimizer would spend seconds on compiling torch's own operators.
  const torch::jit::GraphOptimizerEnabledGuard unoptimized(false);
  return by_name(method({}, {inputs.begin(), inputs.end()}), inputs.at("first").device());
}

struct Release {
  Release(const std::filesystem::path& folder, c10::Device device)
      : model(torch::jit::load(folder / "scripted.pt", device)) {
    std::ifstream file(folder / "case.pt", std::ios::binary);
    const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
    const c10::impl::GenericDict saved = torch::jit::pickle_load(bytes).toGenericDict();
    inputs = by_name(saved.at("inputs"), device);
    outputs = by_name(saved.at("outputs"), device);
    gradients = by_name(saved.at("gradients"), device);
  }

  torch::jit::Module model;
  Tensors inputs;
  Tensors outputs;
  Tensors gradients;  // of the sum of the outputs' sines
};

std::set<std::filesystem::path> release_folders() {
  std::set<std::filesystem::path> folders;
  for (const auto& entry : std::filesystem::directory_iterator("py_tests/released")) {
    if (std::filesystem::exists(entry.path() / "case.pt")) folders.insert(entry.path());
  }
  return folders;
}

bool is_close(const at::Tensor& got, const at::Tensor& expected) {
  return got.sizes() == expected.sizes() && got.allclose(expected, /*rtol=*/1e-7, /*atol=*/1e-7);
}

// So that one comparison, and one wait for the GPU, covers all of them.
at::Tensor joined(const Tensors& tensors) {
  std::vector<at::Tensor> parts;
  for (const auto& [name, tensor] : tensors) parts.push_back(tensor.flatten());
  return at::cat(parts);
}

Tensors widened(Tensors inputs, int64_t columns) {
  for (auto& [name, tensor] : inputs) {
    if (tensor.dim() == 4) tensor = at::constant_pad_nd(tensor, {0, columns}, 0.3);
  }
  return inputs;
}

c10::Stream new_stream(c10::Device device) {
  const c10::impl::VirtualGuardImpl backend(device.type());
  return device.is_cpu() ? backend.getStream(device) : backend.getStreamFromGlobalPool(device);
}

// It counts a leak on the GPU too, since each block there has a record here.
int64_t heap_bytes() {
  const auto heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

class Released : public OnEachDevice {};
RUN_ON_EACH_DEVICE(Released);

TEST_P(Released, ModelsGiveTheirSavedOutputsAndGradients) {
  ASSERT_FALSE(release_folders().empty());
  for (const std::filesystem::path& folder : release_folders()) {
    SCOPED_TRACE(folder);
    const Release release(folder, GetParam());
    for (const auto& [name, gradient] : release.gradients) release.inputs.at(name).requires_grad_();

    const Tensors outputs = run(release.model.get_method("forward"), release.inputs);
    for (const auto& [name, expected] : release.outputs) {
      EXPECT_TRUE(is_close(outputs.at(name), expected)) << name;
    }
    joined(outputs).sin().sum().backward();
    for (const auto& [name, expected] : release.gradients) {
      EXPECT_TRUE(is_close(release.inputs.at(name).grad(), expected)) << "gradient of " << name;
    }
  }
}

TEST_P(Released, ThreadsShareOneModelInFlatMemory) {
  constexpr int kThreads = 8;
  constexpr int kWarmUpCalls = 100;
  constexpr int kCalls = 1000;
  const Release release(*release_folders().rbegin(), GetParam());
  const torch::jit::Method shared = release.model.get_method("shareable");

  std::vector<int64_t> heap;  // after the warm-up, and at the end
  heap.reserve(2);
  std::barrier all_threads(kThreads, [&]() noexcept { heap.push_back(heap_bytes()); });
  const auto count_mismatches = [&](const Tensors& inputs, const at::Tensor& serial) {
    try {
      const c10::InferenceMode inference;
      const c10::StreamGuard own_stream(new_stream(serial.device()));
      int mismatches = 0;
      for (int call = 1; call <= kCalls; ++call) {
        if (!is_close(joined(run(shared, inputs)), serial)) ++mismatches;
        if (call == kWarmUpCalls || call == kCalls) all_threads.arrive_and_wait();
      }
      return mismatches;
    } catch (...) {
      all_threads.arrive_and_drop();  // or the others would wait forever
      throw;
    }
  };

  std::vector<std::pair<Tensors, at::Tensor>> cases;
  for (int thread = 0; thread < kThreads; ++thread) {
    // At widths from 8 to 14, the multiscale pooler keeps the scales that it has inferred.
    const Tensors inputs = widened(release.inputs, 4 + thread % 7);
    cases.emplace_back(inputs, joined(run(shared, inputs)).detach());
    ASSERT_TRUE(cases.back().second.isfinite().all().item<bool>());  // this waits for the GPU
  }
  std::vector<std::future<int>> mismatches;
  mismatches.reserve(kThreads);
  for (const auto& [inputs, serial] : cases) {
    mismatches.push_back(std::async(std::launch::async, count_mismatches, inputs, serial));
  }
  for (std::future<int>& count : mismatches) EXPECT_EQ(count.get(), 0);
  // One tensor that each call lost would be more than this.
  EXPECT_LT(heap.at(1) - heap.at(0), 128 * kThreads * (kCalls - kWarmUpCalls));
}

}  // namespace
}  // namespace encoding_ops
